//! From an operator to its kernel: check the operands by the type rule, and find the family.

use tindra_backend::{Error, Result, Run};
use tindra_ir::op::MapOp;
use tindra_ir::op::family::Family;
use tindra_ir::{Bindings, DType, Fact, Map, Op, Tensor, TensorType, Type, Value};

use crate::budget::Budget;
use crate::context::{NodeContext, take};
use crate::element::Input;
use crate::execute::execute_body;
use crate::kernels::{self, KernelCall};
use crate::{cache, containers, control, custom, in_place, strings};

/// Computes one operator's results. Operands that break its rules are an error, whatever their
/// source.
///
/// `sizes` are those of the graph that the node is in. A result of more than `largest_tensor` bytes
/// is refused before it is allocated. Of `run`, the memory limit is kept and `checkpoint` is called
/// during long loops. A constant that is still in its file, here or in a nested graph, is read anew
/// by each call.
pub fn evaluate(
    op: &Op,
    operands: &[Value],
    sizes: &Bindings,
    largest_tensor: usize,
    run: &Run<'_>,
) -> Result<Vec<Value>> {
    if !op.bodies().is_empty() {
        infer_from_values(op, operands)?;
    }
    let budget = Budget::new(run.memory_limit());
    let cx = NodeContext::new(largest_tensor, *run, &budget);
    evaluate_owned(&cx, op, &mut operands.to_vec(), sizes)
}

/// As [`evaluate`] for a node of a graph, but may take the operands. One that nothing else holds
/// may then be updated in place.
pub fn evaluate_owned(
    cx: &NodeContext<'_>,
    op: &Op,
    operands: &mut [Value],
    sizes: &Bindings,
) -> Result<Vec<Value>> {
    match (op, &mut *operands) {
        (Op::Constant(constant), []) => Ok(vec![constant.load()?.into()]),
        (Op::Dims(dims), []) => Ok(vec![dims.evaluate(sizes)?.into()]),
        (Op::Identity, [x]) => Ok(vec![take(x)]),
        _ if matches!(op.family(), Family::Control(_)) => {
            let bodies = op.bodies();
            control::run_control(cx, op, operands, &mut |body, arguments, results| {
                execute_body(cx, bodies[body], arguments, results)
            })
        }
        _ if !op.takes_only_tensors() => on_values(cx, op, operands),
        _ => {
            if let Some(updated) = in_place::update(cx, op, operands)? {
                return Ok(vec![updated.into()]);
            }
            let tensors = operands
                .iter()
                .map(Value::tensor)
                .collect::<Result<Vec<_>, _>>()?;
            let results = on_tensors(cx, op, &tensors)?;
            Ok(results.into_iter().map(Value::from).collect())
        }
    }
}

