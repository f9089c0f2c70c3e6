/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a server did not start.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Settings that are out of range or contradict each other.
    #[error("{0}")]
    Settings(String),
    /// The address is beyond loopback, there is no token, and the server is not to be public.
    #[error("other machines can reach {0}, so it needs a token")]
    NeedsToken(String),
    /// No version of a model could be loaded.
    #[error("cannot serve {name:?}: {problem}")]
    #[non_exhaustive]
    Model {
        /// The name that it would have had.
        name: String,
        /// Why not.
        problem: String,
    },
    /// The address cannot be had, or a thread did not start.
    #[error("{0}")]
    Network(String),
}
