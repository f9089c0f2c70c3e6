//! Stored tensors, in each of the forms that ONNX has for them.

use std::borrow::Cow;
use std::sync::Arc;

use tindra_ir::{Constant, DType, Tensor};

use super::external::ExternalData;
use super::source::Source;
use crate::ModelLimits;
use crate::error::{Error, Result, ensure, invalid, unsupported};
use crate::proto::{EXTERNAL, SparseTensor, TensorProto};

/// ONNX's `DataType` numbers.
const CODES: &[(i32, DType)] = &[
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (8, DType::String),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
    (17, DType::F8E4M3FN),
    (18, DType::F8E4M3FNUZ),
    (19, DType::F8E5M2),
    (20, DType::F8E5M2FNUZ),
    (21, DType::U4),
    (22, DType::I4),
    (23, DType::F4E2M1),
    (24, DType::F8E8M0),
    (25, DType::U2),
    (26, DType::I2),
];

pub fn element_type(code: i64) -> Result<DType> {
    if let Some(&(_, dtype)) = CODES.iter().find(|(own, _)| i64::from(*own) == code) {
        return Ok(dtype);
    }
    Err(match code {
        14 | 15 => unsupported!("complex tensors"),
        27 | 28 => unsupported!("6-bit floats"),
        29.. => unsupported!("element type {code}"),
        _ => invalid!("{code} is no element type"),
    })
}

/// 0, which stands for an undefined type, if ONNX lacks this one.
pub fn element_code(dtype: DType) -> i32 {
    CODES
        .iter()
        .find(|(_, own)| *own == dtype)
        .map_or(0, |(code, _)| *code)
}

/// The places where a model's tensors have their bytes.
#[derive(Clone)]
pub struct TensorStore {
    /// The model's own file.
    pub(super) own: Source,
    pub(super) external: Arc<ExternalData>,
    pub limits: ModelLimits,
}

impl TensorStore {
    /// For tensors that hold their own bytes.
    pub fn none() -> Self {
        Self {
            own: Source::memory([]),
            external: Arc::new(ExternalData::nowhere()),
            limits: ModelLimits::default(),
        }
    }

    pub fn constant(&self, tensor: &TensorProto) -> Result<Constant> {
        self.dense(tensor)
            .map_err(|error| error.at(format_args!("tensor {:?}", tensor.name)))
    }

    /// The shape and the number of bytes, if they are valid and within the limits.
    fn layout(&self, dtype: DType, dims: &[i64]) -> Result<(Vec<usize>, usize)> {
        let shape = dims
            .iter()
            .map(|&size| usize::try_from(size))
            .collect::<Result<Vec<_>, _>>();
        let shape = shape.map_err(|_| invalid!("shape {dims:?} has a negative size"))?;
        let bytes = dtype
            .bytes_for(&shape)
            .ok_or_else(|| Error::TooLarge(format!("shape {dims:?} is too large")))?;
        self.limits.check_constant(bytes)?;
        Ok((shape, bytes))
    }

    fn dense(&self, tensor: &TensorProto) -> Result<Constant> {
        let dtype = element_type(tensor.data_type.into())?;
        let (shape, needed) = self.layout(dtype, &tensor.dims)?;
        if dtype == DType::String {
            return Ok(strings(&shape, &tensor.string_data)?.into());
        }
        let needed = needed as u64;

        // Bytes that still lie in a file are read later, but their bounds are checked now.
        let deferred = |source: Source, offset: u64, length: u64| -> Result<Constant> {
            ensure!(
                length == needed,
                "{dtype}{shape:?} needs {needed} bytes, but {length} were given"
            );
            let end = source.length;
            ensure!(
                offset.checked_add(needed).is_some_and(|last| last <= end),
                "its {needed} bytes at offset {offset} run past the end of their file, which has \
                 {end}"
            );
            Ok(Constant::deferred(dtype, &shape, source.bytes, offset)?)
        };

        // The tensor is external: one of the weights that the caller gave, or in another file.
        if let Some(location) = location(tensor) {
            if let Some(weight) = self.external.weight(&location)? {
                ensure!(
                    weight.dtype() == dtype && weight.shape() == shape,
                    "it is {dtype}{shape:?}, but weight {location} is {}{:?}",
                    weight.dtype(),
                    weight.shape()
                );
                return Ok(weight.clone());
            }
            let offset = external_number(tensor, "offset")?.unwrap_or(0);
            let length = external_number(tensor, "length")?.unwrap_or(needed);
            return deferred(self.external.open(&location)?, offset, length);
        }

        // It is in the model's own file, and was too long to copy.
        if let Some(span) = &tensor.skipped {
            return deferred(self.own.clone(), span.offset, span.length);
        }

        // It was decoded with the model.
        let decoded = match tensor.raw_data.as_deref() {
            Some(raw) if !raw.is_empty() => Tensor::from_bytes(dtype, &shape, raw)?,
            _ => Tensor::from_bytes(dtype, &shape, &listed_bytes(dtype, tensor))?,
        };
        Ok(decoded.into())
    }

