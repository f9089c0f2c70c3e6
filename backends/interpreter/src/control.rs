//! The operators that run nested graphs.

use tindra_backend::Result;
use tindra_ir::{Bindings, Graph, Tensor, Type, Value};

use crate::containers::{TENSOR_OVERHEAD, concat};
use crate::context::Context;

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
    call(usize::from(!truth(&operands[0])?), &operands[1..])
}

pub fn repeat(
    cx: &Context<'_>,
    body: &Graph,
    carried: usize,
    operands: &[Value],
    call: Call<'_>,
) -> Result<Vec<Value>> {
    let (count, mut goes_on) = (operands[0].tensor()?.to_ints()?[0], truth(&operands[1])?);
    let mut arguments = [
        &[Tensor::scalar(0i64).into(), Tensor::scalar(true).into()],
        &operands[2..],
    ]
    .concat();
    let further = &body.signature().outputs()[1 + carried..];
    let (mut stacks, mut stacked_bytes) = (vec![Vec::new(); further.len()], 0usize);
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
    let inner = ty
        .shape()
        .unwrap_or_default()
        .iter()
        .map(|dim| sizes.size(dim).unwrap_or(0));
    Ok(Tensor::zeros(
        ty.dtype(),
        &std::iter::once(0).chain(inner).collect::<Vec<_>>(),
    )?)
}
