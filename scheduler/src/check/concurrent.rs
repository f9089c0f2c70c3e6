//! Where steps overlap, two buffers may share bytes only if every user of one waits for every user
//! of the other.

use super::Violation;
use crate::dataflow::Storage;
use crate::{Buffer, Dataflow, StepId};

/// `buffers`, `offsets` and `users` are by data. `takeovers` pairs each overwritten buffer with the
/// step that does it.
pub(super) fn check(
    flow: &Dataflow,
    order: &[StepId],
    buffers: &[Buffer],
    offsets: &[usize],
    users: &[Vec<usize>],
    takeovers: &[(usize, usize)],
) -> Result<(), Violation> {
    let predecessors: Vec<Vec<usize>> = (0..order.len()).map(|step| awaited(flow, step)).collect();
    let end = |data: usize| offsets[data] + buffers[data].bytes();
    for (later, buffer) in buffers.iter().enumerate() {
        if buffer.bytes() == 0 {
            continue;
        }
        // The buffers whose bytes this one reuses.
        let reused: Vec<usize> = (0..buffers.len())
            .filter(|&other| buffers[other].lifetime().end <= buffer.lifetime().start)
            .filter(|&other| offsets[other].max(offsets[later]) < end(other).min(end(later)))
            .collect();
        for &step in &users[later] {
            let finished = ancestors(step, order, &predecessors);
            for &earlier in &reused {
                let is_done = |&user: &usize| {
                    finished[user] || (user == step && takeovers.contains(&(earlier, step)))
                };
                if !users[earlier].iter().all(is_done) {
                    return Err(Violation::Overlap(earlier, later));
                }
            }
        }
    }
    Ok(())
}

/// By step: whether `step` waits for it, directly or not.
fn ancestors(step: usize, order: &[StepId], predecessors: &[Vec<usize>]) -> Vec<bool> {
    let mut is_ancestor = vec![false; order.len()];
    for &before in &predecessors[step] {
        is_ancestor[before] = true;
    }
    for &StepId(other) in order.iter().rev() {
        if is_ancestor[other] {
            for &before in &predecessors[other] {
                is_ancestor[before] = true;
            }
        }
    }
    is_ancestor
}

/// The steps that `step` waits for directly.
fn awaited(flow: &Dataflow, step: usize) -> Vec<usize> {
    let mut needed = vec![false; flow.storage.len()];
    for &data in &flow.reads[step] {
        needed[data] = true;
    }
    // To read or write a view, a step needs its base.
    for (data, storage) in flow.storage.iter().enumerate().rev() {
        if let Storage::View(base) | Storage::Slice(base) = *storage {
            needed[base] |= needed[data] || flow.writes[step].contains(&data);
        }
    }
    // To read a whole, it needs all the parts.
    for (data, storage) in flow.storage.iter().enumerate() {
        if let Storage::Part(whole) = *storage {
            needed[data] |= needed[whole];
        }
    }
    let writers = flow
        .writes
        .pairs()
        .filter(|&(_, &data)| needed[data])
        .map(|(writer, _)| writer);
    let sequenced = flow
        .sequences
        .iter()
        .filter(|&&(_, later)| later == step)
        .map(|&(earlier, _)| earlier);
    writers
        .chain(sequenced)
        .filter(|&other| other != step)
        .collect()
}
