//! Tensors from and to NumPy's arrays.

use numpy::npyffi::_PyArray_GET_ITEM_DATA;
use numpy::{
    PyArray1, PyArrayDescr, PyArrayDescrMethods, PyArrayMethods, PyUntypedArray,
    PyUntypedArrayMethods,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::PyByteArray;
use tindra::ir::Element;
use tindra::{DType, Tensor, f16};

use crate::error::{Unsupported, raise};

/// The element types that NumPy has, each with its `dtype.kind`.
const KINDS: &[(DType, u8)] = &[
    (DType::F32, b'f'),
    (DType::F64, b'f'),
    (DType::F16, b'f'),
    (DType::I64, b'i'),
    (DType::I32, b'i'),
    (DType::I16, b'i'),
    (DType::I8, b'i'),
    (DType::U64, b'u'),
    (DType::U32, b'u'),
    (DType::U16, b'u'),
    (DType::U8, b'u'),
    (DType::Bool, b'b'),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    /// The caller blocks until the run ends, so its arrays need not be copied.
    Borrow,
    Copy,
}

/// An array's floats. It keeps the array alive, and NumPy does not resize one that is referred to.
struct BorrowedFloats {
    _array: Py<PyUntypedArray>,
    floats: &'static [f32],
}

impl AsRef<[f32]> for BorrowedFloats {
    fn as_ref(&self) -> &[f32] {
        self.floats
    }
}

fn dtype_of(descriptor: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    let found = KINDS.iter().find(|(dtype, kind)| {
        *kind == descriptor.kind() && dtype.bits() == 8 * descriptor.itemsize()
    });
    found.map(|(dtype, _)| *dtype)
}

/// An array keeps its element type. Anything else is converted to `expected`, if that is known.
pub fn to_tensor(
    object: &Bound<'_, PyAny>,
    expected: Option<DType>,
    memory: Memory,
) -> PyResult<Tensor> {
    let py = object.py();
    let is_plain = |array: &&Bound<'_, PyUntypedArray>| {
        array.is_c_contiguous() && array.dtype().is_native_byteorder() != Some(false)
    };
    let array = match object.cast::<PyUntypedArray>().ok().filter(is_plain) {
        Some(array) => array.clone(),
        None => {
            let arrays = py.import(intern!(py, "tindra._arrays"))?;
            arrays
                .call_method1(intern!(py, "plain"), (object, expected.map(DType::name)))?
                .cast_into()?
        }
    };
    match dtype_of(&array.dtype()) {
        Some(dtype) => numbers(&array, dtype, memory),
        None if b"OSTU".contains(&array.dtype().kind()) => strings(&array),
        None => extended_numbers(&array),
    }
}

#[allow(unsafe_code)]
fn numbers(array: &Bound<'_, PyUntypedArray>, dtype: DType, memory: Memory) -> PyResult<Tensor> {
    let shape = array.shape();
    if array.is_empty() {
        return Tensor::zeros(dtype, shape).map_err(raise);
    }
    // SAFETY: the array is alive, and the GIL is held.
    let start = unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data };

    // Other threads can write an array at any time. Among floats that only spoils the answer, as it
    // does in NumPy, but an index could change after it has been checked.
    if memory == Memory::Borrow && dtype == DType::F32 && start.cast::<f32>().is_aligned() {
        // SAFETY: the array is contiguous and aligned, and the slice goes when its reference does.
        let floats = unsafe { std::slice::from_raw_parts(start.cast(), array.len()) };
        let _array = array.clone().unbind();
        return Tensor::from_shared(shape, BorrowedFloats { _array, floats }).map_err(raise);
    }
    // SAFETY: the array is contiguous, and its elements have the size of `dtype`.
    let bytes =
        unsafe { std::slice::from_raw_parts(start.cast(), array.len() * (dtype.bits() / 8)) };
    Tensor::from_bytes(dtype, shape, bytes).map_err(raise)
}

/// Takes a type that the package ml_dtypes adds to NumPy.
fn extended_numbers(array: &Bound<'_, PyUntypedArray>) -> PyResult<Tensor> {
    let arrays = array.py().import("tindra._arrays")?;
    let name: PyBackedStr = arrays.call_method1("extended_name", (array,))?.extract()?;
    let dtype = DType::ALL.iter().find(|dtype| dtype.name() == &*name);
    let dtype = *dtype.ok_or_else(|| Unsupported::new_err(name.to_string()))?;
    let bytes: PyBackedBytes = arrays
        .call_method1("pack", (array, dtype.bits()))?
        .extract()?;
    Tensor::from_bytes(dtype, array.shape(), &bytes).map_err(raise)
}

fn strings(array: &Bound<'_, PyUntypedArray>) -> PyResult<Tensor> {
    let arrays = array.py().import("tindra._arrays")?;
    let strings: Vec<PyBackedStr> = arrays.call_method1("strings", (array,))?.extract()?;
    Tensor::from_strings(array.shape(), strings).map_err(raise)
}

/// A writable array, which takes over the tensor's memory unless that is shared.
pub fn to_array(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    match tensor.dtype() {
        DType::F32 => adopt::<f32>(py, tensor),
        DType::F64 => adopt::<f64>(py, tensor),
        DType::F16 => adopt::<f16>(py, tensor),
        DType::I64 => adopt::<i64>(py, tensor),
        DType::I32 => adopt::<i32>(py, tensor),
        DType::I16 => adopt::<i16>(py, tensor),
        DType::I8 => adopt::<i8>(py, tensor),
        DType::U64 => adopt::<u64>(py, tensor),
        DType::U32 => adopt::<u32>(py, tensor),
        DType::U16 => adopt::<u16>(py, tensor),
        DType::U8 => adopt::<u8>(py, tensor),
        DType::Bool => adopt::<bool>(py, tensor),
        DType::String => {
            let strings = Vec::from_iter(tensor.strings().map_err(raise)?);
            let flat = py
                .import("numpy")?
                .call_method1("array", (strings, "object"))?;
            flat.call_method1("reshape", (tensor.shape(),))
        }
        extended => {
            let bytes = PyByteArray::new(py, tensor.bytes());
            let arguments = (bytes, extended.name(), extended.bits(), tensor.shape());
            py.import("tindra._arrays")?
                .call_method1("unpack", arguments)
        }
    }
}

fn adopt<T: Element + numpy::Element>(
    py: Python<'_>,
    tensor: Tensor,
) -> PyResult<Bound<'_, PyAny>> {
    let shape = tensor.shape().to_vec();
    let elements = tensor.into_vec::<T>().map_err(raise)?;
    Ok(PyArray1::from_vec(py, elements).reshape(shape)?.into_any())
}
