//! Lends a pool's idle threads to a Tindra backend while it compiles.

use tindra_backend::{Parallel, Result};

use crate::Pool;
use crate::clock::Instant;

/// The threads that a backend may compile on: whichever are idle. It needs the feature `backend`.
///
/// Loading must neither hold up requests nor starve behind them. So each loop is the least urgent
/// of requests, and is overdue from the start: when there is no place for it, it carries on
/// serially on the thread that is loading.
#[derive(Debug)]
pub struct LoadingThreads<'a>(pub &'a Pool);

impl Parallel for LoadingThreads<'_> {
    fn threads(&self) -> usize {
        self.0.threads()
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        let request = self.0.acquire(i32::MIN).with_deadline(Instant::now());
        request.run(|seat| seat.for_each(pieces, work));
        Ok(())
    }
}
