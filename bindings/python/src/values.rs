//! Values from and to Python: a sequence is a list, and a map is a dict.

use std::sync::Arc;

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use tindra::Value;
use tindra::ir::{Map, Type};

use crate::arrays::{Memory, to_array, to_tensor};
use crate::error::{InvalidArgument, raise};

/// `ty` is `None` for an input that has a default, or does not exist.
pub fn to_input(
    name: &str,
    object: &Bound<'_, PyAny>,
    ty: Option<&Type>,
    memory: Memory,
) -> PyResult<Value> {
    let py = object.py();
    to_value(object, ty, memory).map_err(|error| {
        let is_unsuitable = error.is_instance_of::<PyValueError>(py)
            || error.is_instance_of::<PyTypeError>(py)
            || error.is_instance_of::<PyOverflowError>(py);
        if is_unsuitable {
            InvalidArgument::new_err(format!("input {name:?}: {}", error.value(py)))
        } else {
            error
        }
    })
}

fn to_value(object: &Bound<'_, PyAny>, ty: Option<&Type>, memory: Memory) -> PyResult<Value> {
    Ok(match ty {
        _ if object.is_none() => Value::None,
        Some(Type::Optional(inner)) => to_value(object, Some(inner), memory)?,
        Some(&Type::Sequence(dtype)) => {
            let items = object
                .try_iter()?
                .map(|item| to_tensor(&item?, Some(dtype), memory));
            Value::Sequence(dtype, Arc::new(items.collect::<PyResult<_>>()?))
        }
        Some(&Type::Map(key, value)) => {
            let dict = object.cast::<PyDict>()?;
            let keys = to_tensor(&dict.keys(), Some(key), memory)?;
            let values = to_tensor(&dict.values(), Some(value), memory)?;
            Map::new(keys, values).map_err(raise)?.into()
        }
        _ => to_tensor(object, ty.map(Type::dtype), memory)?.into(),
    })
}

pub fn to_object(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    match value {
        Value::None => Ok(py.None().into_bound(py)),
        Value::Tensor(tensor) => to_array(py, tensor),
        Value::Sequence(_, tensors) => {
            let arrays = Arc::unwrap_or_clone(tensors)
                .into_iter()
                .map(|tensor| to_array(py, tensor));
            Ok(PyList::new(py, arrays.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        other => {
            let map = other.map().map_err(raise)?;
            let keys = to_array(py, map.keys().clone())?;
            let values = to_array(py, map.values().clone())?;
            py.import("tindra._arrays")?
                .call_method1("dicts", (keys, values))
        }
    }
}
