//! Elements of any type as plain numbers.

use anyhow::{Context, Result};
use tindra::backend::Run;
use tindra::ir::{Bindings, Op, op::Cast};
use tindra::{DType, Tensor};

pub fn cast(tensor: &Tensor, to: DType) -> Result<Tensor> {
    let (op, operands) = (Op::Cast(Cast::to(to)), [tensor.clone().into()]);
    let results = tindra::interpreter::evaluate(
        &op,
        &operands,
        &Bindings::new(),
        usize::MAX,
        &Run::default(),
    )?;
    Ok(results
        .into_iter()
        .next()
        .context("a cast gave nothing")?
        .into_tensor()?)
}

pub fn floats(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor
        .to_floats()
        .or_else(|_| Ok(cast(tensor, DType::F64)?.into_vec()?))
}
