//! Elements of any type as plain numbers.

use anyhow::{Context, Result};
use tindra::backend::Run;
use tindra::ir::{Bindings, Map, Op, op::Cast};
use tindra::{DType, Tensor};

pub fn cast(tensor: &Tensor, to: DType) -> Result<Tensor> {
    compute(&Op::Cast(Cast::to(to)), std::slice::from_ref(tensor))
}

/// The result of one operator.
pub fn compute(op: &Op, operands: &[Tensor]) -> Result<Tensor> {
    let operands = Vec::from_iter(operands.iter().cloned().map(Into::into));
    let results = tindra::interpreter::evaluate(
        op,
        &operands,
        &Bindings::new(),
        usize::MAX,
        &Run::default(),
    )?;
    let result = results
        .into_iter()
        .next()
        .context("an operator gave nothing")?;
    Ok(result.into_tensor()?)
}

pub fn floats(tensor: &Tensor) -> Result<Vec<f64>> {
    match tensor.to_floats() {
        Ok(floats) => Ok(floats),
        Err(_) => Ok(cast(tensor, DType::F64)?.into_vec()?),
    }
}

/// A map's keys, as text.
pub fn key_names(map: &Map) -> Result<Vec<String>> {
    Ok(cast(map.keys(), DType::String)?
        .strings()?
        .map(str::to_owned)
        .collect())
}
