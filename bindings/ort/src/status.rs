//! Errors, as the C API reports them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ort_sys::{OrtErrorCode, OrtStatusPtr};
use tindra::Error;
use tindra::onnxruntime::ErrorCode;

pub type Result<T> = std::result::Result<T, Failure>;

pub struct Failure(OrtErrorCode, String);

impl Failure {
    pub fn new(message: impl ToString) -> Self {
        Self(OrtErrorCode::ORT_FAIL, message.to_string())
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self(OrtErrorCode::ORT_INVALID_ARGUMENT, message.to_string())
    }

    pub fn lacking(what: &str) -> Self {
        let message = format!("Tindra does not support {what}");
        Self(OrtErrorCode::ORT_NOT_IMPLEMENTED, message)
    }

    pub fn into_status(self) -> OrtStatusPtr {
        ort_sys::stub::Error::new_sys(self.0, self.1.replace('\0', "\\0"))
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let code = match ErrorCode::of(&error) {
            ErrorCode::Fail => OrtErrorCode::ORT_FAIL,
            ErrorCode::InvalidArgument => OrtErrorCode::ORT_INVALID_ARGUMENT,
            ErrorCode::InvalidGraph => OrtErrorCode::ORT_INVALID_GRAPH,
            ErrorCode::InvalidProtobuf => OrtErrorCode::ORT_INVALID_PROTOBUF,
            ErrorCode::NoSuchFile => OrtErrorCode::ORT_NO_SUCHFILE,
            ErrorCode::NotImplemented => OrtErrorCode::ORT_NOT_IMPLEMENTED,
        };
        Self(code, error.to_string())
    }
}

/// Does the work of a C function, out of which a panic would abort the process.
pub fn status(work: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => OrtStatusPtr::default(),
        Ok(Err(failure)) => failure.into_status(),
        Err(_) => Failure::new("Tindra panicked").into_status(),
    }
}

/// Writes a function's result, and reports success.
pub unsafe fn give<T>(out: *mut T, result: T) -> OrtStatusPtr {
    out.write(result);
    OrtStatusPtr::default()
}

/// As [`give`], for work that can fail.
pub unsafe fn try_give<T>(out: *mut T, work: impl FnOnce() -> Result<T>) -> OrtStatusPtr {
    status(|| work().map(|result| out.write(result)))
}
