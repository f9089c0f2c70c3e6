//! Elements of any type as plain numbers.

use anyhow::{Context, Result};
use tindra::backend::Run;
use tindra::ir::{Bindings, Op, op::Cast};
use tindra::{DType, Tensor};

pub fn cast(tensor: &Tensor, to: DType) -> Result<Tensor> {
    let op = Op::Cast(Cast::to(to));
    let operands = [tensor.clone().into()];
    let results = tindra::interpreter::evaluate(
        &op,
        &operands,
        &Bindings::new(),
        usize::MAX,
        &Run::default(),
    )?;
    let result = results.into_iter().next().context("a cast gave nothing")?;
    Ok(result.into_tensor()?)
}

pub fn floats(tensor: &Tensor) -> Result<Vec<f64>> {
    match tensor.to_floats() {
        Ok(floats) => Ok(floats),
        Err(_) => Ok(cast(tensor, DType::F64)?.into_vec()?),
    }
}
