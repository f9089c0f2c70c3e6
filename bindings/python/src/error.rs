//! Tindra's errors as the exceptions that ONNX Runtime would raise.

use pyo3::exceptions::PyTimeoutError;
use pyo3::{PyErr, import_exception};
use tindra::onnxruntime::ErrorCode;
use tindra::{Error, runtime};

import_exception!(tindra._errors, Fail);
import_exception!(tindra._errors, InvalidArgument);
import_exception!(tindra._errors, InvalidGraph);
import_exception!(tindra._errors, InvalidProtobuf);
import_exception!(tindra._errors, NoSuchFile);
import_exception!(tindra._errors, Unsupported);

pub fn raise(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    if error == Error::Runtime(runtime::Error::Timeout) {
        return PyTimeoutError::new_err(message);
    }
    match ErrorCode::of(&error) {
        ErrorCode::Fail => Fail::new_err(message),
        ErrorCode::InvalidArgument => InvalidArgument::new_err(message),
        ErrorCode::InvalidGraph => InvalidGraph::new_err(message),
        ErrorCode::InvalidProtobuf => InvalidProtobuf::new_err(message),
        ErrorCode::NoSuchFile => NoSuchFile::new_err(message),
        ErrorCode::NotImplemented => Unsupported::new_err(message),
    }
}

pub fn raise_text(error: tindra_text::Error) -> PyErr {
    match error {
        tindra_text::Error::Model(error) => raise(error),
        tindra_text::Error::Input(message) => InvalidArgument::new_err(message),
        tindra_text::Error::UnknownPooling => InvalidArgument::new_err(format!(
            "{error}; load it as an `Embedder`, and give `pooling`"
        )),
        error => Fail::new_err(error.to_string()),
    }
}
