//! Chooses the size of the pages that weights are first written to.
//!
//! Huge pages are the faster to read, and usually to touch: about 0.2 ms a MB, against 0.5. But a
//! virtual machine that hands free memory back to its host can take 2.5 ms a MB for them. Nothing
//! says which holds, and it changes with what was freed lately, so one page of each stretch is
//! timed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::pages::{HUGE_PAGE, Pages, prefault};

/// The bytes that one measurement decides.
const STRETCH: usize = 8 * HUGE_PAGE;
/// A huge page that takes longer than this is compared with small ones.
const SLOW: Duration = Duration::from_millis(2);

/// Goes through a chunk of memory ahead of whoever fills it. Dropping it asks for huge pages
/// throughout again.
pub struct FirstTouch {
    pub pages: Arc<Pages>,
    decided: usize,
    has_small_pages: bool,
}

impl FirstTouch {
    pub fn new(pages: Pages) -> Self {
        Self {
            pages: Arc::new(pages),
            decided: 0,
            has_small_pages: false,
        }
    }

    /// Decides for all before `end`. Nothing beyond the last call's `end` may be in use.
    pub fn decide_up_to(&mut self, end: usize) {
        self.decide_by(end, |part| {
            let start = Instant::now();
            prefault(part);
            start.elapsed()
        });
    }

    fn decide_by(&mut self, end: usize, mut time_touching: impl FnMut(&mut [u8]) -> Duration) {
        while self.decided < end && self.decided + 2 * HUGE_PAGE <= self.pages.len() {
            let (first, second) = (self.decided, self.decided + HUGE_PAGE);
            self.decided += STRETCH;
            // SAFETY: both pages lie in the chunk, and nobody has been given them.
            let page = |at: usize| unsafe {
                std::slice::from_raw_parts_mut(self.pages.start().add(at), HUGE_PAGE)
            };
            let huge = time_touching(page(first));
            if huge > SLOW {
                let rest = second..self.decided.min(self.pages.len());
                self.pages.advise(rest.clone(), false);
                if 2 * time_touching(page(second)) > huge {
                    self.pages.advise(rest, true);
                } else {
                    self.has_small_pages = true;
                }
            }
        }
    }
}

impl Drop for FirstTouch {
    fn drop(&mut self) {
        if self.has_small_pages {
            self.pages.advise(0..self.pages.len(), true);
        }
    }
}

#[test]
fn small_pages_are_taken_only_where_they_prove_much_faster() {
    for (milliseconds, takes_small) in [(&[1][..], false), (&[5, 4], false), (&[5, 1], true)] {
        let mut chunk = FirstTouch::new(Pages::new(2 * STRETCH).unwrap());
        let mut times = milliseconds.iter().map(|&time| Duration::from_millis(time));
        chunk.decide_by(STRETCH, |_| times.next().expect("no more is timed"));
        assert_eq!((chunk.has_small_pages, times.len()), (takes_small, 0));
    }
}
