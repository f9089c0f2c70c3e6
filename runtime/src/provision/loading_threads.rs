use std::time::Instant;

use tindra_backend::{Parallel, Result};
use tindra_pool::Pool;

/// The threads that a backend may compile on: whichever are idle.
///
/// Loading must neither hold up requests nor starve behind them. So each loop is the least urgent
/// of requests, and is overdue from the start: when there is no place for it, it carries on
/// serially on the thread that is loading.
///
/// It is public only for `tindra-remote`'s worker.
#[doc(hidden)]
#[derive(Debug)]
pub struct LoadingThreads<'a>(pub &'a Pool);

impl Parallel for LoadingThreads<'_> {
    fn threads(&self) -> usize {
        self.0.threads()
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        self.0
            .acquire(i32::MIN)
            .with_deadline(Instant::now())
            .run(|seat| seat.for_each(pieces, work));
        Ok(())
    }
}
