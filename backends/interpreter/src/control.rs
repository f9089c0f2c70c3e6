//! The operators that run nested graphs.
//!
//! Values are moved into a nested graph, not cloned. One that nothing else holds can therefore be
//! updated in place, so that an iteration costs only as much as it changes.

use tindra_backend::{Error, Result};
use tindra_ir::op::family::{Control, Family};
use tindra_ir::{Bindings, Graph, Op, Tensor, Type, Value};

use crate::containers::Stack;
use crate::context::{NodeContext, take};

/// `call(k, arguments, results)` runs the nested graph `op.bodies()[k]`, and may take the
/// arguments. `results` has a place for each of its outputs, and may hold old values whose memory
/// can be reused.
pub type Call<'a> = &'a mut dyn FnMut(usize, &mut [Value], &mut [Value]) -> Result<()>;

/// Runs an `If` or a `Loop` whose operands suit it, and may take them.
pub fn run_control(
    cx: &NodeContext<'_>,
    op: &Op,
    operands: &mut [Value],
    call: Call<'_>,
) -> Result<Vec<Value>> {
    match op.family() {
        Family::Control(Control::If { then, .. }) => branch(then.outputs().len(), operands, call),
        Family::Control(Control::Loop { body, carried }) => {
            repeat(cx, body, carried, operands, call)
        }
        _ => Err(Error::invalid(format!("{} has no nested graph", op.name()))),
    }
}

fn single<T: tindra_ir::Element>(what: &str, value: &Value) -> Result<T> {
    let tensor = value.tensor()?;
    ensure!(
        tensor.len() == 1,
        "{what} must be one {}, not {tensor:?}",
        T::DTYPE
    );
    Ok(tensor.as_slice()?[0])
}

fn branch(result_count: usize, operands: &mut [Value], call: Call<'_>) -> Result<Vec<Value>> {
    // The bodies are `[then, otherwise]`.
    let holds: bool = single("the condition", &operands[0])?;
    let body = if holds { 0 } else { 1 };
    let mut results = vec![Value::None; result_count];
    call(body, &mut operands[1..], &mut results)?;
    Ok(results)
}

fn repeat(
    cx: &NodeContext<'_>,
    body: &Graph,
    carried: usize,
    operands: &mut [Value],
    call: Call<'_>,
) -> Result<Vec<Value>> {
    let count: i64 = single("the count", &operands[0])?;
    let mut goes_on: bool = single("the condition", &operands[1])?;
    let (initial, captured) = operands[2..].split_at_mut(carried);

    // The body takes the index, the condition, the carried values and the captured ones.
    let mut index = Tensor::scalar(0i64);
    let condition = Value::from(Tensor::scalar(true));
    let mut arguments = vec![index.clone().into(), condition.clone()];
    arguments.extend(initial.iter_mut().map(take));
    arguments.extend_from_slice(captured);

    // It gives the condition, the carried values, and further results that are stacked.
    let mut results = vec![Value::None; body.outputs().len()];
    let further = &body.signature().outputs()[1 + carried..];
    let stacks = further.iter().map(|port| Stack::new(port.ty().dtype()));
    let mut stacks = stacks.collect::<Result<Vec<_>>>()?;

    let mut iteration = 0;
    while goes_on && iteration < count {
        cx.checkpoint()?;
        index.as_mut_slice()?[0] = iteration;
        arguments[0] = index.clone().into();
        arguments[1] = condition.clone();
        arguments[2 + carried..].clone_from_slice(captured);
        call(0, &mut arguments, &mut results)?;

        goes_on = single("the condition", &results[0])?;
        for (argument, result) in arguments[2..].iter_mut().zip(&mut results[1..=carried]) {
            *argument = take(result);
        }
        for (stack, result) in stacks.iter_mut().zip(&mut results[1 + carried..]) {
            // It may share its elements with a carried value, which could then not be updated.
            stack.push(cx, take(result).tensor()?)?;
        }
        iteration += 1;
    }

    let mut stacked = Vec::new();
    for (stack, port) in stacks.into_iter().zip(further) {
        stacked.push(Value::from(match stack.finish()? {
            Some(tensor) => tensor,
            None => nothing_stacked(body, &arguments, port.ty())?,
        }));
    }
    Ok(arguments.drain(2..2 + carried).chain(stacked).collect())
}

/// An empty stack still has the shape of what it would hold, as far as the arguments tell.
fn nothing_stacked(body: &Graph, arguments: &[Value], ty: &Type) -> Result<Tensor> {
    let mut sizes = Bindings::new();
    body.signature().bind_arguments(arguments, &mut sizes)?;
    let mut shape = vec![0];
    for dim in ty.shape().unwrap_or_default() {
        shape.push(sizes.size(dim).unwrap_or(0));
    }
    Ok(Tensor::zeros(ty.dtype(), &shape)?)
}
