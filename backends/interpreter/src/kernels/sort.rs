//! A sort that can be interrupted, as the standard library's cannot.

use std::cmp::Ordering;

use tindra_backend::Result;

use crate::context::{NodeContext, Scratch};

/// Merge sort, from the bottom up. It is stable. Each comparison counts as `work`.
pub fn sort<'a>(
    cx: &NodeContext<'a>,
    positions: &mut Scratch<'a, usize>,
    work: usize,
    order: impl Fn(usize, usize) -> Result<Ordering>,
) -> Result<()> {
    let length = positions.len();
    let mut merged = cx.scratch(length, |_| 0)?;
    let mut run = 1;
    while run < length {
        for start in (0..length).step_by(2 * run) {
            let middle = length.min(start + run);
            let end = length.min(middle + run);
            let mut left = start;
            let mut right = middle;
            for slot in &mut merged[start..end] {
                cx.tick(work)?;
                let takes_left = right == end
                    || (left < middle && order(positions[left], positions[right])?.is_le());
                let next = if takes_left { &mut left } else { &mut right };
                *slot = positions[*next];
                *next += 1;
            }
        }
        std::mem::swap(positions, &mut merged);
        run *= 2;
    }
    Ok(())
}
