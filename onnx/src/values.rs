//! The `.pb` files in which ONNX's test cases keep their inputs and outputs.

use std::sync::Arc;

use prost::Message;
use tindra_ir::{DType, Tensor, Type, Value};

use crate::error::{Result, invalid, unsupported};
use crate::file::TensorStore;
use crate::proto::{OptionalProto, SequenceProto, TensorProto};

fn decode<M: Message + Default>(bytes: &[u8], what: &str) -> Result<M> {
    M::decode(bytes).map_err(|error| invalid!("not an ONNX {what}: {error}"))
}

fn tensor(proto: &TensorProto) -> Result<Tensor> {
    Ok(TensorStore::none().constant(proto)?.load()?)
}

fn sequence(proto: &SequenceProto, declared: DType) -> Result<Value> {
    let tensors = proto
        .tensor_values
        .iter()
        .map(tensor)
        .collect::<Result<Vec<_>>>()?;
    let dtype = tensors.first().map_or(declared, Tensor::dtype);
    Ok(Value::Sequence(dtype, Arc::new(tensors)))
}

/// Reads a serialised `TensorProto`: its name, which may be empty, and its elements.
///
/// # Errors
///
/// If the bytes are no whole tensor, if its data is external, or if Tindra lacks its element type.
pub fn read_tensor(bytes: &[u8]) -> Result<(String, Tensor)> {
    let proto: TensorProto = decode(bytes, "tensor")?;
    let tensor = tensor(&proto)?;
    Ok((proto.name, tensor))
}

/// Reads a serialised tensor, sequence or optional. The bytes do not say which of the three they
/// are, so `ty` does; the element type and shape are the file's own.
///
/// # Errors
///
/// If the bytes are not of that kind, and as [`read_tensor`] for each tensor in them.
pub fn read_value(bytes: &[u8], ty: &Type) -> Result<Value> {
    match ty {
        Type::Tensor(_) => Ok(read_tensor(bytes)?.1.into()),
        Type::Sequence(dtype) => sequence(&decode(bytes, "sequence")?, *dtype),
        Type::Optional(_) => {
            let optional: OptionalProto = decode(bytes, "optional")?;
            if let Some(proto) = &optional.tensor_value {
                tensor(proto).map(Value::from)
            } else if let Some(proto) = &optional.sequence_value {
                sequence(proto, ty.dtype())
            } else {
                Ok(Value::None)
            }
        }
        other => Err(unsupported!("values of type {other}")),
    }
}
