//! Tindra's errors as the exceptions that ONNX Runtime would raise.

use std::io::ErrorKind;

use pyo3::exceptions::PyTimeoutError;
use pyo3::{PyErr, import_exception};
use tindra::{Error, backend, onnx, runtime};

import_exception!(tindra._errors, Fail);
import_exception!(tindra._errors, InvalidArgument);
import_exception!(tindra._errors, InvalidGraph);
import_exception!(tindra._errors, InvalidProtobuf);
import_exception!(tindra._errors, NoSuchFile);
import_exception!(tindra._errors, Unsupported);

pub fn raise(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    match error {
        _ if error.is_unsupported() => Unsupported::new_err(message),
        Error::Onnx(onnx::Error::Read {
            kind: ErrorKind::NotFound,
            ..
        }) => NoSuchFile::new_err(message),
        Error::Onnx(onnx::Error::NotOnnx(_)) => InvalidProtobuf::new_err(message),
        Error::Onnx(onnx::Error::Invalid(_)) => InvalidGraph::new_err(message),
        Error::Runtime(runtime::Error::Timeout) => PyTimeoutError::new_err(message),
        Error::Runtime(runtime::Error::Device {
            cause: backend::Error::Ir(_),
            ..
        })
        | Error::Ir(_)
        | Error::Disagreement { .. }
        | Error::Runtime(runtime::Error::Ir(_) | runtime::Error::NoOutput { .. }) => {
            InvalidArgument::new_err(message)
        }
        _ => Fail::new_err(message),
    }
}

pub fn raise_text(error: tindra_text::Error) -> PyErr {
    match error {
        tindra_text::Error::Model(error) => raise(error),
        tindra_text::Error::Input(message) => InvalidArgument::new_err(message),
        tindra_text::Error::UnknownPooling => {
            InvalidArgument::new_err(format!("{error}; give `pooling`"))
        }
        error => Fail::new_err(error.to_string()),
    }
}
