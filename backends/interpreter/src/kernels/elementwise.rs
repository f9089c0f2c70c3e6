use tindra_backend::Result;
use tindra_ir::DType;
use tindra_ir::op::{BinaryOp, Cast, UnaryOp};

use super::scalar;
use crate::element::{Input, Output, encode};
use crate::walk::Offsets;

pub fn unary(op: UnaryOp, x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    for index in 0..x.len() {
        match x.dtype.is_float() {
            true => y.set_float(index, scalar::unary_float(op, x.float(index))?),
            false => y.set_int(index, scalar::unary_int(op, x.int(index))?),
        }
    }
    Ok(())
}

pub fn binary(op: BinaryOp, a: Input<'_>, b: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let is_float = a.dtype.is_float() || b.dtype.is_float();
    let pairs = Offsets::broadcast(a.shape, &y.shape).zip(Offsets::broadcast(b.shape, &y.shape));
    for (index, (i, j)) in pairs.enumerate() {
        match is_float {
            true => y.set_float(index, scalar::binary_float(op, a.float(i), b.float(j))?),
            false => y.set_int(index, scalar::binary_int(op, a.int(i), b.int(j))?),
        }
    }
    Ok(())
}

pub fn select(condition: Input<'_>, a: Input<'_>, b: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let [conditions, left, right] =
        [condition, a, b].map(|x| Offsets::broadcast(x.shape, &y.shape));
    for (index, (k, (i, j))) in conditions.zip(left.zip(right)).enumerate() {
        y.set_bits(
            index,
            if condition.bits(k) != 0 {
                a.bits(i)
            } else {
                b.bits(j)
            },
        );
    }
    Ok(())
}

pub fn cast(cast: &Cast, x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let is_minifloat = cast.to.is_float() && cast.to.bits() <= 8;
    // ONNX's own cases have floats wrap on their way to the integers under a byte.
    let wraps = cast.to.is_integer() && cast.to.bits() < 8;
    for index in 0..x.len() {
        match x.dtype.is_float() {
            true if wraps => y.set_int(index, x.float(index) as i128),
            false if !is_minifloat => y.set_int(index, x.int(index)),
            _ => y.set_bits(index, encode(cast.to, x.float(index), cast.saturate)),
        }
    }
    Ok(())
}

pub fn bit_cast(x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    // An integer store keeps a bool to 0 or 1.
    let is_bool = y.dtype == DType::Bool;
    (0..x.len()).for_each(|k| {
        if is_bool {
            y.set_int(k, x.bits(k).into())
        } else {
            y.set_bits(k, x.bits(k))
        }
    });
    Ok(())
}

pub fn range(start: Input<'_>, step: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    for index in 0..y.len() {
        match y.dtype.is_float() {
            true => y.set_float(index, start.float(0) + index as f64 * step.float(0)),
            false => y.set_int(index, start.int(0) + index as i128 * step.int(0)),
        }
    }
    Ok(())
}
