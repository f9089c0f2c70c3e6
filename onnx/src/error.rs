use std::{fmt, io, path::PathBuf};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model was not imported or exported.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's file, or one with its weights, cannot be read.
    #[error("cannot read {path:?}: {reason}")]
    #[non_exhaustive]
    Read {
        /// The file.
        path: PathBuf,
        /// The kind of failure.
        kind: io::ErrorKind,
        /// The system's description of it.
        reason: String,
    },
    /// The model's file, or the one for its weights, cannot be written.
    #[error("cannot write {path:?}: {reason}")]
    #[non_exhaustive]
    Write {
        /// The model's file.
        path: PathBuf,
        /// The kind of failure.
        kind: io::ErrorKind,
        /// The system's description of it.
        reason: String,
    },
    /// The bytes are no ONNX model. The text says what they look like.
    #[error("not an ONNX model: {0}")]
    NotOnnx(String),
    /// The model, or an option given for it, breaks a rule.
    #[error("{0}")]
    Invalid(String),
    /// The model may be valid, but uses what Tindra lacks. Every missing operator is listed.
    #[error("the model uses what Tindra does not support: {}", join(.0))]
    Unsupported(Vec<Missing>),
    /// The model exceeds one of the [`ModelLimits`](crate::ModelLimits).
    #[error("{0}")]
    TooLarge(String),
    /// The graph holds what no model can, such as a probe. The text names the node.
    #[error("cannot export the graph: {0}")]
    Unexportable(String),
}

fn join(missing: &[Missing]) -> String {
    missing
        .iter()
        .map(Missing::to_string)
        .collect::<Vec<_>>()
        .join("; ")
}

impl Error {
    pub(crate) fn read(path: impl Into<PathBuf>, error: &io::Error) -> Self {
        Self::Read {
            path: path.into(),
            kind: error.kind(),
            reason: error.to_string(),
        }
    }

    pub(crate) fn write(path: impl Into<PathBuf>, error: &io::Error) -> Self {
        Self::Write {
            path: path.into(),
            kind: error.kind(),
            reason: error.to_string(),
        }
    }

    /// Says where the error arose: `place: message`.
    pub(crate) fn at(self, place: impl fmt::Display) -> Self {
        match self {
            Self::Invalid(message) => Self::Invalid(format!("{place}: {message}")),
            Self::TooLarge(message) => Self::TooLarge(format!("{place}: {message}")),
            Self::Unexportable(message) => Self::Unexportable(format!("{place}: {message}")),
            Self::Unsupported(mut missing) => {
                for each in missing.iter_mut().filter(|each| each.operator.is_none()) {
                    each.description = format!("{place}: {}", each.description);
                }
                Self::Unsupported(missing)
            }
            other => other,
        }
    }
}

impl From<tindra_ir::Error> for Error {
    fn from(error: tindra_ir::Error) -> Self {
        match error {
            tindra_ir::Error::TooLarge(message) => Self::TooLarge(message),
            other => Self::Invalid(other.to_string()),
        }
    }
}

/// For exporting what a later version of the IR adds.
pub(crate) fn unknown(what: impl fmt::Debug) -> Error {
    Error::Unexportable(format!("ONNX has no {what:?}"))
}

/// One thing that a model uses and Tindra lacks: an operator, an option of one, an opset or a type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Missing {
    pub(crate) operator: Option<(String, String)>,
    pub(crate) description: String,
}

impl Missing {
    /// The operator's domain and name, if it is an operator that is missing. The standard domain is
    /// `ai.onnx`.
    pub fn operator(&self) -> Option<(&str, &str)> {
        self.operator
            .as_ref()
            .map(|(domain, name)| (domain.as_str(), name.as_str()))
    }
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

/// Makes an [`Error::Invalid`] from a format string.
macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::Invalid(format!($($message)*)) };
}

/// Makes an [`Error::Unsupported`] from a format string.
macro_rules! unsupported {
    ($($message:tt)*) => {
        $crate::Error::Unsupported(vec![$crate::Missing {
            operator: None,
            description: format!($($message)*),
        }])
    };
}

/// Makes an [`Error::Unexportable`] from a format string.
macro_rules! unexportable {
    ($($message:tt)*) => { $crate::Error::Unexportable(format!($($message)*)) };
}

/// Returns an [`Error::Invalid`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::invalid!($($message)*));
        }
    };
}

pub(crate) use {ensure, invalid, unexportable, unsupported};
