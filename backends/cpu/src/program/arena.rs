use tindra_backend::Result;
use tindra_interpreter::shared::{Budget, Charge};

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
    /// The most that the current run has needed, if it has a limit.
    charge: Option<Charge>,
}

impl Arena {
    /// The start of at least `needed` bytes, whose contents are arbitrary.
    pub fn reserve(&mut self, needed: usize, budget: &Budget) -> Result<*mut u8> {
        if self
            .charge
            .as_ref()
            .is_none_or(|held| held.bytes() < needed)
        {
            self.charge = None;
            self.charge = budget.charge(needed)?;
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
            // A growing sequence would otherwise get new pages for each token. What is never
            // touched takes no memory.
            let slack = if held.is_some() { needed / 8 } else { 0 };
            // Free the old pages first, so that both never count at once.
            self.pages = None;
            self.pages = Some(Pages::new(needed.saturating_add(slack))?);
        }
        Ok(self.pages.as_ref().expect("it was just made").start())
    }

    /// Stops counting against the budget of a run that has ended.
    pub fn end_run(&mut self) {
        self.charge = None;
    }
}
