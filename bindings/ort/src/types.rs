//! The types of inputs, outputs and values.
//!
//! The C API has a kind of pointer for each kind of type. Here all point to a [`TypeInfo`].

use std::ffi::{CString, c_char};

use ort_sys::ONNXTensorElementDataType::*;
use ort_sys::{
    ONNXTensorElementDataType, ONNXType, OrtApi, OrtStatusPtr, OrtTensorTypeAndShapeInfo,
    OrtTypeInfo,
};
use tindra::DType;
use tindra::ir::{Dim, Symbol, TensorType, Type};

use crate::handle::{Handle, array, fill, release};
use crate::status::{Failure, Result, give, try_give};

const ELEMENT_TYPES: &[(DType, ONNXTensorElementDataType)] = &[
    (DType::F32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
    (DType::F64, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE),
    (DType::F16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16),
    (DType::BF16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16),
    (DType::I64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64),
    (DType::I32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32),
    (DType::I16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16),
    (DType::I8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8),
    (DType::I4, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4),
    (DType::I2, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2),
    (DType::U64, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64),
    (DType::U32, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32),
    (DType::U16, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16),
    (DType::U8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8),
    (DType::U4, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4),
    (DType::U2, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2),
    (DType::Bool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL),
    (DType::String, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING),
    (DType::F8E4M3FN, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN),
    (
        DType::F8E4M3FNUZ,
        ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FNUZ,
    ),
    (DType::F8E5M2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2),
    (
        DType::F8E5M2FNUZ,
        ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2FNUZ,
    ),
    (DType::F8E8M0, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E8M0),
    (DType::F4E2M1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT4E2M1),
];

pub fn dtype_of(code: ONNXTensorElementDataType) -> Result<DType> {
    dtype_numbered(code as i32)
}

pub fn dtype_numbered(number: i32) -> Result<DType> {
    match ELEMENT_TYPES
        .iter()
        .find(|(_, code)| *code as i32 == number)
    {
        Some(&(dtype, _)) => Ok(dtype),
        None => Err(Failure::lacking(&format!("ONNX's element type {number}"))),
    }
}

pub fn code_of(dtype: DType) -> Result<ONNXTensorElementDataType> {
    let found = ELEMENT_TYPES.iter().find(|(own, _)| *own == dtype);
    Ok(found
        .ok_or_else(|| Failure::lacking(&format!("{dtype} through ort")))?
        .1)
}

#[derive(Clone)]
pub struct TypeInfo {
    kind: ONNXType,
    /// Of a tensor's elements, or of a map's keys.
    element: ONNXTensorElementDataType,
    /// A tensor's sizes, with -1 for those that vary, and their names.
    axes: Vec<(i64, CString)>,
    /// What a sequence, an optional or a map holds.
    inner: Option<Box<Self>>,
}

impl Handle for TypeInfo {
    type Opaque = OrtTypeInfo;
}

impl TypeInfo {
    pub fn of(ty: &Type) -> Result<Self> {
        let tensor = |dtype| Some(TensorType::unranked(dtype).into());
        let (kind, inner) = match *ty {
            Type::Tensor(_) => (ONNXType::ONNX_TYPE_TENSOR, None),
            Type::Sequence(dtype) => (ONNXType::ONNX_TYPE_SEQUENCE, tensor(dtype)),
            Type::Optional(ref inner) => (ONNXType::ONNX_TYPE_OPTIONAL, Some((**inner).clone())),
            Type::Map(_, value) => (ONNXType::ONNX_TYPE_MAP, tensor(value)),
            Type::Maps(key, value) => (ONNXType::ONNX_TYPE_SEQUENCE, Some(Type::Map(key, value))),
            _ => return Err(Failure::lacking(&format!("{ty} through ort"))),
        };
        let element = match *ty {
            Type::Map(key, _) => key,
            _ => ty.dtype(),
        };
        let axis = |dim: &Dim| {
            let name = dim.as_symbol().and_then(Symbol::name).unwrap_or_default();
            (
                dim.fixed().unwrap_or(-1),
                CString::new(name).unwrap_or_default(),
            )
        };
        Ok(Self {
            kind,
            element: code_of(element)?,
            axes: ty.shape().unwrap_or_default().iter().map(axis).collect(),
            inner: inner.as_ref().map(Self::of).transpose()?.map(Box::new),
        })
    }
}

pub fn install(api: &mut OrtApi) {
    api.GetOnnxTypeFromTypeInfo = GetOnnxTypeFromTypeInfo;
    api.GetDimensionsCount = GetDimensionsCount;
    api.GetDimensions = GetDimensions;
    api.GetSymbolicDimensions = GetSymbolicDimensions;
    api.ReleaseTensorTypeAndShapeInfo = ReleaseTensorTypeAndShapeInfo;
    api.CastTypeInfoToTensorInfo = cast;
    api.CastTypeInfoToSequenceTypeInfo = cast;
    api.CastTypeInfoToMapTypeInfo = cast;
    api.CastTypeInfoToOptionalTypeInfo = cast;
    api.GetTensorElementType = element;
    api.GetMapKeyType = element;
    api.GetSequenceElementType = inner;
    api.GetMapValueType = inner;
    api.GetOptionalContainedTypeInfo = inner;
    api.ReleaseTypeInfo = release::<TypeInfo>;
    api.CreateTensorTypeAndShapeInfo = CreateTensorTypeAndShapeInfo;
    api.SetTensorElementType = SetTensorElementType;
    api.SetDimensions = SetDimensions;
}

unsafe extern "system" fn cast<Kind>(
    info: *const OrtTypeInfo,
    out: *mut *const Kind,
) -> OrtStatusPtr {
    give(out, info.cast())
}

unsafe extern "system" fn element<Kind>(
    info: *const Kind,
    out: *mut ONNXTensorElementDataType,
) -> OrtStatusPtr {
    give(out, TypeInfo::get(info.cast()).element)
}

unsafe extern "system" fn inner<Kind>(
    info: *const Kind,
    out: *mut *mut OrtTypeInfo,
) -> OrtStatusPtr {
    let inner = TypeInfo::get(info.cast()).inner.clone();
    try_give(out, || match inner {
        Some(inner) => Ok(inner.into_handle()),
        None => Err(Failure::invalid("a tensor holds no other type")),
    })
}

unsafe extern "system" fn GetOnnxTypeFromTypeInfo(
    info: *const OrtTypeInfo,
    out: *mut ONNXType,
) -> OrtStatusPtr {
    give(out, TypeInfo::get(info).kind)
}

unsafe extern "system" fn GetDimensionsCount(
    info: *const OrtTensorTypeAndShapeInfo,
    out: *mut usize,
) -> OrtStatusPtr {
    give(out, TypeInfo::get(info.cast()).axes.len())
}

unsafe extern "system" fn GetDimensions(
    info: *const OrtTensorTypeAndShapeInfo,
    out: *mut i64,
    room: usize,
) -> OrtStatusPtr {
    let axes = &TypeInfo::get(info.cast()).axes;
    fill(out, room, axes.iter().map(|(size, _)| *size));
    OrtStatusPtr::default()
}

unsafe extern "system" fn GetSymbolicDimensions(
    info: *const OrtTensorTypeAndShapeInfo,
    out: *mut *const c_char,
    room: usize,
) -> OrtStatusPtr {
    let axes = &TypeInfo::get(info.cast()).axes;
    fill(out, room, axes.iter().map(|(_, name)| name.as_ptr()));
    OrtStatusPtr::default()
}

unsafe extern "system" fn ReleaseTensorTypeAndShapeInfo(info: *mut OrtTensorTypeAndShapeInfo) {
    release::<TypeInfo>(info.cast());
}

/// `ort` describes every port back to us, for editing models, and panics if that cannot begin.
unsafe extern "system" fn CreateTensorTypeAndShapeInfo(
    out: *mut *mut OrtTensorTypeAndShapeInfo,
) -> OrtStatusPtr {
    let scalar = TensorType::scalar(DType::F32).into();
    try_give(out, || Ok(TypeInfo::of(&scalar)?.into_handle().cast()))
}

unsafe extern "system" fn SetTensorElementType(
    info: *mut OrtTensorTypeAndShapeInfo,
    code: ONNXTensorElementDataType,
) -> OrtStatusPtr {
    TypeInfo::get_mut(info.cast()).element = code;
    OrtStatusPtr::default()
}

unsafe extern "system" fn SetDimensions(
    info: *mut OrtTensorTypeAndShapeInfo,
    sizes: *const i64,
    rank: usize,
) -> OrtStatusPtr {
    let axes = array(sizes, rank)
        .iter()
        .map(|&size| (size, CString::default()));
    TypeInfo::get_mut(info.cast()).axes = axes.collect();
    OrtStatusPtr::default()
}
