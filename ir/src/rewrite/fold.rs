//! Computes at load what does not depend on a request, within a budget of bytes.

use super::pattern::is_elementwise;
use super::sweep::{Node, Sweep, Values};
use super::{Evaluator, Stage};
use crate::op::{Cast, Dims};
use crate::{Bindings, Constant, DType, Dim, Graph, Op, Tensor, Value, ValueId};

/// Up to this many bytes, any operator may read or make.
const SMALL: usize = 64 << 10;
/// The bytes that all folds together may read or make: so many, and so many for each byte of
/// constants.
const BASE_BUDGET: usize = 64 << 20;
const BUDGET_PER_BYTE: usize = 4;

pub struct Folder<'e> {
    evaluate: &'e Evaluator<'e>,
    budget: usize,
}

impl<'e> Folder<'e> {
    pub fn new(evaluate: &'e Evaluator<'e>, graph: &Graph) -> Self {
        let bytes = total(
            graph
                .values()
                .filter_map(|value| graph.constant(value))
                .map(Constant::byte_length),
        );
        Self {
            evaluate,
            budget: bytes
                .saturating_mul(BUDGET_PER_BYTE)
                .saturating_add(BASE_BUDGET),
        }
    }

    fn spend(&mut self, bytes: usize) -> Option<()> {
        self.budget = self.budget.checked_sub(bytes)?;
        Some(())
    }
}

fn total(bytes: impl Iterator<Item = usize>) -> usize {
    bytes.fold(0, usize::saturating_add)
}

/// Replaces a node whose operands are all constant by its results.
pub fn fold(
    sweep: &mut Sweep<'_, '_>,
    op: &Op,
    operands: &[ValueId],
    results: &[ValueId],
) -> Option<Values> {
    let constants = || operands.iter().map(|&operand| sweep.constant(operand));
    if operands.is_empty()
        || constants().any(|constant| constant.is_none())
        || !op.bodies().is_empty()
    {
        return None;
    }
    // However small they are, quantized weights tell a backend that it may compute in integers.
    if matches!(op, Op::Dequantize(_)) && sweep.fact(operands[0]).rank() >= Some(2) {
        return None;
    }
    let read = total(constants().flatten().map(Constant::byte_length));
    let mut made = 0usize;
    for &result in results {
        // A size that depends on data is bounded by the evaluator, and looked at afterwards.
        let bytes = sweep
            .fact(result)
            .ty()
            .tensor()
            .ok()?
            .bytes(&Bindings::new());
        let is_sized = sweep
            .fact(result)
            .shape()
            .is_some_and(|shape| shape.iter().all(|dim| dim.fixed().is_some()));
        made = made.saturating_add(if is_sized { bytes.ok()? } else { SMALL });
    }
    if !is_worthwhile(op, read, made, sweep.stage) {
        return None;
    }
    sweep.folder.spend(read.max(made))?;

    let load = |&operand: &ValueId| sweep.constant(operand)?.load().ok().map(Value::from);
    let values =
        (sweep.folder.evaluate)(op, &operands.iter().map(load).collect::<Option<Vec<_>>>()?)?;
    let tensors: Vec<Tensor> = values
        .into_iter()
        .map(|value| value.into_tensor().ok())
        .collect::<Option<_>>()?;
    if tensors.len() != results.len()
        || total(tensors.iter().map(|tensor| tensor.bytes().len())) > made
    {
        return None;
    }
    tensors
        .into_iter()
        .map(|tensor| sweep.add_constant(tensor))
        .collect()
}

fn is_worthwhile(op: &Op, read: usize, made: usize, stage: Stage) -> bool {
    if read.max(made) <= SMALL {
        return true;
    }
    let is_useful = match op {
        // Its reader may yet absorb it.
        Op::Transpose(_) => stage != Stage::Simplify,
        // A few rows are not worth reading a table for.
        Op::Gather { .. } => made >= read / 16,
        Op::Slice | Op::Concat { .. } | Op::Reduce(_) | Op::Quantize(_) => true,
        // Others may take more than linear time.
        _ => is_elementwise(op),
    };
    is_useful && made <= read
}

/// Replaces an integer tensor whose elements follow from the inputs' shapes, whatever computes it.
pub fn known_integers(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let fact = sweep.fact(node.result);
    let elements = fact
        .elements()
        .filter(|elements| elements.iter().all(Dim::follows_from_inputs))?;
    let (dtype, shape) = (fact.dtype(), fact.ty().tensor().ok()?.fixed_shape()?);
    if let Some(fixed) = fact.ints() {
        let tensor = match dtype {
            DType::Bool => Tensor::from_vec(&shape, fixed.iter().map(|&x| x != 0).collect()),
            DType::I32 => Tensor::from_vec(&shape, fixed.iter().map(|&x| x as i32).collect()),
            _ => Tensor::from_vec(&shape, fixed),
        };
        return sweep.add_constant(tensor.ok()?);
    }
    let dims = if shape.is_empty() {
        Dims::scalar(elements[0].clone())
    } else {
        Dims::vector(&elements)
    };
    let listed = sweep.add(Op::Dims(dims), &[])?;
    let shaped = sweep.reshape(listed, &sweep.shape_of(node.result)?)?;
    if dtype == DType::I64 {
        Some(shaped)
    } else {
        sweep.add(Op::Cast(Cast::to(dtype)), &[shaped])
    }
}
