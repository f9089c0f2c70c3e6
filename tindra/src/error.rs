/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model was not loaded, or a request not answered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file cannot be read, is no valid model, or uses what Tindra lacks.
    #[error(transparent)]
    Onnx(#[from] tindra_onnx::Error),
    /// The host refused or failed the model or the request.
    #[error(transparent)]
    Runtime(#[from] tindra_runtime::Error),
    /// A tensor was made or read with the wrong type or shape.
    #[error(transparent)]
    Ir(#[from] tindra_ir::Error),
    /// A model could not be profiled or quantized.
    #[cfg(feature = "quantizer")]
    #[error(transparent)]
    Quantizer(#[from] tindra_quantizer::Error),
    /// Inputs disagree on a size that the model gives one name, and it cannot run on them as they
    /// are.
    #[error("{mismatch}, and the model cannot take that: {cause}")]
    #[non_exhaustive]
    Disagreement {
        /// The inputs that disagree.
        mismatch: Box<tindra_runtime::Error>,
        /// What went wrong when the model was run regardless.
        cause: Box<Error>,
    },
}

impl Error {
    /// Whether the model was refused at load because Tindra, or every backend of its host, lacks
    /// something.
    pub fn is_unsupported(&self) -> bool {
        matches!(
            self,
            Self::Onnx(tindra_onnx::Error::Unsupported(_))
                | Self::Runtime(tindra_runtime::Error::Unsupported(_))
        )
    }

    pub(crate) fn settings(message: impl Into<String>) -> Self {
        tindra_runtime::Error::Settings(message.into()).into()
    }
}
