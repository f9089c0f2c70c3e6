use crate::Result;

/// The threads that a request may use, lent to a backend for one run.
///
/// A *piece* is one iteration of a parallel loop, and its *lane* numbers the thread that runs it.
///
/// Cut work into pieces of about 50 to 200 µs: threads turn to more urgent requests only between
/// pieces. Results must not depend on the number of threads, or on which one runs a piece.
///
/// Whoever implements this must keep to [`Self::for_each`]'s contract exactly. Kernels write
/// through raw pointers to the memory of their piece and lane, so their memory safety rests on it.
pub trait Parallel: Sync {
    /// The most pieces that run at once; at least 1.
    fn threads(&self) -> usize;

    /// Calls `work(piece, lane)` once for each piece below `pieces`, and returns when no call is
    /// running.
    ///
    /// `lane` is below [`Self::threads`], and calls that run at once have different lanes, so it
    /// can index scratch memory. If the request is stopped, the remaining pieces may be skipped,
    /// and the result is [`Error::Stopped`](crate::Error::Stopped).
    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()>;

    /// Call this between operators. It gives way to more urgent requests, and returns
    /// [`Error::Stopped`](crate::Error::Stopped) if this one was cancelled or is past its deadline.
    fn checkpoint(&self) -> Result<()> {
        Ok(())
    }
}

/// Runs every piece on the caller, and never stops.
#[derive(Clone, Copy, Debug, Default)]
pub struct Serial;

impl Parallel for Serial {
    fn threads(&self) -> usize {
        1
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        for piece in 0..pieces {
            work(piece, 0);
        }
        Ok(())
    }
}
