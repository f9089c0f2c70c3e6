/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a graph was not profiled or quantized.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A sample cannot be read, does not suit the graph, or made it fail.
    #[error("sample {name:?}: {problem}")]
    #[non_exhaustive]
    Sample {
        /// What [`Samples::name`](crate::Samples::name) calls it.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A profile was taken of another graph.
    #[error(
        "the profile is of another model (hash {found}, not {expected}); profile this one again"
    )]
    #[non_exhaustive]
    WrongGraph {
        /// The hash of the graph at hand.
        expected: String,
        /// The hash in the profile.
        found: String,
    },
    /// A saved profile is damaged or of another version, or two profiles cannot be merged.
    #[error("{0}")]
    Profile(String),
    /// The settings ask for something that cannot be done.
    #[error("{0}")]
    Settings(String),
    /// The bytes that a graph was made from could not be read.
    #[error("cannot read the model: {0}")]
    Source(String),
    /// The engine could not load a graph.
    #[error("{0}")]
    Engine(String),
    /// Weights could not be read, or a graph could not be built.
    #[error(transparent)]
    Ir(#[from] tindra_ir::Error),
}
