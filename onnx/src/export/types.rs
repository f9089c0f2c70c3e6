//! Types, as a model declares them.

use tindra_ir::{Constant, DType, Dim, Tensor, Type};

use crate::expression::EXACT;
use crate::file::element_code;
use crate::proto::{
    Dimension, ElementType, MapType, ShapeProto, TensorProto, TensorTypeProto, TypeProto,
};

/// A tensor without its elements.
pub fn tensor(name: &str, constant: &Constant) -> TensorProto {
    TensorProto {
        name: name.to_owned(),
        data_type: element_code(constant.dtype()),
        dims: constant.shape().iter().map(|&size| size as i64).collect(),
        ..TensorProto::default()
    }
}

/// A tensor with its elements.
pub fn whole_tensor(name: &str, elements: &Tensor) -> TensorProto {
    let mut proto = tensor(name, &elements.clone().into());
    match elements.strings() {
        Ok(strings) => proto.string_data = strings.map(Vec::from).collect(),
        Err(_) => proto.raw_data = Some(elements.bytes().to_vec()),
    }
    proto
}

/// The type of one of the main graph's ports.
pub fn declare(ty: &Type) -> TypeProto {
    let holding = |inner: TypeProto| {
        Some(Box::new(ElementType {
            elem_type: Some(inner),
        }))
    };
    match ty {
        Type::Sequence(dtype) => TypeProto {
            sequence_type: holding(of_tensor(*dtype, None)),
            ..TypeProto::default()
        },
        &Type::Map(key, value) => TypeProto {
            map_type: Some(Box::new(MapType {
                key_type: element_code(key),
                value_type: Some(of_tensor(value, Some(&[]))),
            })),
            ..TypeProto::default()
        },
        &Type::Maps(key, value) => TypeProto {
            sequence_type: holding(declare(&Type::Map(key, value))),
            ..TypeProto::default()
        },
        Type::Optional(inner) => TypeProto {
            optional_type: holding(declare(inner)),
            ..TypeProto::default()
        },
        _ => of_tensor(ty.dtype(), ty.shape()),
    }
}

/// The type of a nested graph's port. Its symbols are its own, whereas ONNX's names hold for the
/// whole model.
pub fn declare_nested(ty: &Type) -> TypeProto {
    declare(
        &ty.clone()
            .map_dims(|_, size| size.fixed().map_or(Dim::UNKNOWN, Dim::from)),
    )
}

fn of_tensor(dtype: DType, shape: Option<&[Dim]>) -> TypeProto {
    let shape = shape.map(|shape| ShapeProto {
        dim: shape.iter().map(dimension).collect(),
    });
    TypeProto {
        tensor_type: Some(TensorTypeProto {
            elem_type: element_code(dtype),
            shape,
        }),
        ..TypeProto::default()
    }
}

fn dimension(size: &Dim) -> Dimension {
    // A size is marked as exact where an import could take it for something else: a formula for a
    // mere name, or 0 for an unknown size.
    let (dim_param, is_exact) = match size.as_symbol().and_then(|symbol| symbol.name()) {
        Some(name) if !matches!(name, "" | "?") => (name.to_owned(), false),
        _ if size.fixed().is_some() || !size.follows_from_inputs() => (String::new(), size.is(0)),
        _ => (size.to_string(), true),
    };
    Dimension {
        dim_value: size.fixed(),
        dim_param,
        denotation: if is_exact { EXACT.into() } else { Vec::new() },
    }
}
