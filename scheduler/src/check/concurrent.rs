//! Where steps overlap, two buffers may share bytes only if every user of one waits for every user
//! of the other.

use super::Violation;
use crate::dataflow::Kind;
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
    let operands: Vec<Vec<usize>> = (0..order.len()).map(|step| awaited(flow, step)).collect();
    for (later, buffer) in buffers
        .iter()
        .enumerate()
        .filter(|(_, buffer)| buffer.bytes() > 0)
    {
        let shares_bytes = |&other: &usize| {
            offsets[other].max(offsets[later])
                < (offsets[other] + buffers[other].bytes()).min(offsets[later] + buffer.bytes())
        };
        let earlier = (0..buffers.len())
            .filter(|&other| buffers[other].lifetime().end <= buffer.lifetime().start);
        let earlier: Vec<usize> = earlier.filter(shares_bytes).collect();
        for &step in &users[later] {
            let mut finished = vec![false; order.len()];
            operands[step]
                .iter()
                .for_each(|&before| finished[before] = true);
            for ancestor in order.iter().rev().map(|step| step.0) {
                if finished[ancestor] {
                    operands[ancestor]
                        .iter()
                        .for_each(|&before| finished[before] = true);
                }
            }
            let is_done = |other: usize, user: usize| {
                finished[user] || user == step && takeovers.contains(&(other, step))
            };
            if let Some(&other) = earlier
                .iter()
                .find(|&&other| !users[other].iter().all(|&user| is_done(other, user)))
            {
                return Err(Violation::Overlap(other, later));
            }
        }
    }
    Ok(())
}

/// The steps that `step` waits for directly.
fn awaited(flow: &Dataflow, step: usize) -> Vec<usize> {
    let mut needed = vec![false; flow.kinds.len()];
    flow.reads[step]
        .iter()
        .for_each(|&data| needed[data] = true);
    for (data, kind) in flow.kinds.iter().enumerate().rev() {
        if let Kind::View(base) | Kind::Slice(base) = *kind {
            needed[base] |= needed[data] || flow.writes[step].contains(&data);
        }
    }
    for (data, kind) in flow.kinds.iter().enumerate() {
        if let Kind::Part(whole) = *kind {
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
