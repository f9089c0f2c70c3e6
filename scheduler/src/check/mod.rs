//! Plain checks of orders and plans. They work from the caller's description alone, and share no
//! logic with the code that they check.

mod concurrent;
mod intervals;

use std::collections::HashSet;
use std::ops::Range;

use crate::dataflow::Storage;
use crate::{ALIGNMENT, Buffer, DataId, Dataflow, Layout, Offsets, StepId};
pub use intervals::packing;

/// What is wrong with an order or a plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// The ids, or the number of offsets, do not match the description.
    #[error("the plan was made for another description")]
    Mismatch,
    /// A step is missing or repeated.
    #[error("{0} is not listed exactly once")]
    NotListedOnce(StepId),
    /// A step runs before something that it waits for.
    #[error("{0} runs before something that it waits for")]
    TooEarly(StepId),
    /// Data has no offset, an unaligned one, or not that of the buffer which holds it.
    #[error("{0} has a missing, unaligned or inconsistent offset")]
    BadOffset(DataId),
    /// Data overwrites an operand without permission, or one that is still needed.
    #[error("{0} may not be written in place")]
    BadInPlace(DataId),
    /// The buffer or data with this index ends beyond the arena.
    #[error("buffer {0} ends beyond the arena")]
    OutOfArena(usize),
    /// The buffers or data with these indices share bytes while both are alive.
    #[error("buffers {0} and {1} share bytes while both are alive")]
    Overlap(usize, usize),
}

/// Checks that `order` lists each step once, after all that it waits for.
pub fn order(flow: &Dataflow, order: &[StepId]) -> Result<(), Violation> {
    times(flow, order).map(drop)
}

/// Checks a layout's order, and that under `placed` nothing is overwritten while it is needed.
/// `bytes` gives the sizes that were bound. Returns the peak of live bytes, from first write to
/// last read, without padding.
///
/// It takes near-linear time, or quadratic time for a concurrent layout.
pub fn plan(
    flow: &Dataflow,
    layout: &Layout,
    placed: &Offsets,
    mut bytes: impl FnMut(DataId) -> usize,
) -> Result<usize, Violation> {
    let times = times(flow, layout.order())?;
    let owners = owners(flow);
    let users = users(flow, &owners);
    let in_arena = |data: usize| {
        flow.storage[owners[data]] != Storage::External && !users[owners[data]].is_empty()
    };

    // Find each piece of data's offset and lifetime. A step takes two ticks, so that a result
    // written in place can take over from its operand in between.
    let mut lifetimes = vec![0..0; owners.len()];
    let mut offsets = vec![0; owners.len()];
    for data in (0..owners.len()).filter(|&data| in_arena(data)) {
        let owner_offset = placed.offset(DataId(owners[data]));
        offsets[data] = match placed.offset(DataId(data)) {
            Some(offset) if offset % ALIGNMENT == 0 && Some(offset) == owner_offset => offset,
            _ => return Err(Violation::BadOffset(DataId(data))),
        };
        let ticks = users[data].iter().map(|&step| 2 * times[step] as u64);
        if let (Some(first), Some(last)) = (ticks.clone().min(), ticks.max()) {
            lifetimes[data] = first..last + 2;
        }
    }
    for &data in flow.kept.iter().filter(|&&data| in_arena(data)) {
        lifetimes[owners[data]].end = 2 * times.len() as u64 + 1;
    }
    let takeovers = check_in_place(flow, layout, &owners, &offsets, &mut lifetimes)?;

    // What remains is a plain packing of intervals.
    let mut buffers = Vec::with_capacity(lifetimes.len());
    for (data, lifetime) in lifetimes.into_iter().enumerate() {
        let size = if lifetime.is_empty() {
            0
        } else {
            bytes(DataId(data))
        };
        buffers.push(Buffer::new(lifetime, size));
    }
    let peak = packing(&buffers, &offsets, placed.arena_bytes())?;
    if layout.is_concurrent() {
        concurrent::check(flow, layout.order(), &buffers, &offsets, &users, &takeovers)?;
    }
    Ok(peak)
}

