use super::{expect_float, is_single, network, same_dtype, tensor_type, unify};
use crate::error::{Result, ensure};
use crate::op::{Conv, Quantization, resolve_axis};
use crate::{DType, Fact};

fn expect_parameter(
    what: &str,
    quantization: &Quantization,
    x: &Fact,
    parameter: &Fact,
) -> Result<()> {
    let (Some(shape), Some(own), false) = (x.shape(), parameter.shape(), is_single(parameter))
    else {
        return Ok(());
    };
    let axis = resolve_axis(quantization.axis, shape.len())?;
    let mut wanted = shape.to_vec();
    match quantization.block {
        0 => wanted = vec![shape[axis].clone()],
        block => wanted[axis] = (&shape[axis] - 1).div_floor(&block.into()) + 1,
    }
    let fits = own.len() == wanted.len()
        && own
            .iter()
            .zip(&wanted)
            .all(|(a, b)| unify(what, a, b).is_ok());
    ensure!(
        fits,
        "{what} has shape {own:?}, but {} needs {wanted:?} or one element",
        x.ty()
    );
    Ok(())
}

fn expect_parameters(quantization: &Quantization, operands: &[&Fact]) -> Result<()> {
    let quantized = operands[2].dtype();
    let is_narrow = if quantized.is_float() {
        quantized.bits() <= 8
    } else {
        quantized.bits() <= 32
    };
    ensure!(
        is_narrow && quantized != DType::Bool,
        "{quantized} is no quantized type"
    );
    expect_parameter("the scale", quantization, operands[0], operands[1])?;
    expect_parameter("the zero point", quantization, operands[0], operands[2])
}

pub fn quantize(quantization: &Quantization, operands: &[&Fact]) -> Result<Fact> {
    expect_float(same_dtype(&operands[..2])?)?;
    expect_parameters(quantization, operands)?;
    Ok(tensor_type(operands[2].dtype(), operands[0].shape()).into())
}

pub fn dequantize(quantization: &Quantization, operands: &[&Fact]) -> Result<Fact> {
    same_dtype(&[operands[0], operands[2]])?;
    expect_parameters(quantization, operands)?;
    Ok(tensor_type(expect_float(operands[1].dtype())?, operands[0].shape()).into())
}

pub fn conv_integer(conv: &Conv, operands: &[&Fact]) -> Result<Fact> {
    for (side, axis) in [(0, 1), (1, 0)] {
        let dtype = same_dtype(&[operands[side], operands[side + 2]])?;
        ensure!(
            matches!(dtype, DType::I8 | DType::U8),
            "needs i8 or u8 operands, but got {dtype}"
        );
        expect_parameter(
            "a zero point",
            &Quantization::along(axis),
            operands[side],
            operands[side + 2],
        )?;
    }
    let [x, weights] =
        [0, 1].map(|side| Fact::from(tensor_type(DType::I32, operands[side].shape())));
    network::conv(conv, &[&x, &weights])
}
