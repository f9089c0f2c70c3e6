//! Updates a tensor that nothing else holds, where computing a new one would copy all of it.

use tindra_backend::Result;
use tindra_ir::op::family::Family;
use tindra_ir::op::resolve_axis;
use tindra_ir::{DType, Fact, Op, Tensor, Value};

use crate::containers::append;
use crate::context::{NodeContext, take};
use crate::element::{Input, Output};
use crate::kernels::{fixed_shape, indexing};

/// The node's result, if it can be made from its first operand in place. That operand is then
/// taken.
pub fn update(cx: &NodeContext<'_>, op: &Op, operands: &mut [Value]) -> Result<Option<Tensor>> {
    let is_update = matches!(
        op,
        Op::ScatterElements { .. } | Op::ScatterNd { .. } | Op::Concat { .. }
    );
    let Some(Value::Tensor(x)) = operands.first_mut() else {
        return Ok(None);
    };
    if !is_update || x.dtype() == DType::String || x.is_empty() || !x.is_exclusive() {
        return Ok(None);
    }
    let shape = result_shape(op, operands)?;

    // A concatenation only appends if no axis before its own has several elements.
    if let Op::Concat { axis } = op {
        let outer = &shape[..resolve_axis(*axis, shape.len())?];
        if outer.iter().any(|&size| size > 1) {
            return Ok(None);
        }
    }

    let mut x = take(&mut operands[0]).into_tensor()?;
    let others = operands[1..].iter().map(Value::tensor);
    let others = others.collect::<Result<Vec<_>, _>>()?;
    if let Family::Indexing(op) = op.family() {
        let operands = [others[0], others[1]].map(Input::new);
        indexing::scatter(op, operands, &mut Output::new(cx, &mut x)?)?;
        return Ok(Some(x));
    }
    let length = x.len();
    let mut vector = x.reshape(&[length])?;
    for other in others {
        append(cx, &mut vector, other)?;
    }
    Ok(Some(vector.reshape(&shape)?))
}

/// Checks the operands by the type rule.
fn result_shape(op: &Op, operands: &[Value]) -> Result<Vec<usize>> {
    let mut facts = Vec::new();
    for operand in operands {
        facts.push(Fact::from(operand.tensor()?.clone()));
    }
    fixed_shape(&op.infer(&facts.iter().collect::<Vec<_>>())?[0])
}
