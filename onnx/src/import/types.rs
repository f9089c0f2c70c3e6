use tindra_ir::{Dim, TensorType, Type};

use crate::error::{Result, invalid, unsupported};
use crate::expression::{EXACT, Expression};
use crate::file::element_type;
use crate::proto::{Dimension, TypeProto};

/// Exporters write a free size as -1, 0, nothing or `?` as well as by name.
fn declared_size(dim: &Dimension, separate_symbols: bool) -> Dim {
    let is_exact = dim.denotation == EXACT.as_bytes();
    match (dim.dim_value, dim.dim_param.as_str()) {
        (Some(size @ 1..), _) => size.into(),
        (Some(0), _) if is_exact => 0.into(),
        (_, name) if separate_symbols || matches!(name, "" | "?") => Dim::UNKNOWN,
        (_, text) if is_exact => {
            Expression::parse(text).map_or_else(|| Dim::symbol(text), |size| size.to_dim())
        }
        (_, name) => Dim::symbol(name),
    }
}

/// A declared type.
pub fn declared(ty: Option<&TypeProto>, separate_symbols: bool) -> Result<Type> {
    let ty = ty.ok_or_else(|| invalid!("the type is missing"))?;
    if let Some(tensor) = &ty.tensor_type {
        let size = |dim: &Dimension| declared_size(dim, separate_symbols);
        let dtype = element_type(tensor.elem_type.into())?;
        let shape = tensor
            .shape
            .as_ref()
            .map(|shape| shape.dim.iter().map(size));
        return Ok(shape
            .map_or(TensorType::unranked(dtype), |shape| {
                TensorType::new(dtype, shape)
            })
            .into());
    }
    let Some(container) = ty.sequence_type.as_ref().or(ty.optional_type.as_ref()) else {
        return Err(unsupported!(
            "types other than tensors, sequences and optionals, such as maps"
        ));
    };
    match (
        declared(container.elem_type.as_ref(), separate_symbols)?,
        ty.sequence_type.is_some(),
    ) {
        (Type::Tensor(tensor), true) => Ok(Type::Sequence(tensor.dtype())),
        (Type::Tensor(tensor), false) => Ok(Type::Optional(Box::new(
            TensorType::unranked(tensor.dtype()).into(),
        ))),
        (sequence @ Type::Sequence(_), false) => Ok(Type::Optional(Box::new(sequence))),
        _ => Err(unsupported!(
            "sequences of anything but tensors, and optionals of optionals"
        )),
    }
}
