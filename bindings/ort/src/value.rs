//! Tensors, sequences and maps, as the caller holds them.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use ort_sys::{
    ONNXTensorElementDataType, ONNXType, OrtAllocator, OrtApi, OrtMemoryInfo, OrtStatusPtr,
    OrtTensorTypeAndShapeInfo, OrtTypeInfo, OrtValue,
};
use tindra::ir::{Map, TensorType, Type};
use tindra::{DType, Tensor, Value};

use crate::handle::{Handle, array, fill, release, text};
use crate::status::{Failure, Result, status, try_give};
use crate::types::{TypeInfo, code_of, dtype_of};

pub enum HeldValue {
    Dense(DenseTensor),
    /// Strings, a sequence or a map, none of which the caller can write in place.
    Opaque {
        value: Value,
        shape: Vec<i64>,
    },
}

/// Numbers that the caller may write at any time between calls.
pub struct DenseTensor {
    dtype: DType,
    shape: Vec<i64>,
    data: *mut [u8],
    /// Owns `data`, unless the caller does.
    _owner: Option<Tensor>,
}

impl Handle for HeldValue {
    type Opaque = OrtValue;
}

fn sizes(shape: &[i64]) -> Result<Vec<usize>> {
    let sizes: std::result::Result<_, _> = shape.iter().map(|&size| size.try_into()).collect();
    sizes.map_err(|_| Failure::invalid(format!("the shape {shape:?} has a negative size")))
}

impl HeldValue {
    pub fn new(value: Value) -> Result<Self> {
        let sizes = value.tensor().map_or(&[][..], Tensor::shape);
        let shape = sizes.iter().map(|&size| size as i64).collect();
        Ok(match value {
            Value::Tensor(mut tensor) if tensor.dtype() != DType::String => {
                Self::Dense(DenseTensor {
                    dtype: tensor.dtype(),
                    shape,
                    data: tensor.bytes_mut()?,
                    _owner: Some(tensor),
                })
            }
            Value::None => return Err(Failure::lacking("an empty optional output through ort")),
            value => Self::Opaque { value, shape },
        })
    }

    /// Numbers are copied: a run that is stopped may read them a little longer than it is waited
    /// for.
    pub unsafe fn to_value(&self) -> Result<Value> {
        Ok(match self {
            Self::Dense(x) => Tensor::from_bytes(x.dtype, &sizes(&x.shape)?, &*x.data)?.into(),
            Self::Opaque { value, .. } => value.clone(),
        })
    }

    /// Fills an output that the caller has allocated.
    pub unsafe fn overwrite(&self, value: &Value) -> Result<()> {
        let Self::Dense(target) = self else {
            return Err(Failure::lacking("allocated outputs that are not numbers"));
        };
        let tensor = value.tensor()?;
        if tensor.dtype() != target.dtype || tensor.shape() != sizes(&target.shape)? {
            return Err(Failure::invalid(format!(
                "an output is {}, but was allocated as {}{:?}",
                TensorType::from(tensor),
                target.dtype,
                target.shape
            )));
        }
        (*target.data).copy_from_slice(tensor.bytes());
        Ok(())
    }

    fn ty(&self) -> Result<Type> {
        Ok(match self {
            Self::Dense(tensor) => TensorType::new(tensor.dtype, sizes(&tensor.shape)?).into(),
            Self::Opaque { value, .. } => match value {
                Value::Sequence(dtype, _) => Type::Sequence(*dtype),
                Value::Map(map) => map.ty(),
                other => TensorType::from(other.tensor()?).into(),
            },
        })
    }

    fn dense(&self) -> Result<&DenseTensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Opaque { .. } => Err(Failure::invalid("the value is no tensor of numbers")),
        }
    }

    fn opaque(&self) -> Result<&Value> {
        match self {
            Self::Dense(_) => Err(Failure::invalid("the value is a tensor of numbers")),
            Self::Opaque { value, .. } => Ok(value),
        }
    }
}

pub fn install(api: &mut OrtApi) {
    api.CreateTensorAsOrtValue = CreateTensorAsOrtValue;
    api.CreateTensorWithDataAsOrtValue = CreateTensorWithDataAsOrtValue;
    api.IsTensor = IsTensor;
    api.GetTypeInfo = GetTypeInfo;
    api.GetTensorTypeAndShape = GetTensorTypeAndShape;
    api.GetTensorElementTypeAndShapeDataReference = GetTensorElementTypeAndShapeDataReference;
    api.GetTensorMutableData = GetTensorMutableData;
    api.GetTensorSizeInBytes = GetTensorSizeInBytes;
    api.TensorAt = TensorAt;
    api.FillStringTensor = FillStringTensor;
    api.GetStringTensorDataLength = GetStringTensorDataLength;
    api.GetStringTensorContent = GetStringTensorContent;
    api.CreateValue = CreateValue;
    api.GetValueCount = GetValueCount;
    api.GetValue = GetValue;
    api.ReleaseValue = release::<HeldValue>;
}

