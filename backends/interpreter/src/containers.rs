//! The operators on sequences and optionals.

use std::sync::Arc;

use tindra_backend::Result;
use tindra_ir::op::{OptionalOp, SequenceOp, resolve_axis};
use tindra_ir::{Op, Tensor, Value};

use crate::context::{NodeContext, scratch};
use crate::dispatch::{on_tensors, unknown};
use crate::walk::position;

/// What a tensor in a sequence costs beside its elements.
pub const TENSOR_OVERHEAD: usize = 128;

pub fn optional(op: &OptionalOp, operands: &[Value]) -> Result<Value> {
    Ok(match op {
        OptionalOp::Empty(_) => Value::None,
        OptionalOp::Wrap => operands[0].clone(),
        OptionalOp::HasElement => Tensor::scalar(!matches!(operands[0], Value::None)).into(),
        OptionalOp::GetElement => {
            ensure!(
                !matches!(operands[0], Value::None),
                "the optional holds nothing"
            );
            operands[0].clone()
        }
        other => return Err(unknown(other.name())),
    })
}

pub fn sequence(cx: &NodeContext<'_>, op: SequenceOp, operands: &[Value]) -> Result<Value> {
    match op {
        SequenceOp::Construct(dtype) => {
            let tensors = operands.iter().map(|x| x.tensor().cloned());
            let tensors = tensors.collect::<Result<_, _>>()?;
            Ok(Value::Sequence(dtype, Arc::new(tensors)))
        }
        SequenceOp::Insert => edited(&operands[0], |tensors| {
            insert(tensors, &operands[1], operands.get(2))
        }),
        SequenceOp::Erase => edited(&operands[0], |tensors| erase(tensors, operands.get(1))),
        SequenceOp::At => {
            let tensors = operands[0].sequence()?;
            let at = position(integer(&operands[1])?, tensors.len())?;
            Ok(tensors[at].clone().into())
        }
        SequenceOp::Length => Ok(Tensor::scalar(operands[0].sequence()?.len() as i64).into()),
        SequenceOp::Split { axis } => {
            let x = operands[0].tensor()?;
            let lengths = operands.get(1).map(Value::tensor).transpose()?;
            split(cx, axis, x, lengths)
        }
        SequenceOp::Concat { axis, stack } => {
            concat(cx, axis, stack, operands[0].sequence()?).map(Value::from)
        }
        other => Err(unknown(other.name())),
    }
}

/// The one element of an integer tensor.
fn integer(value: &Value) -> Result<i128> {
    Ok(value.tensor()?.to_ints()?[0].into())
}

/// A copy of a sequence, after `edit`.
fn edited(sequence: &Value, edit: impl FnOnce(&mut Vec<Tensor>) -> Result<()>) -> Result<Value> {
    let mut tensors = sequence.sequence()?.to_vec();
    let &Value::Sequence(dtype, _) = sequence else {
        unreachable!("only a sequence has tensors");
    };
    edit(&mut tensors)?;
    Ok(Value::Sequence(dtype, Arc::new(tensors)))
}

fn insert(tensors: &mut Vec<Tensor>, tensor: &Value, at: Option<&Value>) -> Result<()> {
    let end = tensors.len();
    let at = match at.map(integer).transpose()? {
        Some(at) if at != end as i128 => position(at, end)?,
        _ => end,
    };
    tensors.insert(at, tensor.tensor()?.clone());
    Ok(())
}

fn erase(tensors: &mut Vec<Tensor>, at: Option<&Value>) -> Result<()> {
    let at = at.map_or(Ok(-1), integer)?;
    tensors.remove(position(at, tensors.len())?);
    Ok(())
}

fn apply(cx: &NodeContext<'_>, op: &Op, operands: &[&Tensor]) -> Result<Tensor> {
    Ok(on_tensors(cx, op, operands)?.remove(0))
}

fn split(cx: &NodeContext<'_>, axis: i64, x: &Tensor, lengths: Option<&Tensor>) -> Result<Value> {
    let size = x.shape()[resolve_axis(axis, x.shape().len())?] as i64;
    let mut parts = lengths.map_or(Ok(vec![1]), Tensor::to_ints)?;
    // A scalar is the length of every part but the last.
    if lengths.is_none_or(|lengths| lengths.shape().is_empty()) {
        let length = parts[0];
        ensure!(length > 0, "cannot split into parts of length {length}");
        let count = (size as u64).div_ceil(length as u64) as usize;
        cx.check_size(count.saturating_mul(TENSOR_OVERHEAD), "the sequence")?;
        parts = scratch(count, |k| length.min(size - k as i64 * length))?;
    }
    let total = parts.iter().copied().try_fold(0, i64::checked_add);
    ensure!(
        total == Some(size) && parts.iter().all(|&part| part >= 0),
        "lengths {parts:?} do not add up to {size}"
    );
    let mut tensors = scratch(parts.len(), |_| x.clone())?;
    let mut start = 0;
    for (tensor, part) in tensors.iter_mut().zip(parts) {
        cx.checkpoint()?;
        let [from, to, axes] = [start, start + part, axis].map(|bound| Tensor::vector(vec![bound]));
        *tensor = apply(cx, &Op::Slice, &[x, &from, &to, &axes])?;
        if lengths.is_none() {
            *tensor = apply(cx, &Op::Squeeze, &[tensor, &axes])?;
        }
        start += part;
    }
    Ok(Value::Sequence(x.dtype(), Arc::new(tensors)))
}

pub fn concat(cx: &NodeContext<'_>, axis: i64, stack: bool, tensors: &[Tensor]) -> Result<Tensor> {
    ensure!(!tensors.is_empty(), "the sequence is empty");
    let axes = Tensor::vector(vec![axis]);
    let part = |x: &Tensor| {
        if stack {
            apply(cx, &Op::Unsqueeze, &[x, &axes])
        } else {
            Ok(x.clone())
        }
    };
    let parts = tensors.iter().map(part).collect::<Result<Vec<_>>>()?;
    apply(cx, &Op::Concat { axis }, &parts.iter().collect::<Vec<_>>())
}
