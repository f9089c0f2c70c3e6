//! Plain checks of orders and plans. They work from the caller's description alone, and share no
//! logic with the code that they check.

mod concurrent;
mod intervals;

use crate::dataflow::Kind;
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
    /// Data overwrites an operand without leave, or one that is still needed.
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
    let mut users = vec![Vec::new(); owners.len()];
    let uses = flow
        .reads
        .pairs()
        .chain(flow.writes.pairs())
        .map(|(step, &data)| (step, data));
    uses.chain(flow.scratch.iter().copied())
        .for_each(|(step, data)| users[owners[data]].push(step));
    let in_arena =
        |data: usize| flow.kinds[owners[data]] != Kind::External && !users[owners[data]].is_empty();

    // A step takes two ticks, so that a result written in place can take over from its operand in
    // between.
    let mut lifetimes = vec![0..0; owners.len()];
    let mut offsets = vec![0; owners.len()];
    for data in (0..owners.len()).filter(|&data| in_arena(data)) {
        let offset = placed.offset(DataId(data));
        let sound =
            |&at: &usize| at % ALIGNMENT == 0 && offset == placed.offset(DataId(owners[data]));
        offsets[data] = offset
            .filter(sound)
            .ok_or(Violation::BadOffset(DataId(data)))?;
        let ticks = users[data].iter().map(|&step| 2 * times[step] as u64);
        if let (Some(first), Some(last)) = (ticks.clone().min(), ticks.max()) {
            lifetimes[data] = first..last + 2;
        }
    }
    for &data in flow.kept.iter().filter(|&&data| in_arena(data)) {
        lifetimes[owners[data]].end = 2 * times.len() as u64 + 1;
    }
    let offers: std::collections::HashSet<_> = flow.in_place.iter().collect();
    let mut takeovers = Vec::new();
    for result in 0..owners.len() {
        let Some(DataId(operand)) = layout.overwritten_by(DataId(result)) else {
            continue;
        };
        let refused = Violation::BadInPlace(DataId(result));
        if !offers.contains(&(result, operand)) || lifetimes[result].is_empty() {
            return Err(refused);
        }
        let (target, tick) = (owners[operand], lifetimes[result].start);
        let step = layout.order()[tick as usize / 2].0;
        let operands: Vec<_> = flow.reads[step]
            .iter()
            .filter(|&&read| owners[read] == target)
            .collect();
        if operands != [&operand]
            || offsets[result] != offsets[target]
            || lifetimes[target].end != tick + 2
        {
            return Err(refused);
        }
        lifetimes[target].end = tick + 1;
        lifetimes[result].start = tick + 1;
        takeovers.push((target, step));
    }
    let sized = |(data, lifetime): (usize, std::ops::Range<u64>)| {
        let bytes = if lifetime.is_empty() {
            0
        } else {
            bytes(DataId(data))
        };
        Buffer::new(lifetime, bytes)
    };
    let buffers: Vec<Buffer> = lifetimes.into_iter().enumerate().map(sized).collect();
    let peak = packing(&buffers, &offsets, placed.arena_bytes())?;
    if layout.is_concurrent() {
        concurrent::check(flow, layout.order(), &buffers, &offsets, &users, &takeovers)?;
    }
    Ok(peak)
}

/// By data: the data that owns its bytes.
fn owners(flow: &Dataflow) -> Vec<usize> {
    let mut owners = Vec::with_capacity(flow.kinds.len());
    for (data, kind) in flow.kinds.iter().enumerate() {
        owners.push(match *kind {
            Kind::View(base) | Kind::Slice(base) | Kind::Part(base) => owners[base],
            Kind::Owned { .. } | Kind::External => data,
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
        if times
            .get_mut(step.0)
            .ok_or(Violation::Mismatch)?
            .replace(time)
            .is_some()
        {
            return Err(Violation::NotListedOnce(step));
        }
    }
    let listed = flow
        .steps()
        .map(|step| times[step.0].ok_or(Violation::NotListedOnce(step)));
    let times = listed.collect::<Result<Vec<usize>, _>>()?;

    let mut complete_at = vec![None; flow.kinds.len()];
    flow.writes
        .pairs()
        .for_each(|(step, &data)| complete_at[data] = complete_at[data].max(Some(times[step])));
    for (data, kind) in flow.kinds.iter().enumerate().rev() {
        if let Kind::Part(whole) = *kind {
            complete_at[whole] = complete_at[whole].max(complete_at[data]);
        }
    }
    for (data, kind) in flow.kinds.iter().enumerate() {
        if let Kind::View(base) | Kind::Slice(base) = *kind {
            complete_at[data] = complete_at[data].max(complete_at[base]);
        }
    }
    let early_read = flow
        .reads
        .pairs()
        .find(|&(step, &data)| complete_at[data] >= Some(times[step]));
    let early_start = flow
        .sequences
        .iter()
        .find(|&&(earlier, later)| times[earlier] >= times[later]);
    match early_read
        .map(|(step, _)| step)
        .or(early_start.map(|&(_, later)| later))
    {
        Some(step) => Err(Violation::TooEarly(StepId(step))),
        None => Ok(times),
    }
}
