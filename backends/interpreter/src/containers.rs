//! The operators on sequences and optionals. Reading or appending a tensor takes constant time.

use std::sync::Arc;

use tindra_backend::Result;
use tindra_ir::op::{OptionalOp, SequenceOp, resolve_axis};
use tindra_ir::{DType, Tensor, Value};

use crate::context::{NodeContext, take, too_large};
use crate::dispatch::unknown;
use crate::element::{Input, Output};
use crate::kernels::movement;
use crate::walk::{AxisView, position};

/// What a tensor in a sequence costs beside its elements, in bytes.
const TENSOR_OVERHEAD: usize = 256;

/// What making or moving one tensor counts as, for [`NodeContext::tick`].
const TENSOR_WORK: usize = 16;

pub fn optional(op: &OptionalOp, operands: &mut [Value]) -> Result<Value> {
    Ok(match op {
        OptionalOp::Empty(_) => Value::None,
        OptionalOp::Wrap => take(&mut operands[0]),
        OptionalOp::HasElement => Tensor::scalar(!matches!(operands[0], Value::None)).into(),
        OptionalOp::GetElement => {
            ensure!(
                !matches!(operands[0], Value::None),
                "the optional holds nothing"
            );
            take(&mut operands[0])
        }
        other => return Err(unknown(other.name())),
    })
}

