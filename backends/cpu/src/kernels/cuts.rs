//! Cuts work into pieces for the threads.

use std::ops::Range;

/// The elements that a simple pass handles in a piece.
pub const PIECE_ELEMENTS: usize = 48 << 10;

/// A longer row is cut into *chunks* of this many elements, which can go to different pieces.
pub const CHUNK: usize = 32 << 10;

/// The chunks in a row. An empty row has one.
#[inline]
pub fn chunk_count(length: usize) -> usize {
    length.div_ceil(CHUNK).max(1)
}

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

/// As [`share`], for rows that are cut only between tiles. The tiles differ in height by at most
/// one row, so none is left very short.
#[inline]
pub fn share_tiles(rows: usize, tile_rows: usize, parts: usize, part: usize) -> Range<usize> {
    if parts == 1 {
        return 0..rows;
    }
    let tiles = rows.div_ceil(tile_rows);
    let own = share(tiles, parts, part);
    share(rows, tiles, own.start).start..share(rows, tiles, own.end - 1).end
}

/// How many pieces to cut `items` into, if they cost `work` together and a piece should cost
/// `per_piece`. Work that is worth handing to other threads is cut into a multiple of the threads,
/// so that they all finish together.
#[inline]
pub fn piece_count(items: usize, work: usize, per_piece: usize, threads: usize) -> usize {
    // So little work is done before another thread could start.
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
    let smallest_piece = per_piece / 24;
    wanted.min(work / smallest_piece).min(items).max(1)
}

/// How many blocks to cut `tiles` of rows into, `fewest` at least. Each block gives `items_each`
/// equal items of work. More blocks keep more threads busy, but every item costs as much as
/// `overhead` further tiles would.
pub fn row_blocks(
    tiles: usize,
    fewest: usize,
    items_each: usize,
    overhead: usize,
    threads: usize,
) -> usize {
    let busiest_thread_cost = |&blocks: &usize| {
        let items_per_thread = (blocks * items_each).div_ceil(threads);
        let item_cost = tiles.div_ceil(blocks) + overhead;
        items_per_thread * item_cost
    };
    let candidates = fewest..=tiles.min(fewest + threads - 1);
    candidates.min_by_key(busiest_thread_cost).unwrap_or(fewest)
}

/// Splits a range of items among owners that have `each` consecutive items apiece. Gives each owner
/// with its part, counted from its own first item: `3..9` by 4 is `(0, 3..4)`, `(1, 0..4)` and
/// `(2, 0..1)`.
pub fn by_owner(items: Range<usize>, each: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (items.start / each..items.end.div_ceil(each)).map(move |owner| {
        let first = owner * each;
        let start = items.start.saturating_sub(first);
        let end = each.min(items.end - first);
        (owner, start..end)
    })
}