unsafe extern "system" fn CreateTensorAsOrtValue(
    _: *mut OrtAllocator,
    shape: *const i64,
    rank: usize,
    code: ONNXTensorElementDataType,
    out: *mut *mut OrtValue,
) -> OrtStatusPtr {
    try_give(out, || {
        let tensor = Tensor::zeros(dtype_of(code)?, &sizes(array(shape, rank))?)?;
        Ok(HeldValue::new(tensor.into())?.into_handle())
    })
}

unsafe extern "system" fn CreateTensorWithDataAsOrtValue(
    _: *const OrtMemoryInfo,
    data: *mut c_void,
    length: usize,
    shape: *const i64,
    rank: usize,
    code: ONNXTensorElementDataType,
    out: *mut *mut OrtValue,
) -> OrtStatusPtr {
    try_give(out, || {
        let dtype = dtype_of(code)?;
        let shape = array(shape, rank).to_vec();
        let needed = dtype.bytes_for(&sizes(&shape)?);
        let Some(needed) = needed.filter(|&needed| needed <= length && dtype != DType::String)
        else {
            return Err(Failure::invalid(format!(
                "{length} bytes cannot hold {dtype}{shape:?}"
            )));
        };
        // An empty tensor may have a null pointer.
        let start = if needed == 0 {
            ptr::dangling_mut::<u64>().cast()
        } else {
            data.cast()
        };
        let tensor = DenseTensor {
            dtype,
            shape,
            data: ptr::slice_from_raw_parts_mut(start, needed),
            _owner: None,
        };
        Ok(HeldValue::Dense(tensor).into_handle())
    })
}

unsafe extern "system" fn IsTensor(value: *const OrtValue, out: *mut c_int) -> OrtStatusPtr {
    try_give(out, || {
        Ok(HeldValue::get(value).ty()?.tensor().is_ok().into())
    })
}

unsafe extern "system" fn GetTypeInfo(
    value: *const OrtValue,
    out: *mut *mut OrtTypeInfo,
) -> OrtStatusPtr {
    try_give(out, || {
        Ok(TypeInfo::of(&HeldValue::get(value).ty()?)?.into_handle())
    })
}

unsafe extern "system" fn GetTensorTypeAndShape(
    value: *const OrtValue,
    out: *mut *mut OrtTensorTypeAndShapeInfo,
) -> OrtStatusPtr {
    GetTypeInfo(value, out.cast())
}

unsafe extern "system" fn GetTensorElementTypeAndShapeDataReference(
    value: *const OrtValue,
    code: *mut ONNXTensorElementDataType,
    shape_out: *mut *const i64,
    rank: *mut usize,
) -> OrtStatusPtr {
    let value = HeldValue::get(value);
    let (HeldValue::Dense(DenseTensor { shape, .. }) | HeldValue::Opaque { shape, .. }) = value;
    shape_out.write(shape.as_ptr());
    rank.write(shape.len());
    try_give(code, || code_of(value.ty()?.dtype()))
}

unsafe extern "system" fn GetTensorMutableData(
    value: *mut OrtValue,
    out: *mut *mut c_void,
) -> OrtStatusPtr {
    try_give(out, || Ok(HeldValue::get(value).dense()?.data.cast()))
}

unsafe extern "system" fn GetTensorSizeInBytes(
    value: *const OrtValue,
    out: *mut usize,
) -> OrtStatusPtr {
    try_give(out, || Ok(HeldValue::get(value).dense()?.data.len()))
}

unsafe extern "system" fn TensorAt(
    value: *mut OrtValue,
    index: *const i64,
    rank: usize,
    out: *mut *mut c_void,
) -> OrtStatusPtr {
    try_give(out, || {
        let DenseTensor {
            dtype, shape, data, ..
        } = HeldValue::get(value).dense()?;
        let index = array(index, rank);
        let axes = index.iter().zip(shape);
        let is_inside =
            rank == shape.len() && axes.clone().all(|(at, &size)| (0..size).contains(at));
        if !is_inside || dtype.bits() < 8 {
            return Err(Failure::invalid(format!(
                "cannot index {dtype}{shape:?} at {index:?}"
            )));
        }
        let position = axes.fold(0, |position, (at, size)| position * size + at) as usize;
        Ok(data.cast::<u8>().add(position * (dtype.bits() / 8)).cast())
    })
}

