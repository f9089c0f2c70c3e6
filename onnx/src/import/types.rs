//! The types that a model declares for its graphs' inputs and outputs.

use tindra_ir::{DType, Dim, TensorType, Type};

use crate::error::{Result, invalid, unsupported};
use crate::expression::{EXACT, Expression};
use crate::file::element_type;
use crate::proto::{Dimension, TypeProto};

/// Exporters write a free size as -1, 0, nothing or `?` as well as by name.
pub fn declared_size(dim: &Dimension, separate_symbols: bool) -> Dim {
    let is_exact = dim.denotation == EXACT.as_bytes();
    match (dim.dim_value, dim.dim_param.as_str()) {
        (Some(size @ 1..), _) => size.into(),
        (Some(0), _) if is_exact => 0.into(),
        (_, name) if separate_symbols || matches!(name, "" | "?") => Dim::UNKNOWN,
        (_, text) if is_exact => match Expression::parse(text) {
            Some(size) => size.to_dim(),
            None => Dim::symbol(text),
        },
        (_, name) => Dim::symbol(name),
    }
}

/// A declared type. With `separate_symbols`, the names of its sizes are ignored.
pub fn declared(ty: Option<&TypeProto>, separate_symbols: bool) -> Result<Type> {
    let ty = ty.ok_or_else(|| invalid!("the type is missing"))?;
    if let Some(tensor) = &ty.tensor_type {
        let dtype = element_type(tensor.elem_type.into())?;
        let Some(shape) = &tensor.shape else {
            return Ok(TensorType::unranked(dtype).into());
        };
        let sizes = shape
            .dim
            .iter()
            .map(|dim| declared_size(dim, separate_symbols));
        return Ok(TensorType::new(dtype, sizes).into());
    }

    if let Some(map) = &ty.map_type {
        let key = element_type(map.key_type.into())?;
        return match (key, declared(map.value_type.as_ref(), true)?) {
            (DType::I64 | DType::String, Type::Tensor(value)) => Ok(Type::Map(key, value.dtype())),
            (_, value) => Err(unsupported!("maps from {key} to {value}")),
        };
    }

    let Some(container) = ty.sequence_type.as_ref().or(ty.optional_type.as_ref()) else {
        return Err(unsupported!(
            "types other than tensors, sequences, maps and optionals"
        ));
    };
    let is_sequence = ty.sequence_type.is_some();
    match declared(container.elem_type.as_ref(), separate_symbols)? {
        Type::Tensor(tensor) if is_sequence => Ok(Type::Sequence(tensor.dtype())),
        Type::Map(key, value) if is_sequence => Ok(Type::Maps(key, value)),
        Type::Tensor(tensor) => {
            let unranked = TensorType::unranked(tensor.dtype());
            Ok(Type::Optional(Box::new(unranked.into())))
        }
        sequence @ Type::Sequence(_) if !is_sequence => Ok(Type::Optional(Box::new(sequence))),
        _ => Err(unsupported!(
            "sequences of anything but tensors and maps, and optionals of optionals or maps"
        )),
    }
}
