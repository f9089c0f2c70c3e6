//! Spends a budget of work on a smaller arena.
//!
//! A buffer that lives with all the others can go to the bottom, and what remains often falls apart
//! in time. Each such piece is packed alone, and the work goes to whichever is tallest.

use std::ops::Range;

use super::piece::Piece;

/// Fills `offsets`, and returns the size of the arena.
pub(super) fn pack(
    spans: &[Range<usize>],
    sizes: &[usize],
    mut target: usize,
    mut work: u64,
    offsets: &mut [usize],
) -> usize {
    offsets.fill(0);
    // Every offset is a sum of sizes, and so a multiple of their greatest common divisor.
    let unit = sizes
        .iter()
        .copied()
        .fold(0, greatest_common_divisor)
        .max(1);
    target -= target % unit;
    let mut pieces = split(spans, sizes, offsets);
    while let Some(piece) = pieces.iter_mut().max_by_key(|piece| piece.top())
        && piece.top() > target
        && work > 0
    {
        let spent = piece.improve(&mut target, unit, work);
        // Finding the tallest piece counts as work too.
        work = work.saturating_sub(spent + pieces.len() as u64);
    }
    for (buffer, offset) in pieces.iter().flat_map(Piece::offsets) {
        offsets[buffer] = offset;
    }
    let ends = offsets
        .iter()
        .zip(sizes)
        .map(|(offset, size)| offset + size);
    ends.max().unwrap_or(0)
}

/// Gives an offset to each buffer that can go to the bottom, and returns the rest in pieces.
fn split(spans: &[Range<usize>], sizes: &[usize], offsets: &mut [usize]) -> Vec<Piece> {
    let mut all: Vec<usize> = (0..sizes.len())
        .filter(|&buffer| sizes[buffer] > 0)
        .collect();
    all.sort_by_key(|&buffer| spans[buffer].start);
    // Sets of buffers still to split, in order of birth, each with the bytes beneath it.
    let mut pending = vec![(all, 0)];
    let mut pieces = Vec::new();
    while let Some((buffers, base)) = pending.pop() {
        let mut buffers = buffers.into_iter().peekable();
        while let Some(first) = buffers.next() {
            // Gather buffers up to the next time that none of them outlives.
            let mut linked = vec![first];
            let mut end = spans[first].end;
            while let Some(buffer) = buffers.next_if(|&buffer| spans[buffer].start < end) {
                end = end.max(spans[buffer].end);
                linked.push(buffer);
            }

            // Stack those that live with all the others at the bottom.
            let last_birth = linked.last().map_or(0, |&buffer| spans[buffer].start);
            let first_death = linked
                .iter()
                .map(|&buffer| spans[buffer].end)
                .min()
                .unwrap_or(0);
            let lives_with_all = |buffer: &mut usize| {
                spans[*buffer].start < first_death && spans[*buffer].end > last_birth
            };
            let mut raised = base;
            for buffer in linked.extract_if(.., lives_with_all) {
                offsets[buffer] = raised;
                raised += sizes[buffer];
            }

            // Without them, the rest may fall apart further.
            if raised > base {
                pending.push((linked, raised));
            } else {
                pieces.push(Piece::new(linked, base, spans, sizes));
            }
        }
    }
    pieces
}

fn greatest_common_divisor(mut a: usize, mut b: usize) -> usize {
    while b > 0 {
        (a, b) = (b, a % b);
    }
    a
}
