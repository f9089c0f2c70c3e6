/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a tensor, a graph or a set of inputs was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Operands, attributes or data that break a rule.
    #[error("{0}")]
    Invalid(String),
    /// An input that the graph does not take as given.
    #[error("input {name:?} {problem}")]
    #[non_exhaustive]
    Input {
        /// The input's name.
        name: String,
        /// What is wrong with it, as the rest of a sentence.
        problem: String,
    },
    /// Two inputs that share a symbol give it different sizes.
    #[error(
        "input {name:?} has {symbol:?} = {size}, but an earlier dimension of that name has size \
         {earlier}"
    )]
    #[non_exhaustive]
    SymbolMismatch {
        /// The input that disagrees.
        name: String,
        /// The shared symbol.
        symbol: String,
        /// Its size in this input.
        size: usize,
        /// Its size where it first appeared.
        earlier: usize,
    },
    /// Something that exceeds a limit or cannot be allocated.
    #[error("{0}")]
    TooLarge(String),
    /// A constant's bytes could not be read.
    #[error("cannot read weights: {0}")]
    Read(String),
}

impl Error {
    /// An [`Error::Input`]: `input "name" problem`.
    pub fn input(name: &str, problem: impl Into<String>) -> Self {
        Self::Input {
            name: name.to_owned(),
            problem: problem.into(),
        }
    }

    /// Says where the error arose: `place: message`.
    #[must_use]
    pub fn at(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Invalid(message) => Self::Invalid(format!("{place}: {message}")),
            Self::TooLarge(message) => Self::TooLarge(format!("{place}: {message}")),
            other => other,
        }
    }
}

/// Makes an [`Error::Invalid`] from a format string.
macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::Invalid(format!($($message)*)) };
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

pub(crate) use {ensure, invalid};
