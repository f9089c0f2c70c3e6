//! The operators on sequences and optionals.

use std::sync::Arc;

use tindra_backend::Result;
use tindra_ir::op::{OptionalOp, SequenceOp, resolve_axis};
use tindra_ir::{Op, Tensor, Value};

use crate::context::{Context, scratch};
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

pub fn sequence(cx: &Context<'_>, op: SequenceOp, operands: &[Value]) -> Result<Value> {
    let index = |k: usize| -> Result<_> {
        operands
            .get(k)
            .map(|x| Ok(i128::from(x.tensor()?.to_ints()?[0])))
            .transpose()
    };
    let edited = |edit: &dyn Fn(&mut Vec<Tensor>) -> Result<()>| {
        let mut tensors = operands[0].sequence()?.to_vec();
        let Value::Sequence(dtype, _) = operands[0] else {
            return Err(unknown(op.name()));
        };
        edit(&mut tensors).map(|()| Value::Sequence(dtype, Arc::new(tensors)))
    };
    match op {
        SequenceOp::Construct(dtype) => {
            let tensors = operands
                .iter()
                .map(|x| x.tensor().cloned())
                .collect::<Result<_, _>>()?;
            Ok(Value::Sequence(dtype, Arc::new(tensors)))
        }
        SequenceOp::Insert => edited(&|tensors| {
            let end = tensors.len();
            let at = index(2)?
                .filter(|&at| at != end as i128)
                .map_or(Ok(end), |at| position(at, end))?;
            tensors.insert(at, operands[1].tensor()?.clone());
            Ok(())
        }),
        SequenceOp::Erase => edited(&|tensors| {
            position(index(1)?.unwrap_or(-1), tensors.len()).map(|at| _ = tensors.remove(at))
        }),
        SequenceOp::At => {
            let tensors = operands[0].sequence()?;
            Ok(tensors[position(index(1)?.unwrap_or(0), tensors.len())?]
                .clone()
                .into())
        }
        SequenceOp::Length => Ok(Tensor::scalar(operands[0].sequence()?.len() as i64).into()),
        SequenceOp::Split { axis } => split(
            cx,
            axis,
            operands[0].tensor()?,
            operands.get(1).map(Value::tensor).transpose()?,
        ),
        SequenceOp::Concat { axis, stack } => {
            concat(cx, axis, stack, operands[0].sequence()?).map(Value::from)
        }
        other => Err(unknown(other.name())),
    }
}

fn apply(cx: &Context<'_>, op: &Op, operands: &[&Tensor]) -> Result<Tensor> {
    Ok(on_tensors(cx, op, operands)?.remove(0))
}

fn split(cx: &Context<'_>, axis: i64, x: &Tensor, lengths: Option<&Tensor>) -> Result<Value> {
    let size = x.shape()[resolve_axis(axis, x.shape().len())?] as i64;
    let mut parts = lengths.map_or(Ok(vec![1]), Tensor::to_ints)?;
    if lengths.is_none_or(|lengths| lengths.shape().is_empty()) {
        let length = parts[0];
        ensure!(length > 0, "cannot split into parts of length {length}");
        let count = (size as u64).div_ceil(length as u64) as usize;
        cx.check_size(count.saturating_mul(TENSOR_OVERHEAD), "the sequence")?;
        parts = scratch(count, |k| length.min(size - k as i64 * length))?;
    }
    let total = parts.iter().try_fold(0i64, |total, &part| {
        total.checked_add(part).filter(|_| part >= 0)
    });
    ensure!(
        total == Some(size),
        "lengths {parts:?} do not add up to {size}"
    );
    let (mut tensors, mut start) = (scratch(parts.len(), |_| x.clone())?, 0);
    for (tensor, part) in tensors.iter_mut().zip(parts) {
        cx.checkpoint()?;
        let [from, to, axes] = [start, start + part, axis].map(|bound| Tensor::vector(vec![bound]));
        let slice = apply(cx, &Op::Slice, &[x, &from, &to, &axes])?;
        *tensor = if lengths.is_some() {
            slice
        } else {
            apply(cx, &Op::Squeeze, &[&slice, &axes])?
        };
        start += part;
    }
    Ok(Value::Sequence(x.dtype(), Arc::new(tensors)))
}

pub fn concat(cx: &Context<'_>, axis: i64, stack: bool, tensors: &[Tensor]) -> Result<Tensor> {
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
