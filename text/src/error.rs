use std::path::PathBuf;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a folder was not loaded, or texts were not answered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing or damaged, or asks for what Tindra lacks.
    #[error("{path:?} {problem}")]
    #[non_exhaustive]
    File {
        /// The file or the folder.
        path: PathBuf,
        /// What is wrong with it, as the rest of a sentence.
        problem: String,
    },
    /// Neither the folder nor the caller says how to turn the tokens' vectors into one.
    #[error("the folder does not say how to pool the tokens' vectors")]
    UnknownPooling,
    /// The model does not take or give what its task needs.
    #[error("the model {0}")]
    Unsuitable(String),
    /// The texts or the options cannot be used.
    #[error("{0}")]
    Input(String),
    /// A download failed.
    #[error("{0}")]
    Download(String),
    /// The model did not load or run.
    #[error(transparent)]
    Model(#[from] tindra::Error),
}

impl Error {
    pub(crate) fn file(path: impl Into<PathBuf>, problem: impl Into<String>) -> Self {
        Self::File {
            path: path.into(),
            problem: problem.into(),
        }
    }
}

impl From<tindra::ir::Error> for Error {
    fn from(error: tindra::ir::Error) -> Self {
        Self::Model(error.into())
    }
}

impl From<tindra::runtime::Error> for Error {
    fn from(error: tindra::runtime::Error) -> Self {
        Self::Model(error.into())
    }
}
