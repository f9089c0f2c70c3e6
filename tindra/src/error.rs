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

    /// The error for a request that the base network answered with `refusal`, and for which an
    /// operator of a variant fails. That is probably due to sizes that disagree, if any do.
    pub(crate) fn in_variant(
        refusal: Option<tindra_runtime::Error>,
        cause: tindra_runtime::Error,
    ) -> Self {
        match refusal {
            Some(mismatch @ tindra_runtime::Error::Ir(tindra_ir::Error::SymbolMismatch { .. })) => {
                Self::Disagreement {
                    mismatch: Box::new(mismatch),
                    cause: Box::new(cause.into()),
                }
            }
            _ => cause.into(),
        }
    }

    /// The nearest error that a host can answer a request with.
    pub(crate) fn for_host(&self) -> tindra_runtime::Error {
        match self {
            Self::Runtime(error) => error.clone(),
            Self::Ir(error) => error.clone().into(),
            _ if self.is_unsupported() => tindra_runtime::Error::Unsupported(self.to_string()),
            _ => tindra_ir::Error::Invalid(self.to_string()).into(),
        }
    }

    pub(crate) fn settings(message: impl Into<String>) -> Self {
        tindra_runtime::Error::Settings(message.into()).into()
    }
}
