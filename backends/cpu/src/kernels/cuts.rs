//! Cuts work into pieces for the threads.

use std::ops::Range;

/// The elements that a simple pass handles in a piece.
pub const PIECE_ELEMENTS: usize = 48 << 10;

/// Cuts `0..total` into `parts` ranges whose lengths differ by at most one, and gives one of them.
#[inline]
pub fn share(total: usize, parts: usize, part: usize) -> Range<usize> {
    if parts == 1 {
        return 0..total;
    }
    let each = total / parts;
    let extra = total % parts;
    let start = part * each + part.min(extra);
    start..start + each + usize::from(part < extra)
}

/// As [`share`], for rows that are cut only between tiles. The tiles are of even height, so none is
/// left very short.
#[inline]
pub fn share_tiles(rows: usize, tile_rows: usize, parts: usize, part: usize) -> Range<usize> {
    if parts == 1 {
        return 0..rows;
    }
    let tiles = rows.div_ceil(tile_rows);
    let own = share(tiles, parts, part);
    share(rows, tiles, own.start).start..share(rows, tiles, own.end - 1).end
}

/// Into how many pieces to cut `items` that together cost `work`, where a piece should cost
/// `per_piece`. Work that is worth a hand-off is cut finer, and into a multiple of the threads, so
/// that they all finish together.
#[inline]
pub fn piece_count(items: usize, work: usize, per_piece: usize, threads: usize) -> usize {
    if work < per_piece / 12 {
        return 1;
    }
    let even = work.div_ceil(per_piece).next_multiple_of(threads);
    // Pieces of one item and of two would leave some threads with much more than others.
    let wanted = if threads > 1 && items < 2 * even {
        items
    } else {
        even
    };
    wanted.min(work / (per_piece / 24)).min(items).max(1)
}

/// Into how many blocks, `fewest` at least, to cut `tiles` of rows, if each block gives
/// `items_each` equal items of work. More blocks fill more threads, but each costs an item as much
/// as `overhead` further tiles would.
pub fn row_blocks(
    tiles: usize,
    fewest: usize,
    items_each: usize,
    overhead: usize,
    threads: usize,
) -> usize {
    let busiest = |&blocks: &usize| {
        (blocks * items_each).div_ceil(threads) * (tiles.div_ceil(blocks) + overhead)
    };
    (fewest..=tiles.min(fewest + threads - 1))
        .min_by_key(busiest)
        .unwrap_or(fewest)
}

/// Splits a range of items, of which each owner has `each` in turn, into
/// `(owner, its own numbers for them)`.
pub fn by_owner(items: Range<usize>, each: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (items.start / each..items.end.div_ceil(each)).map(move |owner| {
        let first = owner * each;
        (
            owner,
            items.start.saturating_sub(first)..each.min(items.end - first),
        )
    })
}
