//! Checks a packing by replaying its buffers' births and deaths.

use std::collections::BTreeMap;

use super::Violation;
use crate::Buffer;

/// Checks that all buffers lie within the arena, and that those alive together share no byte.
/// Returns the peak of live bytes.
pub fn packing(
    buffers: &[Buffer],
    offsets: &[usize],
    arena_bytes: usize,
) -> Result<usize, Violation> {
    if buffers.len() != offsets.len() {
        return Err(Violation::Mismatch);
    }

    // `(time, is_birth, buffer)`, so that deaths sort before the births at the same time.
    let mut events = Vec::new();
    for (index, buffer) in buffers.iter().enumerate() {
        if buffer.bytes() > 0 && !buffer.lifetime().is_empty() {
            events.push((buffer.lifetime().start, true, index));
            events.push((buffer.lifetime().end, false, index));
        }
    }
    events.sort_unstable();
    // The live buffers by offset. They are disjoint, so only the last to start below a new one's
    // end can reach it.
    let mut alive = BTreeMap::new();
    let mut live = 0;
    let mut peak = 0;
    for (_, is_birth, index) in events {
        let offset = offsets[index];
        let bytes = buffers[index].bytes();
        if !is_birth {
            alive.remove(&offset);
            live -= bytes;
            continue;
        }
        let end = match offset.checked_add(bytes) {
            Some(end) if end <= arena_bytes => end,
            _ => return Err(Violation::OutOfArena(index)),
        };
        if let Some((_, &(other_end, other))) = alive.range(..end).next_back()
            && other_end > offset
        {
            return Err(Violation::Overlap(other, index));
        }
        alive.insert(offset, (end, index));
        live += bytes;
        peak = peak.max(live);
    }
    Ok(peak)
}
