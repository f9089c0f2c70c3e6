//! The operators that run nested graphs.

use tindra_backend::Result;
use tindra_ir::{Bindings, Graph, Tensor, Type, Value};

use crate::containers::{TENSOR_OVERHEAD, concat};
use crate::context::NodeContext;

/// Runs the nested graph at an index of [`Op::bodies`](tindra_ir::Op::bodies) on some arguments.
pub type Call<'a> = &'a mut dyn FnMut(usize, &[Value]) -> Result<Vec<Value>>;

fn truth(condition: &Value) -> Result<bool> {
    let tensor = condition.tensor()?;
    ensure!(
        tensor.len() == 1,
        "the condition must be one bool, not {tensor:?}"
    );
    Ok(tensor.as_slice::<bool>()?[0])
}

pub fn branch(operands: &[Value], call: Call<'_>) -> Result<Vec<Value>> {
    let condition = &operands[0];
    let arguments = &operands[1..];
    // The bodies are `[then, otherwise]`.
    let body = if truth(condition)? { 0 } else { 1 };
    call(body, arguments)
}

pub fn repeat(
    cx: &NodeContext<'_>,
    body: &Graph,
    carried: usize,
    operands: &[Value],
    call: Call<'_>,
) -> Result<Vec<Value>> {
    let [count, condition, initial @ ..] = operands else {
        unreachable!("the type rule demands a count and a condition");
    };
    let count = count.tensor()?.to_ints()?[0];
    let mut goes_on = truth(condition)?;
    // The body takes the index, the condition, the carried values and the captured ones.
    let mut arguments = vec![Tensor::scalar(0i64).into(), Tensor::scalar(true).into()];
    arguments.extend_from_slice(initial);
    // It gives the condition, the carried values, and further results that are stacked.
    let further = &body.signature().outputs()[1 + carried..];
    let mut stacks = vec![Vec::new(); further.len()];
    let mut stacked_bytes = 0usize;
    let mut index = 0;
    while goes_on && index < count {
        cx.checkpoint()?;
        arguments[0] = Tensor::scalar(index).into();
        let mut results = call(0, &arguments)?;
        ensure!(
            results.len() == body.outputs().len(),
            "the body gave {} results",
            results.len()
        );
        goes_on = truth(&results[0])?;
        arguments[2..2 + carried].swap_with_slice(&mut results[1..=carried]);
        for (stack, result) in stacks.iter_mut().zip(&results[1 + carried..]) {
            stacked_bytes += result.tensor()?.bytes().len() + TENSOR_OVERHEAD;
            stack.push(result.tensor()?.clone());
        }
        cx.check_size(stacked_bytes, "what the loop has collected")?;
        index += 1;
    }
    let mut results = arguments[2..2 + carried].to_vec();
    for (stack, port) in stacks.iter().zip(further) {
        let tensor = if index > 0 {
            concat(cx, 0, true, stack)
        } else {
            nothing_stacked(body, &arguments, port.ty())
        };
        results.push(tensor?.into());
    }
    Ok(results)
}

/// An empty stack still has the shape of what it would hold, as far as the arguments tell.
fn nothing_stacked(body: &Graph, arguments: &[Value], ty: &Type) -> Result<Tensor> {
    let mut sizes = Bindings::new();
    body.signature().bind(arguments, &mut sizes)?;
    let mut shape = vec![0];
    for dim in ty.shape().unwrap_or_default() {
        shape.push(sizes.size(dim).unwrap_or(0));
    }
    Ok(Tensor::zeros(ty.dtype(), &shape)?)
}
