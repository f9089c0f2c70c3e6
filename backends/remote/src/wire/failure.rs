//! Errors, to and from the wire.

use tindra_backend::Error;

use super::proto::Failure;
use super::proto::failure::Code;
use super::size;

/// Messages quote names from models, which can be of any length.
const LONGEST_MESSAGE: usize = 16 << 10;

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        Self {
            code: code.into(),
            message,
            needed: 0,
            limit: 0,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::Invalid, message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (code, needed, limit) = match error {
            Error::Unsupported(_) => (Code::Unsupported, 0, 0),
            Error::Ir(tindra_ir::Error::TooLarge(_)) => (Code::TooLarge, 0, 0),
            Error::Ir(_) => (Code::Invalid, 0, 0),
            Error::OutOfMemory { needed, limit, .. } => {
                (Code::OutOfMemory, needed as u64, limit as u64)
            }
            Error::Stopped => (Code::Stopped, 0, 0),
            Error::Lost(_) => (Code::Unavailable, 0, 0),
            _ => (Code::Failed, 0, 0),
        };
        Self {
            needed,
            limit,
            ..Self::new(code, error.to_string())
        }
    }
}

impl From<tindra_ir::Error> for Failure {
    fn from(error: tindra_ir::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<tindra_onnx::Error> for Failure {
    fn from(error: tindra_onnx::Error) -> Self {
        let code = match error {
            tindra_onnx::Error::Unsupported(_) => Code::Unsupported,
            tindra_onnx::Error::TooLarge(_) => Code::TooLarge,
            _ => Code::Invalid,
        };
        Self::new(code, error.to_string())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure.code() {
            Code::Invalid => Self::invalid(failure.message),
            Code::Unsupported => Self::Unsupported(failure.message),
            Code::OutOfMemory => Self::out_of_memory(size(failure.needed), size(failure.limit)),
            Code::TooLarge => tindra_ir::Error::TooLarge(failure.message).into(),
            Code::Stopped => Self::Stopped,
            Code::Unavailable => Self::Lost(failure.message),
            Code::Unspecified | Code::Failed => Self::Failed(failure.message),
        }
    }
}
