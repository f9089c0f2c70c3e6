/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a backend could not compile or run a graph.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The backend cannot run a node. The text names it and gives the reason.
    #[error("{0}")]
    Unsupported(String),
    /// A graph, an input or a value computed from them breaks a rule.
    #[error(transparent)]
    Ir(#[from] tindra_ir::Error),
    /// More memory is needed than may be used.
    #[error("{needed} bytes of memory are needed, but the limit is {limit}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes needed.
        needed: usize,
        /// The bytes that may be used.
        limit: usize,
    },
    /// The run stopped early, because its request was cancelled or its deadline passed.
    #[error("the run was stopped")]
    Stopped,
    /// The device is [out of reach](crate::device::Device::is_lost), for this reason. The work
    /// itself may be sound.
    #[error("the device is lost: {0}")]
    Lost(String),
    /// The backend or its device failed.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// An error for operands or data that break an operator's rules.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Ir(tindra_ir::Error::Invalid(message.into()))
    }

    /// An [`Error::OutOfMemory`].
    pub fn out_of_memory(needed: usize, limit: usize) -> Self {
        Self::OutOfMemory { needed, limit }
    }

    /// Says where the error arose: `place: message`.
    #[must_use]
    pub fn at(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Ir(error) => Self::Ir(error.at(place)),
            Self::Unsupported(reason) => Self::Unsupported(format!("{place}: {reason}")),
            Self::Failed(message) => Self::Failed(format!("{place}: {message}")),
            other => other,
        }
    }
}
