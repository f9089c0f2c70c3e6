//! Holds a [`Parallel`] to its contract.
//!
//! Anyone can implement that trait without `unsafe`, yet kernels write through raw pointers to the
//! memory of their piece. Two calls for one piece would race, and a piece that is left out would
//! leave its part of the result unwritten.

use std::sync::atomic::{AtomicBool, Ordering};

use tindra_backend::{Error, Parallel, Result};

/// The most pieces in one loop of the `Parallel`. More take several loops, so that the flags fit on
/// the stack.
const MOST_PIECES: usize = 1024;

/// Calls `work(piece, lane)` at most once for each piece, whatever `parallel` does. If the result
/// is `Ok`, every piece has run.
pub fn for_each_once(
    parallel: &dyn Parallel,
    pieces: usize,
    work: &(dyn Fn(usize, usize) + Sync),
) -> Result<()> {
    for first in (0..pieces).step_by(MOST_PIECES) {
        let count = MOST_PIECES.min(pieces - first);
        run_one_loop(parallel, count, &|piece, lane| work(first + piece, lane))?;
    }
    Ok(())
}

fn run_one_loop(
    parallel: &dyn Parallel,
    pieces: usize,
    work: &(impl Fn(usize, usize) + Sync),
) -> Result<()> {
    // A pool starts its second thread at the last piece, and moves it backward. Turning the second
    // half around lets both threads go forward, as prefetching expects.
    let is_alone = parallel.threads() == 1;
    let middle = if is_alone { pieces } else { pieces.div_ceil(2) };

    // The second half has its flags at the far end, so that two threads share no cache line.
    let started = [const { AtomicBool::new(false) }; MOST_PIECES];
    let flag_of = |piece: usize| {
        if piece < middle {
            &started[piece]
        } else {
            &started[MOST_PIECES - (pieces - piece)]
        }
    };

    let has_refused = AtomicBool::new(false);
    parallel.for_each(pieces, &|piece, lane| {
        if piece >= pieces || flag_of(piece).swap(true, Ordering::Relaxed) {
            has_refused.store(true, Ordering::Relaxed);
        } else if piece < middle {
            work(piece, lane);
        } else {
            work(middle + (pieces - 1 - piece), lane);
        }
    })?;

    let all_started = (0..pieces).all(|piece| flag_of(piece).load(Ordering::Relaxed));
    if has_refused.into_inner() || !all_started {
        let fault =
            format!("`Parallel::for_each` did not run each of {pieces} pieces exactly once");
        return Err(Error::Failed(fault));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    /// Runs whichever pieces its function lists for a loop of some length.
    struct Listed(fn(usize) -> Vec<usize>);

    impl Parallel for Listed {
        fn threads(&self) -> usize {
            2
        }

        fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
            for piece in (self.0)(pieces) {
                work(piece, 0);
            }
            Ok(())
        }
    }

    /// Whether the loop succeeded, and how often each piece ran.
    fn outcome(parallel: Listed, pieces: usize) -> (bool, Vec<usize>) {
        let runs: Vec<AtomicUsize> = (0..pieces).map(|_| AtomicUsize::new(0)).collect();
        let result = for_each_once(&parallel, pieces, &|piece, _| {
            runs[piece].fetch_add(1, Ordering::Relaxed);
        });
        (
            result.is_ok(),
            runs.into_iter().map(AtomicUsize::into_inner).collect(),
        )
    }

    #[test]
    fn each_piece_runs_once() {
        for pieces in [
            0,
            1,
            2,
            7,
            MOST_PIECES - 1,
            MOST_PIECES,
            2 * MOST_PIECES + 5,
        ] {
            let honest = Listed(|pieces| (0..pieces).collect());
            assert_eq!(outcome(honest, pieces), (true, vec![1; pieces]));
        }
    }

    #[test]
    fn a_piece_that_is_repeated_invented_or_left_out_is_an_error() {
        assert_eq!(
            outcome(Listed(|_| vec![0, 1, 1, 2]), 3),
            (false, vec![1, 1, 1])
        );
        assert_eq!(
            outcome(Listed(|_| vec![0, 1, 2, 3]), 3),
            (false, vec![1, 1, 1])
        );
        assert_eq!(outcome(Listed(|_| vec![0, 2]), 3), (false, vec![1, 0, 1]));
    }
}
