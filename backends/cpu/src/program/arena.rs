use tindra_backend::{Error, Result};

use crate::memory::Pages;

/// After this many uses of less than a quarter, one large request no longer decides the size.
const PATIENCE: usize = 64;
/// An arena up to this size is not worth shrinking.
const SMALL: usize = 1 << 20;

/// The memory for one request's intermediates, kept for the next.
#[derive(Default)]
pub struct Arena {
    pages: Option<Pages>,
    small_uses: usize,
}

impl Arena {
    /// The start of at least `needed` bytes, whose contents are arbitrary.
    pub fn reserve(&mut self, needed: usize, limit: usize) -> Result<*mut u8> {
        if needed > limit {
            return Err(Error::out_of_memory(needed, limit));
        }
        let held = self.pages.as_ref().map(Pages::len);
        let is_mostly_unused = held.is_some_and(|held| held > SMALL && held / 4 > needed);
        self.small_uses = if is_mostly_unused {
            self.small_uses + 1
        } else {
            0
        };

        let is_too_small = held.is_none_or(|held| held < needed);
        if is_too_small || self.small_uses > PATIENCE {
            // A growing sequence would otherwise get new pages for each token.
            let slack = if held.is_some() { needed / 8 } else { 0 };
            // Free the old pages first, so that both never count at once.
            self.pages = None;
            self.pages = Some(Pages::new(needed.saturating_add(slack).min(limit))?);
        }
        Ok(self.pages.as_ref().expect("it was just made").start())
    }
}