unsafe extern "system" fn FillStringTensor(
    value: *mut OrtValue,
    strings: *const *const c_char,
    count: usize,
) -> OrtStatusPtr {
    status(|| {
        let value = HeldValue::get_mut(value);
        let strings = array(strings, count).iter().map(|&start| text(start));
        let strings = strings.collect::<Result<Vec<_>>>()?;
        let tensor = Tensor::from_strings(value.opaque()?.tensor()?.shape(), strings)?;
        *value = HeldValue::new(tensor.into())?;
        Ok(())
    })
}

unsafe extern "system" fn GetStringTensorDataLength(
    value: *const OrtValue,
    out: *mut usize,
) -> OrtStatusPtr {
    try_give(out, || {
        let strings = HeldValue::get(value).opaque()?.tensor()?.strings()?;
        Ok(strings.map(str::len).sum())
    })
}

unsafe extern "system" fn GetStringTensorContent(
    value: *const OrtValue,
    bytes: *mut c_void,
    room: usize,
    offsets: *mut usize,
    count: usize,
) -> OrtStatusPtr {
    status(|| {
        let strings = HeldValue::get(value).opaque()?.tensor()?.strings()?;
        fill(bytes.cast(), room, strings.clone().flat_map(str::bytes));
        let starts = strings.scan(0, |end, string| {
            Some(std::mem::replace(end, *end + string.len()))
        });
        fill(offsets, count, starts);
        Ok(())
    })
}

unsafe extern "system" fn CreateValue(
    parts: *const *const OrtValue,
    count: usize,
    kind: ONNXType,
    out: *mut *mut OrtValue,
) -> OrtStatusPtr {
    try_give(out, || {
        let mut tensors = Vec::new();
        for &part in array(parts, count) {
            tensors.push(HeldValue::get(part).to_value()?.into_tensor()?);
        }
        let value = match (kind, &tensors[..]) {
            (ONNXType::ONNX_TYPE_MAP, [keys, values]) => {
                Map::new(keys.clone(), values.clone())?.into()
            }
            (ONNXType::ONNX_TYPE_SEQUENCE, [first, ..]) => {
                Value::Sequence(first.dtype(), Arc::new(tensors))
            }
            _ => {
                return Err(Failure::invalid(format!(
                    "{count} tensors make no {kind:?}"
                )));
            }
        };
        Ok(HeldValue::new(value)?.into_handle())
    })
}

unsafe extern "system" fn GetValueCount(value: *const OrtValue, out: *mut usize) -> OrtStatusPtr {
    try_give(out, || part_count(HeldValue::get(value).opaque()?))
}

unsafe extern "system" fn GetValue(
    value: *const OrtValue,
    index: c_int,
    _: *mut OrtAllocator,
    out: *mut *mut OrtValue,
) -> OrtStatusPtr {
    try_give(out, || {
        let part = part(HeldValue::get(value).opaque()?, index as usize)?;
        Ok(HeldValue::new(part)?.into_handle())
    })
}

/// The parts of a sequence are its items. Those of a map are its keys and its values.
fn part_count(value: &Value) -> Result<usize> {
    Ok(match value {
        Value::Map(map) => match *map.values().shape() {
            [maps, _] => maps,
            _ => 2,
        },
        other => other.sequence()?.len(),
    })
}

fn part(value: &Value, index: usize) -> Result<Value> {
    if index >= part_count(value)? {
        return Err(Failure::invalid(format!("the value has no part {index}")));
    }
    let Value::Map(map) = value else {
        return Ok(value.sequence()?[index].clone().into());
    };
    let values = map.values();
    let [maps, keys] = *values.shape() else {
        return Ok([map.keys(), values][index].clone().into());
    };
    let row = match values.strings() {
        Ok(strings) => Tensor::from_strings(&[keys], strings.skip(index * keys).take(keys))?,
        Err(_) => {
            let length = values.bytes().len() / maps;
            Tensor::from_bytes(
                values.dtype(),
                &[keys],
                &values.bytes()[index * length..][..length],
            )?
        }
    };
    Ok(Map::new(map.keys().clone(), row)?.into())
}
