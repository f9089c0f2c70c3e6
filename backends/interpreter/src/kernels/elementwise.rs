//! The element-wise operators. The functions on one element are in [`scalar`].

use tindra_backend::Result;
use tindra_ir::op::family::Elementwise;
use tindra_ir::op::{BinaryOp, Cast, UnaryOp};
use tindra_ir::{DType, Tensor};

use super::{KernelCall, scalar};
use crate::element::{Input, Output, encode};
use crate::walk::Offsets;

pub fn run(call: &KernelCall<'_>, op: Elementwise) -> Result<Vec<Tensor>> {
    call.fill(|y| match op {
        Elementwise::Unary(op) => unary(op, call.required(), y),
        Elementwise::Binary(op) => binary(op, call.required(), y),
        Elementwise::Where => select(call.required(), y),
        Elementwise::Cast(attributes) => cast(attributes, call.required(), y),
        Elementwise::BitCast(_) => bit_cast(call.required(), y),
    })
}

fn unary(op: UnaryOp, [x]: [Input<'_>; 1], y: &mut Output<'_>) -> Result<()> {
    for index in 0..x.len() {
        y.cx.tick(4)?;
        if x.dtype.is_float() {
            y.set_float(index, scalar::unary_float(op, x.float(index))?);
        } else {
            y.set_int(index, scalar::unary_int(op, x.int(index))?);
        }
    }
    Ok(())
}

fn binary(op: BinaryOp, [a, b]: [Input<'_>; 2], y: &mut Output<'_>) -> Result<()> {
    let is_float = a.dtype.is_float() || b.dtype.is_float();
    let pairs = Offsets::broadcast(a.shape, &y.shape).zip(Offsets::broadcast(b.shape, &y.shape));
    for (index, (i, j)) in pairs.enumerate() {
        y.cx.tick(4)?;
        if is_float {
            y.set_float(index, scalar::binary_float(op, a.float(i), b.float(j))?);
        } else {
            y.set_int(index, scalar::binary_int(op, a.int(i), b.int(j))?);
        }
    }
    Ok(())
}

fn select([condition, a, b]: [Input<'_>; 3], y: &mut Output<'_>) -> Result<()> {
    let [in_condition, in_a, in_b] =
        [condition, a, b].map(|x| Offsets::broadcast(x.shape, &y.shape));
    for (index, (k, (i, j))) in in_condition.zip(in_a.zip(in_b)).enumerate() {
        y.cx.tick(2)?;
        let holds = condition.bits(k) != 0;
        y.set_bits(index, if holds { a.bits(i) } else { b.bits(j) });
    }
    Ok(())
}

fn cast(cast: Cast, [x]: [Input<'_>; 1], y: &mut Output<'_>) -> Result<()> {
    let from_float = x.dtype.is_float();
    let to_minifloat = cast.to.is_float() && cast.to.bits() <= 8;
    // ONNX's own cases have floats wrap on their way to the integers under a byte.
    let wraps = cast.to.is_integer() && cast.to.bits() < 8;
    for index in 0..x.len() {
        y.cx.tick(2)?;
        if from_float && wraps {
            y.set_int(index, x.float(index) as i128);
        } else if from_float || to_minifloat {
            y.set_bits(index, encode(cast.to, x.float(index), cast.saturate));
        } else {
            y.set_int(index, x.int(index));
        }
    }
    Ok(())
}

fn bit_cast([x]: [Input<'_>; 1], y: &mut Output<'_>) -> Result<()> {
    for index in 0..x.len() {
        y.cx.tick(1)?;
        if y.dtype == DType::Bool {
            // An integer store keeps a bool to 0 or 1.
            y.set_int(index, x.bits(index).into());
        } else {
            y.set_bits(index, x.bits(index));
        }
    }
    Ok(())
}
