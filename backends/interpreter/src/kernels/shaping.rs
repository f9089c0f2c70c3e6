//! Sizes, ranges, and the same elements under another shape.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::family::Shaping;

use super::{KernelCall, fixed_shape};
use crate::element::{Input, Output};

pub fn run(call: &KernelCall<'_>, op: Shaping<'_>) -> Result<Vec<Tensor>> {
    match op {
        Shaping::Constant(_) | Shaping::Dims(_) | Shaping::Identity => {
            unreachable!("`evaluate` answers these without a kernel")
        }
        Shaping::Shape => call.fill(|y| shape(call.required(), y)),
        Shaping::Range => call.fill(|y| range(call.required(), y)),
        Shaping::Reshape { .. }
        | Shaping::Flatten { .. }
        | Shaping::Squeeze
        | Shaping::Unsqueeze => {
            let [x] = call.required();
            let shape = fixed_shape(&call.results[0])?;
            Ok(vec![x.tensor.clone().reshape(&shape)?])
        }
    }
}

fn shape([x]: [Input<'_>; 1], y: &mut Output<'_>) -> Result<()> {
    for (axis, &size) in x.shape.iter().enumerate() {
        y.set_int(axis, size as i128);
    }
    Ok(())
}

fn range([start, _limit, step]: [Input<'_>; 3], y: &mut Output<'_>) -> Result<()> {
    for index in 0..y.len() {
        y.cx.tick(2)?;
        if y.dtype.is_float() {
            y.set_float(index, start.float(0) + index as f64 * step.float(0));
        } else {
            y.set_int(index, start.int(0) + index as i128 * step.int(0));
        }
    }
    Ok(())
}