    pub fn sparse(&self, sparse: &SparseTensor) -> Result<Constant> {
        let place = |error: Error| error.at(format_args!("sparse tensor {:?}", sparse.name()));
        self.densify(sparse).map(Constant::from).map_err(place)
    }

    fn densify(&self, sparse: &SparseTensor) -> Result<Tensor> {
        let load = |part: &Option<TensorProto>| -> Result<Tensor> {
            let Some(part) = part else {
                return Err(invalid!("its values or indices are missing"));
            };
            Ok(self.dense(part)?.load()?)
        };
        let values = load(&sparse.values)?;
        let indices = load(&sparse.indices)?;
        let (shape, _) = self.layout(values.dtype(), &sparse.dims)?;
        let width = values.dtype().bits() / 8;
        if width == 0 || values.dtype() == DType::String {
            return Err(unsupported!("sparse tensors of {}", values.dtype()));
        }
        // A matrix of indices has a coordinate for each axis. A vector counts through all elements.
        let flat = [shape.iter().product()];
        let axes = if indices.shape().len() == 2 {
            &shape[..]
        } else {
            &flat
        };
        let indices = indices.to_ints()?;
        ensure!(
            !axes.is_empty() && indices.len() == values.len() * axes.len(),
            "its indices do not suit its values"
        );
        let mut dense = Tensor::zeros(values.dtype(), &shape)?;
        let bytes = dense.bytes_mut()?;
        for (coordinates, value) in indices.chunks(axes.len()).zip(values.bytes().chunks(width)) {
            let Some(offset) = row_major_offset(coordinates, axes) else {
                return Err(invalid!("index {coordinates:?} lies outside {shape:?}"));
            };
            bytes[offset * width..][..width].copy_from_slice(value);
        }
        Ok(dense)
    }
}

/// A tensor of the strings that a message lists.
pub fn strings(shape: &[usize], listed: &[Vec<u8>]) -> Result<Tensor> {
    let texts = listed.iter().map(|bytes| str::from_utf8(bytes));
    let texts = texts.collect::<Result<Vec<_>, _>>();
    Ok(Tensor::from_strings(
        shape,
        texts.map_err(|_| invalid!("a string is not UTF-8"))?,
    )?)
}

/// `None` if the coordinates lie outside the shape.
fn row_major_offset(coordinates: &[i64], shape: &[usize]) -> Option<usize> {
    let mut offset = 0;
    for (&index, &size) in coordinates.iter().zip(shape) {
        let index = usize::try_from(index).ok()?;
        if index >= size {
            return None;
        }
        offset = offset * size + index;
    }
    Some(offset)
}

/// Where the tensor's bytes are, if they are external.
pub fn location(tensor: &TensorProto) -> Option<Cow<'_, str>> {
    if tensor.data_location != EXTERNAL {
        return None;
    }
    Some(external_entry(tensor, "location").unwrap_or_default())
}

fn external_entry<'a>(tensor: &'a TensorProto, key: &str) -> Option<Cow<'a, str>> {
    let entry = tensor
        .external_data
        .iter()
        .rfind(|entry| entry.key == key.as_bytes())?;
    Some(String::from_utf8_lossy(&entry.value))
}

fn external_number(tensor: &TensorProto, key: &str) -> Result<Option<u64>> {
    let Some(text) = external_entry(tensor, key) else {
        return Ok(None);
    };
    match text.parse() {
        Ok(number) => Ok(Some(number)),
        Err(_) => Err(invalid!("the external data's {key} is {text:?}")),
    }
}

/// The bytes of elements that are listed as numbers. Narrow types are listed as bit patterns, those
/// under a byte already packed.
fn listed_bytes(dtype: DType, tensor: &TensorProto) -> Vec<u8> {
    let width = dtype.bits().div_ceil(8);
    match dtype {
        DType::F32 => tensor
            .float_data
            .iter()
            .flat_map(|x| x.to_le_bytes())
            .collect(),
        DType::F64 => tensor
            .double_data
            .iter()
            .flat_map(|x| x.to_le_bytes())
            .collect(),
        DType::I64 => tensor
            .int64_data
            .iter()
            .flat_map(|x| x.to_le_bytes())
            .collect(),
        DType::Bool => tensor
            .int32_data
            .iter()
            .map(|&x| u8::from(x != 0))
            .collect(),
        DType::U32 | DType::U64 => tensor
            .uint64_data
            .iter()
            .flat_map(|x| x.to_le_bytes().into_iter().take(width))
            .collect(),
        _ => tensor
            .int32_data
            .iter()
            .flat_map(|x| x.to_le_bytes().into_iter().take(width))
            .collect(),
    }
}
