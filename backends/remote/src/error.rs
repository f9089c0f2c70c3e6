/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a worker did not start, or could not be reached.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Settings that are malformed, contradict each other or are unsafe.
    #[error("{0}")]
    Settings(String),
    /// The worker cannot have its socket, its threads or one of its devices.
    #[error("cannot start a worker on {address}: {reason}")]
    #[non_exhaustive]
    Start {
        /// Where it was to listen.
        address: String,
        /// What went wrong.
        reason: String,
    },
    /// The worker does not answer, or refuses this client.
    #[error("cannot reach worker {address}: {reason}")]
    #[non_exhaustive]
    Unreachable {
        /// Where it was sought.
        address: String,
        /// What went wrong.
        reason: String,
    },
}

/// The deepest cause, which for a transport error is the only one that says anything.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let deepest = std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error);
    match deepest.downcast_ref::<tonic::Status>() {
        Some(status) if status.message().is_empty() => status.code().to_string(),
        Some(status) => status.message().to_owned(),
        // This is how a TLS alert reads as HTTP/2.
        None if deepest.to_string().ends_with("frame with invalid size") => {
            "it does not speak plain gRPC; try TLS".into()
        }
        None => deepest.to_string(),
    }
}