/// As [`evaluate`] for `If` and `Loop`, but `call(k, arguments)` runs the nested graph
/// `op.bodies()[k]`, so that a backend can use its own compiled form of it. Any other operator is
/// an error.
#[expect(
    clippy::type_complexity,
    reason = "an alias would hide the callback's signature from its callers"
)]
pub fn run_nested(
    op: &Op,
    operands: &[Value],
    largest_tensor: usize,
    run: &Run<'_>,
    call: &mut dyn FnMut(usize, &[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    infer_from_values(op, operands)?;
    let budget = Budget::new(run.memory_limit());
    let cx = NodeContext::new(largest_tensor, *run, &budget);
    let mut call_and_check = |body: usize, arguments: &mut [Value], results: &mut [Value]| {
        let mut given = call(body, arguments)?;
        ensure!(
            given.len() == results.len(),
            "the body gave {} results",
            given.len()
        );
        results.swap_with_slice(&mut given);
        Ok(())
    };
    control::run_control(&cx, op, &mut operands.to_vec(), &mut call_and_check)
}

/// Applies the type rule to operands of any kind.
pub fn infer_from_values(op: &Op, operands: &[Value]) -> Result<Vec<Fact>> {
    let ports = match op.bodies().first() {
        Some(body) => body.signature().inputs(),
        None => &[],
    };
    // An empty optional does not say what it could hold, so the type that a nested graph takes it
    // as stands in. The last operands are that graph's last inputs.
    let empty_optional = |index: usize| {
        let position = (index + ports.len()).checked_sub(operands.len());
        match position.and_then(|position| ports.get(position)) {
            Some(port) if matches!(port.ty(), Type::Optional(_)) => port.ty().clone(),
            _ => Type::Optional(Box::new(TensorType::unranked(DType::F32).into())),
        }
    };
    let fact = |(index, value): (usize, &Value)| match value {
        Value::Tensor(tensor) => tensor.clone().into(),
        Value::Sequence(dtype, _) => Type::Sequence(*dtype).into(),
        Value::Map(map) => map.ty().into(),
        _ => empty_optional(index).into(),
    };
    let facts: Vec<Fact> = operands.iter().enumerate().map(fact).collect();
    Ok(op.infer(&facts.iter().collect::<Vec<_>>())?)
}

/// Computes an operator that may take sequences and optionals.
fn on_values(cx: &NodeContext<'_>, op: &Op, operands: &mut [Value]) -> Result<Vec<Value>> {
    let results = infer_from_values(op, operands)?;
    match op {
        Op::Sequence(op) => Ok(vec![containers::sequence(cx, *op, operands)?]),
        Op::Optional(op) => Ok(vec![containers::optional(op, operands)?]),
        Op::Cache(op) => cache::run(cx, *op, operands, &results),
        Op::Map(MapOp::Zip(keys)) => {
            let values = operands[0].tensor()?.clone();
            Ok(vec![Map::new(keys.clone(), values)?.into()])
        }
        Op::Map(MapOp::Entries) => Ok(operands[0].parts().cloned().map(Value::from).collect()),
        Op::Custom(op) => custom::run(cx, op, operands, &results),
        _ => Err(unknown(op.name())),
    }
}

/// Computes an operator that takes only tensors.
pub(crate) fn on_tensors(
    cx: &NodeContext<'_>,
    op: &Op,
    tensors: &[&Tensor],
) -> Result<Vec<Tensor>> {
    let operands: Vec<Input<'_>> = tensors.iter().map(|tensor| Input::new(tensor)).collect();
    let facts: Vec<Fact> = operands.iter().map(Input::fact).collect();
    let results = op.infer(&facts.iter().collect::<Vec<_>>())?;
    let call = &KernelCall {
        cx,
        operands: &operands,
        results: &results,
    };
    let has_strings = facts
        .iter()
        .chain(&results)
        .any(|x| x.dtype() == DType::String);
    match op.family() {
        Family::Text(op) => kernels::text::run(call, op),
        Family::Feature(op) => kernels::features::run(call, op),
        Family::Forest(op) => kernels::forest::run(call, op),
        Family::Elementwise(_)
        | Family::Indexing(_)
        | Family::Movement(_)
        | Family::Selection(_)
            if has_strings =>
        {
            strings::run(call, op)
        }
        Family::Attention(op) => kernels::attention::run(call, op),
        Family::Convolution(op) => kernels::convolution::run(call, op),
        Family::Elementwise(op) => kernels::elementwise::run(call, op),
        Family::Indexing(op) => kernels::indexing::run(call, op),
        Family::Linear(op) => kernels::linear::run(call, op),
        Family::Movement(op) => kernels::movement::run(call, op),
        Family::Normalization(op) => kernels::normalization::run(call, op),
        Family::Pooling(op) => kernels::pooling::run(call, op),
        Family::Quantizing(op) => kernels::quantization::run(call, op),
        Family::Random(op) => kernels::random::run(call, op),
        Family::Recurrent(op) => kernels::recurrent::run(call, op),
        Family::Reduction(op) => kernels::reduction::run(call, op),
        Family::Resize(op) => kernels::resize::run(call, op),
        Family::Sampling(op) => kernels::sampling::run(call, op),
        Family::Selection(op) => kernels::selection::run(call, op),
        Family::Shaping(op) => kernels::shaping::run(call, op),
        Family::Probe(probe) => {
            probe.observe(tensors[0]);
            Ok(Vec::new())
        }
        // These take values of any kind, so `evaluate` does not send them here.
        Family::Cache(_)
        | Family::Control(_)
        | Family::Custom(_)
        | Family::Map(_)
        | Family::Optional(_)
        | Family::Sequence(_) => Err(unknown(op.name())),
    }
}

/// The error for an operator, or a kind of one, that is newer than this crate.
pub fn unknown(name: &str) -> Error {
    Error::Unsupported(format!("the interpreter has no {name}"))
}
