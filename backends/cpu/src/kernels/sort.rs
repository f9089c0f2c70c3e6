//! A merge sort in pieces, so that it uses all threads and gives way to urgent requests.
//!
//! It sorts *entries*: integers that hold an element's [rank](super::number::Number::rank) above
//! its index. No two are equal, and elements of one rank keep their order.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use tindra_backend::Result;

use super::Call;

/// The entries that one piece sorts.
pub const RUN: usize = 4096;

/// The entries that one piece writes while it merges.
const MERGED_AT_ONCE: usize = 8192;

pub trait Entry: Copy + Ord + Default {
    /// Greater than any entry of an element.
    const LAST: Self;
    /// The greatest rank and index that it can hold.
    const HALF: u64;

    fn new(rank: u64, index: usize) -> Self;
    fn rank(self) -> u64;
    fn index(self) -> usize;
}

macro_rules! entry {
    ($whole:ty, $half:ty) => {
        impl Entry for $whole {
            const LAST: Self = Self::MAX;
            const HALF: u64 = <$half>::MAX as u64;

            #[inline(always)]
            fn new(rank: u64, index: usize) -> Self {
                Self::from(rank) << <$half>::BITS | index as Self
            }

            #[inline(always)]
            fn rank(self) -> u64 {
                (self >> <$half>::BITS) as u64
            }

            #[inline(always)]
            fn index(self) -> usize {
                self as $half as usize
            }
        }
    };
}

entry!(u64, u32);
entry!(u128, u64);

/// Sorts `entries`. Returns the result, which is either there or in `spare`.
pub fn sort<'a, E: Entry>(
    call: &Call<'_>,
    entries: &'a mut [E],
    spare: &'a mut [E],
) -> Result<&'a [E]> {
    let length = entries.len();
    let start = entries.as_mut_ptr();
    // SAFETY: each piece sorts a run of its own.
    unsafe {
        call.for_each(length.div_ceil(RUN), |run, _| {
            from_raw_parts_mut(start.add(run * RUN), RUN.min(length - run * RUN)).sort_unstable();
        })?;
    }
    merge_runs(call, entries, spare, RUN, length)
}

/// Merges the sorted runs that `entries` consists of, each `run` long but for the last. Returns the
/// `keep` least, which are either there or in `spare`. `run` must not exceed `keep`, unless there
/// is only one run.
pub fn merge_runs<'a, E: Entry>(
    call: &Call<'_>,
    mut entries: &'a mut [E],
    mut spare: &'a mut [E],
    mut run: usize,
    keep: usize,
) -> Result<&'a [E]> {
    let mut length = entries.len();
    assert!(spare.len() >= length);
    while run < length {
        // Merge each pair of runs. A long merge is cut into parts that are independent.
        let pairs = length.div_ceil(2 * run);
        let merged_run = keep.min(2 * run);
        let parts = merged_run.div_ceil(MERGED_AT_ONCE);
        let source = &entries[..length];
        let target = spare.as_mut_ptr();
        let merge_part = |pair: usize, part: usize| {
            let both = &source[2 * run * pair..length.min(2 * run * (pair + 1))];
            let (a, b) = both.split_at(run.min(both.len()));
            let skipped = part * MERGED_AT_ONCE;
            let count = merged_run.min(both.len()).saturating_sub(skipped);
            if count > 0 {
                // SAFETY: this part of the merged run lies no further on than the pair ends, so it
                // is within `spare`. No other part overlaps it.
                let to = unsafe {
                    let start = target.add(pair * merged_run + skipped);
                    from_raw_parts_mut(start, count.min(MERGED_AT_ONCE))
                };
                merge(a, b, skipped, to);
            }
        };
        call.run.parallel().checkpoint()?;
        // SAFETY: each item writes its own part.
        unsafe {
            let cost = 6 * merged_run.min(MERGED_AT_ONCE);
            call.for_ranges(pairs * parts, cost, |items, _| {
                items.for_each(|item| merge_part(item / parts, item % parts));
            })?;
        }
        let last_pair = length - 2 * run * (pairs - 1);
        length = merged_run * (pairs - 1) + merged_run.min(last_pair);
        run = merged_run;
        std::mem::swap(&mut entries, &mut spare);
    }
    // SAFETY: it shortens a slice that is borrowed for as long.
    Ok(unsafe { from_raw_parts(entries.as_ptr(), length.min(keep)) })
}

/// Fills `to` with the merge of two sorted runs, without its `skipped` first entries.
fn merge<E: Entry>(a: &[E], b: &[E], skipped: usize, to: &mut [E]) {
    // Search for how many of the skipped entries come from `a`.
    let mut i = skipped.saturating_sub(b.len());
    let mut most = skipped.min(a.len());
    while i < most {
        let middle = i.midpoint(most);
        if a[middle] <= b[skipped - middle - 1] {
            i = middle + 1;
        } else {
            most = middle;
        }
    }
    let mut j = skipped - i;

    // Which run is next cannot be predicted, so this has no branch on it.
    for slot in to {
        let next_a = a.get(i).copied().unwrap_or(E::LAST);
        let next_b = b.get(j).copied().unwrap_or(E::LAST);
        let takes_a = next_a <= next_b;
        *slot = std::hint::select_unpredictable(takes_a, next_a, next_b);
        i += usize::from(takes_a);
        j += usize::from(!takes_a);
    }
}
