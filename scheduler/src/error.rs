use crate::{DataId, StepId};

/// Why a computation cannot be ordered or placed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An id was made by another [`Dataflow`](crate::Dataflow).
    #[error("an id does not belong to this dataflow; use only the ids that it returned")]
    ForeignId,
    /// Steps wait for one another.
    #[error("{0} waits for its own result; remove the cycle through it")]
    Cycle(StepId),
    /// Arena data is read, but nothing writes it.
    #[error("{0} is read but never written; give it a writer or make it external")]
    NeverWritten(DataId),
    /// An order lacks this step, repeats it, or runs it before something that it waits for.
    #[error("the order must list {0} exactly once, after every step that it waits for")]
    BadOrder(StepId),
    /// The buffer at this index ends before it starts.
    #[error("buffer {0} ends before it starts")]
    BackwardLifetime(usize),
    /// The alignment is not a power of two.
    #[error("the alignment is {0}, but it must be a power of two")]
    BadAlignment(usize),
    /// The buffers together are too large to address.
    #[error(
        "the buffers add up to more than {} bytes; use smaller sizes",
        isize::MAX
    )]
    TooLarge,
    /// A tensor's size does not follow from the sizes given; the text says which symbol is at
    /// fault.
    #[error("cannot plan memory: {0}")]
    UnknownSize(String),
}
