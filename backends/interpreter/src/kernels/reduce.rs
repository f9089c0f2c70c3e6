use tindra_backend::Result;
use tindra_ir::op::{BinaryOp, Cumulate, CumulateOp, Reduce, ReduceOp};

use super::scalar::{binary_float, binary_int};
use crate::context::scratch;
use crate::dispatch::unknown;
use crate::element::{Input, Output, integer_range};
use crate::walk::{Around, Offsets};

pub fn reduce(reduce: &Reduce, operands: &[Input<'_>], y: &mut Output<'_>) -> Result<()> {
    let x = operands[0];
    let listed = operands
        .get(1)
        .map(|axes| axes.tensor.to_ints())
        .transpose()?;
    let mut kept = x.shape.to_vec();
    reduce
        .axes(listed.as_deref(), kept.len())?
        .into_iter()
        .for_each(|axis| kept[axis] = 1);
    let targets = Offsets::broadcast(&kept, x.shape).enumerate();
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
        let mut totals = scratch(y.len(), |_| start)?;
        for (index, target) in targets {
            totals[target] = binary_float(op, totals[target], x.float(index))?;
        }
        totals
            .into_iter()
            .enumerate()
            .for_each(|(index, total)| y.set_float(index, total / divisor as f64));
    } else {
        let (least, greatest) = integer_range(x.dtype);
        let mut totals = scratch(y.len(), |_| (start as i128).clamp(least, greatest))?;
        for (index, target) in targets {
            totals[target] = binary_int(op, totals[target], x.int(index))?;
        }
        for (index, total) in totals.into_iter().enumerate() {
            y.set_int(index, binary_int(BinaryOp::Div, total, divisor as i128)?);
        }
    }
    Ok(())
}

pub fn cumulate(
    cumulate: &Cumulate,
    x: Input<'_>,
    axis: Input<'_>,
    y: &mut Output<'_>,
) -> Result<()> {
    let around = Around::new(x.shape, axis.int(0) as i64)?;
    let (op, start) = match cumulate.op {
        CumulateOp::Sum => (BinaryOp::Add, 0.0),
        CumulateOp::Product => (BinaryOp::Mul, 1.0),
        CumulateOp::LogSumExp => (BinaryOp::Max, f64::NEG_INFINITY),
        other => return Err(unknown(other.name())),
    };
    for line in 0..around.lines() {
        let (mut float, mut int) = (start, start as i128);
        for done in 0..around.size {
            let index = around.at(
                line,
                if cumulate.reverse {
                    around.size - 1 - done
                } else {
                    done
                },
            );
            if x.dtype.is_float() {
                let mut next = binary_float(op, float, x.float(index))?;
                if cumulate.op == CumulateOp::LogSumExp && next.is_finite() {
                    next += (-(float - x.float(index)).abs()).exp().ln_1p();
                }
                y.set_float(index, if cumulate.exclusive { float } else { next });
                float = next;
            } else {
                let next = binary_int(op, int, x.int(index))?;
                y.set_int(index, if cumulate.exclusive { int } else { next });
                int = next;
            }
        }
    }
    Ok(())
}
