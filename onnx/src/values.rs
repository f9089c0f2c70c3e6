//! The `.pb` files in which ONNX's test cases keep their inputs and outputs.

use std::sync::Arc;

use prost::Message;
use tindra_ir::{DType, Map, Tensor, TensorType, Type, Value};

use crate::error::{Result, ensure, invalid, unsupported};
use crate::file::{TensorStore, strings};
use crate::proto::{MapProto, OptionalProto, SequenceProto, TensorProto};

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

/// A map's keys, and the bytes of its values. `declared` is their type.
fn entries(proto: &MapProto, (key, declared): (DType, DType)) -> Result<(Tensor, Vec<u8>)> {
    let keys = match key {
        DType::String => strings(&[proto.string_keys.len()], &proto.string_keys)?,
        _ => Tensor::vector(proto.keys.clone()),
    };
    let mut bytes = Vec::new();
    for value in proto.values.iter().flat_map(|list| &list.tensor_values) {
        let value = tensor(value)?;
        ensure!(
            value.len() == 1 && value.dtype() == declared,
            "a map's value is {}, not one {declared}",
            TensorType::from(&value)
        );
        bytes.extend(value.bytes());
    }
    Ok((keys, bytes))
}

fn map(proto: &MapProto, types: (DType, DType)) -> Result<Map> {
    let (keys, bytes) = entries(proto, types)?;
    let values = Tensor::from_bytes(types.1, keys.shape(), &bytes)?;
    Ok(Map::new(keys, values)?)
}

fn maps(protos: &[MapProto], types: (DType, DType)) -> Result<Map> {
    let (keys, _) = entries(protos.first().unwrap_or(&MapProto::default()), types)?;
    let mut bytes = Vec::new();
    for proto in protos {
        let (own_keys, values) = entries(proto, types)?;
        if own_keys != keys {
            return Err(unsupported!("sequences of maps whose keys differ"));
        }
        bytes.extend(values);
    }
    let values = Tensor::from_bytes(types.1, &[protos.len(), keys.len()], &bytes)?;
    Ok(Map::new(keys, values)?)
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

/// Reads a serialised tensor, sequence, map or optional. The bytes do not say which they
/// are, so `ty` does; the element type and shape are the file's own.
///
/// # Errors
///
/// If the bytes are not of that kind, and as [`read_tensor`] for each tensor in them.
pub fn read_value(bytes: &[u8], ty: &Type) -> Result<Value> {
    match ty {
        Type::Tensor(_) => Ok(read_tensor(bytes)?.1.into()),
        Type::Sequence(dtype) => sequence(&decode(bytes, "sequence")?, *dtype),
        &Type::Map(key, value) => Ok(map(&decode(bytes, "map")?, (key, value))?.into()),
        &Type::Maps(key, value) => {
            let sequence: SequenceProto = decode(bytes, "sequence")?;
            Ok(maps(&sequence.map_values, (key, value))?.into())
        }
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
