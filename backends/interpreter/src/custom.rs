//! Calls a user's operator, and holds it to its own type rule, on which the nodes after it rely.

use tindra_backend::Result;
use tindra_ir::op::Custom;
use tindra_ir::{Dim, Fact, Type, Value};

use crate::context::NodeContext;

pub fn run(
    cx: &NodeContext<'_>,
    custom: &Custom,
    operands: &[Value],
    promised: &[Fact],
) -> Result<Vec<Value>> {
    let mut results = custom.operator().run(custom.attributes(), operands)?;
    ensure!(
        results.len() == promised.len(),
        "it gave {} results, but promised {}",
        results.len(),
        promised.len()
    );
    for (index, (result, fact)) in results.iter().zip(promised).enumerate() {
        ensure!(
            conforms(result, fact.ty()),
            "result {index} is {result:?}, but it promised {}",
            fact.ty()
        );
    }

    // The operator allocates for itself, so its results can only be counted afterwards.
    for result in &mut results {
        if let Value::Tensor(tensor) = result
            && tensor.is_exclusive()
        {
            let shape = tensor.shape().to_vec();
            cx.grow(tensor, &shape)?;
        }
    }
    Ok(results)
}

fn conforms(value: &Value, ty: &Type) -> bool {
    match (value, ty) {
        (Value::None, Type::Optional(_)) => true,
        (Value::Map(map), Type::Map(..) | Type::Maps(..)) => map.ty() == *ty,
        (value, Type::Optional(inner)) => conforms(value, inner),
        (Value::Sequence(dtype, tensors), Type::Sequence(wanted)) => {
            dtype == wanted && tensors.iter().all(|tensor| tensor.dtype() == *wanted)
        }
        (Value::Tensor(tensor), Type::Tensor(ty)) => {
            let shape = tensor.shape();
            let admits =
                |(dim, &size): (&Dim, &usize)| dim.size().is_none_or(|fixed| fixed == size);
            let fits =
                |dims: &[Dim]| dims.len() == shape.len() && dims.iter().zip(shape).all(admits);
            tensor.dtype() == ty.dtype() && ty.shape().is_none_or(fits)
        }
        _ => false,
    }
}
