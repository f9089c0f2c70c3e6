//! Reductions and running totals.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::family::Reduction;
use tindra_ir::op::{BinaryOp, Cumulate, CumulateOp, Reduce, ReduceOp};

use super::KernelCall;
use super::scalar::{binary_float, binary_int};
use crate::dispatch::unknown;
use crate::element::{Input, Output, integer_range};
use crate::walk::{AxisView, Offsets};

pub fn run(call: &KernelCall<'_>, op: Reduction<'_>) -> Result<Vec<Tensor>> {
    call.fill(|y| match op {
        Reduction::Reduce(attributes) => reduce(call, attributes, y),
        Reduction::Cumulate(attributes) => cumulate(attributes, call.required(), y),
    })
}

fn reduce(call: &KernelCall<'_>, reduce: &Reduce, y: &mut Output<'_>) -> Result<()> {
    let [x] = call.required();
    let axes = match call.optional(1) {
        Some(axes) => Some(axes.tensor.to_ints()?),
        None => None,
    };
    // Broadcasting the result back over `x` tells which total each element belongs to.
    let mut kept_shape = x.shape.to_vec();
    for axis in reduce.axes(axes.as_deref(), x.shape.len())? {
        kept_shape[axis] = 1;
    }
    let targets = Offsets::broadcast(&kept_shape, x.shape).enumerate();
    let divisor = if reduce.op == ReduceOp::Mean {
        x.len() / y.len()
    } else {
        1
    };
    let (op, start) = match reduce.op {
        ReduceOp::Sum | ReduceOp::Mean => (BinaryOp::Add, 0.0),
        ReduceOp::Product => (BinaryOp::Mul, 1.0),
        ReduceOp::Min => (BinaryOp::Min, f64::INFINITY),
        ReduceOp::Max => (BinaryOp::Max, f64::NEG_INFINITY),
        other => return Err(unknown(other.name())),
    };
    if x.dtype.is_float() {
        let mut totals = y.cx.scratch(y.len(), |_| start)?;
        for (index, target) in targets {
            y.cx.tick(2)?;
            totals[target] = binary_float(op, totals[target], x.float(index))?;
        }
        for (index, total) in totals.iter().copied().enumerate() {
            y.cx.tick(2)?;
            y.set_float(index, total / divisor as f64);
        }
    } else {
        let (least, greatest) = integer_range(x.dtype);
        let mut totals =
            y.cx.scratch(y.len(), |_| (start as i128).clamp(least, greatest))?;
        for (index, target) in targets {
            y.cx.tick(2)?;
            totals[target] = binary_int(op, totals[target], x.int(index))?;
        }
        for (index, total) in totals.iter().copied().enumerate() {
            y.cx.tick(2)?;
            y.set_int(index, binary_int(BinaryOp::Div, total, divisor as i128)?);
        }
    }
    Ok(())
}

fn cumulate(cumulate: &Cumulate, [x, axis]: [Input<'_>; 2], y: &mut Output<'_>) -> Result<()> {
    let view = AxisView::new(x.shape, axis.int(0) as i64)?;
    let (op, start) = match cumulate.op {
        CumulateOp::Sum => (BinaryOp::Add, 0.0),
        CumulateOp::Product => (BinaryOp::Mul, 1.0),
        CumulateOp::LogSumExp => (BinaryOp::Max, f64::NEG_INFINITY),
        other => return Err(unknown(other.name())),
    };
    for line in 0..view.lines() {
        let mut float_total = start;
        let mut int_total = start as i128;
        for done in 0..view.size {
            y.cx.tick(4)?;
            let position = if cumulate.reverse {
                view.size - 1 - done
            } else {
                done
            };
            let index = view.at(line, position);
            if x.dtype.is_float() {
                let element = x.float(index);
                let mut next = binary_float(op, float_total, element)?;
                // `log(exp(a) + exp(b))` is `max(a, b) + log(1 + exp(-|a - b|))`.
                if cumulate.op == CumulateOp::LogSumExp && next.is_finite() {
                    next += (-(float_total - element).abs()).exp().ln_1p();
                }
                y.set_float(
                    index,
                    if cumulate.exclusive {
                        float_total
                    } else {
                        next
                    },
                );
                float_total = next;
            } else {
                let next = binary_int(op, int_total, x.int(index))?;
                y.set_int(index, if cumulate.exclusive { int_total } else { next });
                int_total = next;
            }
        }
    }
    Ok(())
}
