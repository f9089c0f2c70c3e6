//! Computes at load what does not depend on a request, within a budget of bytes.

use super::pattern::is_elementwise;
use super::sweep::{NodeView, Sweep, Values};
use super::{Evaluator, Phase};
use crate::op::{Cast, Dims};
use crate::{Bindings, Constant, DType, Dim, Fact, Graph, Op, Tensor, Value, ValueId};

/// Up to this many bytes, any operator may read or make.
const SMALL: usize = 64 << 10;
/// All folds together may read or make `BASE_BUDGET` bytes, and `BUDGET_PER_BYTE` more for each
/// byte of the graph's constants.
const BASE_BUDGET: usize = 64 << 20;
const BUDGET_PER_BYTE: usize = 4;

pub struct ConstantFolder<'e> {
    evaluate: &'e Evaluator<'e>,
    budget: usize,
}

impl<'e> ConstantFolder<'e> {
    pub fn new(evaluate: &'e Evaluator<'e>, graph: &Graph) -> Self {
        let constants = graph.values().filter_map(|value| graph.constant(value));
        let bytes = total(constants.map(Constant::byte_length));
        let budget = bytes
            .saturating_mul(BUDGET_PER_BYTE)
            .saturating_add(BASE_BUDGET);
        Self { evaluate, budget }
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
    let bytes_read = total(constants().flatten().map(Constant::byte_length));
    let mut bytes_made = 0usize;
    for &result in results {
        bytes_made = bytes_made.saturating_add(allowed_bytes(sweep.fact(result))?);
    }
    if !is_worthwhile(op, bytes_read, bytes_made, sweep.phase) {
        return None;
    }
    sweep.folder.spend(bytes_read.max(bytes_made))?;

    let mut inputs = Vec::new();
    for &operand in operands {
        inputs.push(Value::from(sweep.constant(operand)?.load().ok()?));
    }
    let mut tensors = Vec::new();
    for value in (sweep.folder.evaluate)(op, &inputs)? {
        tensors.push(value.into_tensor().ok()?);
    }
    let actual_bytes = total(tensors.iter().map(|tensor| tensor.bytes().len()));
    if tensors.len() != results.len() || actual_bytes > bytes_made {
        return None;
    }
    tensors
        .into_iter()
        .map(|tensor| sweep.add_constant(tensor))
        .collect()
}

/// How many bytes a folded result may have; `None` if it is no tensor.
fn allowed_bytes(result: &Fact) -> Option<usize> {
    let ty = result.ty().tensor().ok()?;
    let is_fixed = |shape: &[Dim]| shape.iter().all(|dim| dim.fixed().is_some());
    if result.shape().is_some_and(is_fixed) {
        ty.bytes(&Bindings::new()).ok()
    } else {
        // The size depends on data. The evaluator bounds it, and it is checked afterwards.
        Some(SMALL)
    }
}

/// Whether to fold an operator that reads and makes so many bytes.
fn is_worthwhile(op: &Op, read: usize, made: usize, phase: Phase) -> bool {
    if read.max(made) <= SMALL {
        return true;
    }
    let is_useful = match op {
        // Its reader may yet absorb it.
        Op::Transpose(_) => phase != Phase::Simplify,
        // A few rows are not worth reading a table for.
        Op::Gather { .. } => made >= read / 16,
        Op::Slice | Op::Concat { .. } | Op::Reduce(_) | Op::Quantize(_) => true,
        // Others may take more than linear time.
        _ => is_elementwise(op),
    };
    is_useful && made <= read
}

/// Replaces an integer tensor whose elements follow from the inputs' shapes, whatever computes it.
pub fn known_integers(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let fact = sweep.fact(node.result);
    let elements = fact.elements()?;
    if !elements.iter().all(Dim::follows_from_inputs) {
        return None;
    }
    let dtype = fact.dtype();
    let shape = fact.ty().tensor().ok()?.fixed_shape()?;

    // Numbers become a constant.
    if let Some(fixed) = fact.ints() {
        let tensor = match dtype {
            DType::Bool => Tensor::from_vec(&shape, fixed.iter().map(|&x| x != 0).collect()),
            DType::I32 => Tensor::from_vec(&shape, fixed.iter().map(|&x| x as i32).collect()),
            _ => Tensor::from_vec(&shape, fixed),
        };
        return sweep.add_constant(tensor.ok()?);
    }
    // Expressions in the inputs' sizes become a `Dims`, which gives a scalar or a vector of `i64`.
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