/// Checks each result that is written in place, and lets its lifetime start mid-step, where its
/// operand's then ends. Returns each overwritten buffer with the step that overwrites it.
fn check_in_place(
    flow: &Dataflow,
    layout: &Layout,
    owners: &[usize],
    offsets: &[usize],
    lifetimes: &mut [Range<u64>],
) -> Result<Vec<(usize, usize)>, Violation> {
    let offers: HashSet<_> = flow.in_place.iter().collect();
    let mut takeovers = Vec::new();
    for result in 0..owners.len() {
        let Some(DataId(operand)) = layout.overwritten_by(DataId(result)) else {
            continue;
        };
        if !offers.contains(&(result, operand)) || lifetimes[result].is_empty() {
            return Err(Violation::BadInPlace(DataId(result)));
        }
        let target = owners[operand];
        let tick = lifetimes[result].start;
        let step = layout.order()[tick as usize / 2].0;
        let reads_of_target = flow.reads[step]
            .iter()
            .filter(|&&read| owners[read] == target);
        let read_once = reads_of_target.eq([&operand]);
        let is_last_use = lifetimes[target].end == tick + 2;
        if !read_once || !is_last_use || offsets[result] != offsets[target] {
            return Err(Violation::BadInPlace(DataId(result)));
        }
        lifetimes[target].end = tick + 1;
        lifetimes[result].start = tick + 1;
        takeovers.push((target, step));
    }
    Ok(takeovers)
}

/// By data: the steps that use the bytes that it owns.
fn users(flow: &Dataflow, owners: &[usize]) -> Vec<Vec<usize>> {
    let mut users = vec![Vec::new(); owners.len()];
    for (step, &data) in flow.reads.pairs().chain(flow.writes.pairs()) {
        users[owners[data]].push(step);
    }
    for &(step, data) in &flow.scratch {
        users[owners[data]].push(step);
    }
    users
}

/// By data: the data that owns its bytes.
fn owners(flow: &Dataflow) -> Vec<usize> {
    let mut owners = Vec::with_capacity(flow.storage.len());
    for (data, storage) in flow.storage.iter().enumerate() {
        owners.push(match *storage {
            Storage::View(base) | Storage::Slice(base) | Storage::Part(base) => owners[base],
            Storage::Owned { .. } | Storage::External => data,
        });
    }
    owners
}

/// Checks the order, and returns each step's position in it.
fn times(flow: &Dataflow, order: &[StepId]) -> Result<Vec<usize>, Violation> {
    if !flow.owns_all_ids() {
        return Err(Violation::Mismatch);
    }
    let mut times = vec![None; flow.steps().len()];
    for (time, &step) in order.iter().enumerate() {
        match times.get(step.0) {
            None => return Err(Violation::Mismatch),
            Some(Some(_)) => return Err(Violation::NotListedOnce(step)),
            Some(None) => times[step.0] = Some(time),
        }
    }
    let listed = flow
        .steps()
        .map(|step| times[step.0].ok_or(Violation::NotListedOnce(step)));
    let times = listed.collect::<Result<Vec<usize>, _>>()?;

    // By data: the time of its last write. A whole is complete after its parts, and a view after
    // its base.
    let mut complete_at = vec![None; flow.storage.len()];
    for (step, &data) in flow.writes.pairs() {
        complete_at[data] = complete_at[data].max(Some(times[step]));
    }
    for (data, storage) in flow.storage.iter().enumerate().rev() {
        if let Storage::Part(whole) = *storage {
            complete_at[whole] = complete_at[whole].max(complete_at[data]);
        }
    }
    for (data, storage) in flow.storage.iter().enumerate() {
        if let Storage::View(base) | Storage::Slice(base) = *storage {
            complete_at[data] = complete_at[data].max(complete_at[base]);
        }
    }

    for (step, &data) in flow.reads.pairs() {
        if complete_at[data] >= Some(times[step]) {
            return Err(Violation::TooEarly(StepId(step)));
        }
    }
    for &(earlier, later) in &flow.sequences {
        if times[earlier] >= times[later] {
            return Err(Violation::TooEarly(StepId(later)));
        }
    }
    Ok(times)
}
