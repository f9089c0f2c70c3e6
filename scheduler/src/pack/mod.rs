//! Gives offsets to buffers of known lifetimes, so that those alive together never overlap.

mod fast;
mod free_list;
mod greedy;
mod lifetimes;
mod piece;
mod search;
mod skyline;

use std::ops::Range;

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use crate::{ALIGNMENT, Error};
pub(crate) use fast::Workspace;
pub(crate) use lifetimes::Lifetimes;

/// Bytes that are needed over a stretch of time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffer {
    lifetime: Range<u64>,
    bytes: usize,
}

impl Buffer {
    /// A buffer that lives from `lifetime.start` until just before `lifetime.end`, in any unit of
    /// time.
    pub fn new(lifetime: Range<u64>, bytes: usize) -> Self {
        Self { lifetime, bytes }
    }

    /// When it lives.
    pub fn lifetime(&self) -> Range<u64> {
        self.lifetime.clone()
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Places [`Buffer`]s in one arena. The same buffers and settings always give the same offsets.
///
/// ```
/// use tindra_scheduler::{Buffer, Packer};
///
/// let buffers = [Buffer::new(0..2, 128), Buffer::new(1..3, 64), Buffer::new(2..4, 128)];
/// let packing = Packer::new().pack(&buffers)?;
/// assert_eq!(packing.offsets(), [0, 128, 0]);
/// assert_eq!(packing.arena_bytes(), packing.peak_live_bytes());
/// # Ok::<(), tindra_scheduler::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Packer {
    alignment: usize,
    effort: u32,
    target: usize,
}

/// The result of [`Packer::pack`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    offsets: Vec<usize>,
    arena_bytes: usize,
    peak_live_bytes: usize,
}

impl Default for Packer {
    fn default() -> Self {
        Self {
            alignment: ALIGNMENT,
            effort: 0,
            target: 0,
        }
    }
}

impl Packer {
    /// The fast heuristics, with offsets aligned to [`ALIGNMENT`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes every offset a multiple of `bytes`, a power of two.
    #[must_use]
    pub fn with_alignment(mut self, bytes: usize) -> Self {
        self.alignment = bytes;
        self
    }

    /// Where the heuristics fall short of the peak of live bytes, searches for a smaller arena.
    /// Effort counts work, not time, so results repeat; a unit is a million inner-loop iterations,
    /// or a few milliseconds. The default is 0. There is no search where thousands of buffers are
    /// alive at once.
    #[must_use]
    pub fn with_effort(mut self, units: u32) -> Self {
        self.effort = units;
        self
    }

    /// Aims the search at an arena of this size, and ends it there. By default it aims at the peak
    /// of live bytes.
    #[must_use]
    pub fn with_target(mut self, arena_bytes: usize) -> Self {
        self.target = arena_bytes;
        self
    }

    /// Gives each buffer an offset. Fails if the alignment is no power of two, a lifetime runs
    /// backwards, or the sizes are too large to address.
    pub fn pack(&self, buffers: &[Buffer]) -> Result<Packing, Error> {
        if !self.alignment.is_power_of_two() {
            return Err(Error::BadAlignment(self.alignment));
        }
        let lifetimes = Lifetimes::of(buffers)?;
        let mut workspace = Workspace::default();
        let sizes = workspace.reset(buffers.len());
        for (size, buffer) in sizes.iter_mut().zip(buffers) {
            // A buffer that never lives takes no space.
            if !buffer.lifetime.is_empty() {
                *size = buffer.bytes;
            }
        }
        workspace.place(&lifetimes, self.alignment)?;
        workspace.search(&lifetimes, self.target, u64::from(self.effort) * 1_000_000);
        Ok(Packing {
            offsets: workspace.offsets().to_vec(),
            arena_bytes: workspace.arena_bytes(),
            peak_live_bytes: workspace.lower_bound(),
        })
    }
}

impl Packing {
    /// The offset of each buffer, in the order given.
    pub fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    /// The size of the arena.
    pub fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }

    /// The most bytes live at once, padding included. No arena can be smaller.
    pub fn peak_live_bytes(&self) -> usize {
        self.peak_live_bytes
    }
}

/// Once the total is known to be addressable, no sum of sizes or of two offsets can overflow.
pub(crate) fn check_total(mut sizes: impl Iterator<Item = usize>) -> Result<(), Error> {
    match sizes.try_fold(0usize, usize::checked_add) {
        Some(total) if isize::try_from(total).is_ok() => Ok(()),
        _ => Err(Error::TooLarge),
    }
}

/// A well-mixed hash, for choices that must look random and yet repeat: the value that SplitMix64,
/// seeded with 0, draws after `index` others.
pub(crate) fn scramble(index: u64) -> u64 {
    // Each draw adds this to the generator's state, so one multiplication skips `index` draws.
    const STATE_INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;
    SplitMix64::seed_from_u64(index.wrapping_mul(STATE_INCREMENT)).next_u64()
}

#[cfg(test)]
mod tests {
    use super::scramble;

    /// Orders and offsets depend on these values, so a new version of the generator must keep them.
    #[test]
    fn scrambling_gives_the_values_of_splitmix64() {
        assert_eq!(scramble(0), 0xe220_a839_7b1d_cdaf);
        assert_eq!(scramble(1), 0x6e78_9e6a_a1b9_65f4);
        assert_eq!(scramble(2), 0x06c4_5d18_8009_454f);
    }
}