pub fn sequence(cx: &NodeContext<'_>, op: SequenceOp, operands: &mut [Value]) -> Result<Value> {
    match op {
        SequenceOp::Construct(dtype) => {
            let tensors = operands.iter().map(|x| x.tensor().cloned());
            let tensors = tensors.collect::<Result<_, _>>()?;
            Ok(Value::Sequence(dtype, Arc::new(tensors)))
        }
        SequenceOp::Insert => edited(cx, take(&mut operands[0]), |tensors| {
            insert(cx, tensors, operands[1].tensor()?, operands.get(2))
        }),
        SequenceOp::Erase => edited(cx, take(&mut operands[0]), |tensors| {
            let at = operands.get(1).map_or(Ok(-1), integer)?;
            cx.release(tensors.remove(position(at, tensors.len())?).into());
            Ok(())
        }),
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
    Ok(Input::new(value.tensor()?).int(0))
}

/// The sequence after `edit`. It is copied first only if something else still holds it.
fn edited(
    cx: &NodeContext<'_>,
    sequence: Value,
    edit: impl FnOnce(&mut Vec<Tensor>) -> Result<()>,
) -> Result<Value> {
    sequence.sequence()?;
    let Value::Sequence(dtype, mut tensors) = sequence else {
        unreachable!("only a sequence has tensors");
    };
    if Arc::get_mut(&mut tensors).is_none() {
        let mut copy = Vec::new();
        reserve(&mut copy, tensors.len() + 1, 0)?;
        for tensor in tensors.iter() {
            cx.tick(TENSOR_WORK)?;
            copy.push(tensor.clone());
        }
        tensors = Arc::new(copy);
    }
    edit(Arc::get_mut(&mut tensors).expect("it has one owner by now"))?;
    Ok(Value::Sequence(dtype, tensors))
}

/// Makes room for `more` tensors of about `bytes_each`.
///
/// Making a tensor takes a few small allocations, which abort the process if they fail. So this
/// first asks for the memory of all of them at once, which can fail with an error instead.
fn reserve(tensors: &mut Vec<Tensor>, more: usize, bytes_each: usize) -> Result<()> {
    let bytes = more.saturating_mul(TENSOR_OVERHEAD + bytes_each.min(TENSOR_OVERHEAD));
    let mut trial = Vec::<u8>::new();
    let outcome = tensors
        .try_reserve_exact(more)
        .and_then(|()| trial.try_reserve_exact(bytes));
    // An allocation that is never used could be optimised away.
    std::hint::black_box(&trial);
    let length = tensors.len().saturating_add(more);
    outcome.map_err(|_| too_large(format!("cannot allocate a sequence of {length} tensors")))
}

fn insert(
    cx: &NodeContext<'_>,
    tensors: &mut Vec<Tensor>,
    tensor: &Tensor,
    at: Option<&Value>,
) -> Result<()> {
    let end = tensors.len();
    let at = match at.map(integer).transpose()? {
        Some(at) if at != end as i128 => position(at, end)?,
        _ => end,
    };
    cx.check_size(end * size_of::<Tensor>(), "the sequence")?;
    if end == tensors.capacity() {
        reserve(tensors, end / 2 + 4, tensor.bytes().len())?;
    }
    // A small tensor is mostly overhead, which only a copy of it can be charged for.
    let mut member = tensor.clone();
    if cx.budget.is_limited() && tensor.bytes().len() < 16 * TENSOR_OVERHEAD {
        member = cx.zeros_with_overhead(tensor.dtype(), tensor.shape(), TENSOR_OVERHEAD)?;
        member.bytes_mut()?.copy_from_slice(tensor.bytes());
    }
    tensors.insert(at, member);
    Ok(())
}

fn split(cx: &NodeContext<'_>, axis: i64, x: &Tensor, lengths: Option<&Tensor>) -> Result<Value> {
    let view = AxisView::new(x.shape(), axis)?;
    let axis = resolve_axis(axis, x.shape().len())?;
    let size = view.size as i64;

    // A scalar is the length of every part but the last.
    let listed = lengths.map_or(Ok(vec![1]), Tensor::to_ints)?;
    let is_uniform = lengths.is_none_or(|lengths| lengths.shape().is_empty());
    let count = if is_uniform {
        let length = listed[0];
        ensure!(length > 0, "cannot split into parts of length {length}");
        (size as u64).div_ceil(length as u64) as usize
    } else {
        let total = listed.iter().copied().try_fold(0, i64::checked_add);
        ensure!(
            total == Some(size) && listed.iter().all(|&part| part >= 0),
            "lengths {listed:?} do not add up to {size}"
        );
        listed.len()
    };
    cx.check_size(count.saturating_mul(TENSOR_OVERHEAD), "the sequence")?;
    let mut tensors = Vec::new();
    reserve(&mut tensors, count, x.bytes().len() / count.max(1))?;

    let mut shape = x.shape().to_vec();
    if lengths.is_none() {
        shape.remove(axis);
    }
    let mut start = 0;
    for part in 0..count {
        cx.tick(TENSOR_WORK)?;
        let length = listed[if is_uniform { 0 } else { part }].min(size - start as i64) as usize;
        if lengths.is_some() {
            shape[axis] = length;
        }
        let mut tensor = cx.zeros_with_overhead(x.dtype(), &shape, TENSOR_OVERHEAD)?;
        // The other axes of an empty tensor may be of any size, so no loop may run over them.
        if !tensor.is_empty() {
            let mut y = Output::new(cx, &mut tensor)?;
            let columns = length * view.inner;
            for row in 0..view.outer {
                let from = (row * view.size + start) * view.inner;
                y.copy(row * columns, Input::new(x), from, columns)?;
            }
        }
        tensors.push(tensor);
        start += length;
    }
    Ok(Value::Sequence(x.dtype(), Arc::new(tensors)))
}

fn concat(cx: &NodeContext<'_>, axis: i64, stack: bool, tensors: &[Tensor]) -> Result<Tensor> {
    ensure!(!tensors.is_empty(), "the sequence is empty");
    let first = tensors[0].shape();
    let axis = resolve_axis(axis, first.len() + usize::from(stack))?;

    // Find the result's shape. The tensors must agree along all other axes.
    let mut size = 0usize;
    for tensor in tensors {
        cx.tick(TENSOR_WORK)?;
        let own = tensor.shape();
        let agrees = |k: usize| own[k] == first[k] || (k == axis && !stack);
        ensure!(
            own.len() == first.len() && (0..own.len()).all(agrees),
            "cannot join shapes {first:?} and {own:?} along axis {axis}"
        );
        size = size.saturating_add(if stack { 1 } else { own[axis] });
    }
    let mut shape = first.to_vec();
    if stack {
        shape.insert(axis, size);
    } else {
        shape[axis] = size;
    }

    let mut result = cx.zeros(tensors[0].dtype(), &shape)?;
    if !result.is_empty() {
        let y = &mut Output::new(cx, &mut result)?;
        movement::concat(axis as i64, tensors.iter().map(Input::new), y)?;
    }
    Ok(result)
}

/// Appends the elements of `source` to `vector`, which has one axis and the same type.
pub fn append(cx: &NodeContext<'_>, vector: &mut Tensor, source: &Tensor) -> Result<()> {
    // Growing fills with zeros, which must not take long either.
    const AT_ONCE: usize = 64 << 10;
    for start in (0..source.len()).step_by(AT_ONCE) {
        let count = AT_ONCE.min(source.len() - start);
        let end = vector.len();
        cx.grow(vector, &[end + count])?;
        Output::new(cx, vector)?.copy(end, Input::new(source), start, count)?;
    }
    Ok(())
}

/// A loop's scan output: tensors of one shape, whose elements are stored one after another.
pub struct Stack {
    elements: Tensor,
    /// The number of tensors, and then their shape. It is empty until there is one.
    shape: Vec<usize>,
}

impl Stack {
    pub fn new(dtype: DType) -> Result<Self> {
        Ok(Self {
            elements: Tensor::zeros(dtype, &[0])?,
            shape: Vec::new(),
        })
    }

    pub fn push(&mut self, cx: &NodeContext<'_>, tensor: &Tensor) -> Result<()> {
        if self.shape.is_empty() {
            self.shape = [&[0], tensor.shape()].concat();
        }
        ensure!(
            tensor.dtype() == self.elements.dtype() && tensor.shape() == &self.shape[1..],
            "iteration {} gives {}{:?} to stack, but the first gave {}{:?}",
            self.shape[0],
            tensor.dtype(),
            tensor.shape(),
            self.elements.dtype(),
            &self.shape[1..]
        );
        self.shape[0] += 1;
        append(cx, &mut self.elements, tensor).map_err(|error| error.at("a scan output"))
    }

    /// The tensors along a new first axis, or `None` if there were none.
    pub fn finish(self) -> Result<Option<Tensor>> {
        if self.shape.is_empty() {
            return Ok(None);
        }
        Ok(Some(self.elements.reshape(&self.shape)?))
    }
}
