//! The `k` greatest or least elements of each row, in order.
//!
//! A row is scanned for elements that beat the `k`th best so far, which soon become rare. A long
//! row is cut into chunks, whose best are then [merged](super::sort).

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::atomic::{AtomicUsize, Ordering};

use tindra_backend::{Error, Result};
use tindra_ir::DType;

use super::cuts::CHUNK;
use super::number::Number;
use super::sort::{Entry, RUN, merge_runs};
use super::{Call, Kernel, Operands, Scratch};

/// The elements that are compared with the bound at once.
const BLOCK: usize = 32;

/// Up to this `k`, most elements are only compared with the bound.
const FEW: usize = 1024;

/// `(input [rows, length], values [rows, k], i64 indices [rows, k])`, with contiguous rows.
pub struct TopK {
    /// That of a [`Number`].
    pub dtype: DType,
    pub greatest: bool,
}

/// How a row is cut.
#[derive(Clone, Copy)]
struct Plan {
    k: usize,
    /// The most elements in one piece.
    chunk: usize,
    chunks: usize,
    /// The entries that are kept of each chunk.
    run: usize,
    /// With so many candidates, all but the best `k` are dropped.
    capacity: usize,
}

impl Plan {
    fn new(operands: Operands<'_>) -> Self {
        let length = operands.get(0).shape[1];
        let k = operands.get(1).shape[1];
        let chunk = if k <= FEW { 2 * CHUNK } else { RUN }.min(length).max(1);
        let run = k.min(chunk);
        Self {
            k,
            chunk,
            chunks: length.div_ceil(chunk),
            run,
            capacity: (run + run.max(BLOCK / 2)).min(chunk + 1),
        }
    }
}

impl Kernel for TopK {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let plan = Plan::new(operands);
        let entry_bytes = self.dtype.bits() / 4;
        let runs = if plan.chunks > 1 { plan.chunks } else { 0 };
        Scratch {
            shared: 2 * runs * plan.run * entry_bytes,
            per_lane: (plan.capacity + BLOCK) * entry_bytes,
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.get(0).count()
    }

    /// # Safety
    /// The input and the values are of `dtype`. All three have the same rows, and overlap nowhere.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        match self.dtype {
            DType::F32 => top_k::<f32, u64>(call, self.greatest),
            DType::F64 => top_k::<f64, u128>(call, self.greatest),
            _ => top_k::<i64, u128>(call, self.greatest),
        }
    }
}

unsafe fn top_k<T: Number, E: Entry>(call: &Call<'_>, greatest: bool) -> Result<()> {
    let [rows, length] = call.operand(0).sizes();
    let plan = Plan::new(call.operands);
    let Plan { k, chunks, run, .. } = plan;
    if k > length || length as u64 >= E::HALF {
        return Err(Error::invalid(format!(
            "cannot take {k} of {length} elements"
        )));
    }
    let row_of = |row: usize| Row {
        elements: from_raw_parts(call.operand(0).rows::<T>().at(row, 0), length),
        greatest,
    };
    let candidates = |lane| from_raw_parts_mut(call.lane_scratch::<E>(lane), plan.capacity + BLOCK);
    let write = |row: usize, first: usize, best: &[E]| {
        let elements = row_of(row).elements;
        let values = call.operand(1).rows::<T>().at(row, first);
        let indices = call.operand(2).rows::<i64>().at(row, first);
        for (place, entry) in best.iter().enumerate() {
            *values.add(place) = elements[entry.index()];
            *indices.add(place) = entry.index() as i64;
        }
    };

    if chunks == 1 {
        return call.for_ranges(rows, length + 64 * k + 64, |rows, lane| {
            for row in rows {
                write(
                    row,
                    0,
                    row_of(row).best(0..length, plan, E::LAST, candidates(lane)),
                );
            }
        });
    }

    for row in 0..rows {
        // Find each chunk's best. Chunks tell each other of an element that `k` others reach, to
        // start from. That saves time, and changes nothing in the outcome.
        let runs = call.shared_scratch::<E>();
        let known_bound = AtomicUsize::new(usize::MAX);
        call.for_each(chunks, |chunk, lane| {
            let row = row_of(row);
            let bound = match known_bound.load(Ordering::Relaxed) {
                usize::MAX => E::LAST,
                index => row.entry(index),
            };
            let range = chunk * plan.chunk..length.min((chunk + 1) * plan.chunk);
            let best = row.best(range, plan, bound, candidates(lane));
            if best.len() == k {
                known_bound.store(best[k - 1].index(), Ordering::Relaxed);
            }
            let own = from_raw_parts_mut(runs.add(chunk * run), run);
            own[..best.len()].copy_from_slice(best);
            own[best.len()..].fill(E::LAST);
        })?;

        let (runs, spare) = from_raw_parts_mut(runs, 2 * chunks * run).split_at_mut(chunks * run);
        let best = merge_runs(call, runs, spare, run, k)?;
        call.for_ranges(k, 16, |part, _| write(row, part.start, &best[part]))?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Row<'a, T> {
    elements: &'a [T],
    greatest: bool,
}

impl<T: Number> Row<'_, T> {
    /// A better element has a lesser entry.
    #[inline(always)]
    fn entry<E: Entry>(self, index: usize) -> E {
        let flip = if self.greatest { E::HALF } else { 0 };
        E::new(self.elements[index].rank() ^ flip, index)
    }

    /// The best entries of a chunk, sorted: at most `plan.run`, and only those below `bound`.
    fn best<E: Entry>(self, chunk: Range<usize>, plan: Plan, mut bound: E, room: &mut [E]) -> &[E] {
        let last = plan.run - 1;
        let mut count = 0;
        for start in chunk.clone().step_by(BLOCK) {
            let end = chunk.end.min(start + BLOCK);
            if bound != E::LAST && self.are_all_worse(start..end, self.elements[bound.index()]) {
                continue;
            }
            for index in start..end {
                room[count] = self.entry(index);
                count += usize::from(room[count] < bound);
            }
            if count >= plan.capacity {
                bound = *room[..count].select_nth_unstable(last).1;
                count = plan.run;
            }
        }
        if count > plan.run {
            room[..count].select_nth_unstable(last);
            count = plan.run;
        }
        room[..count].sort_unstable();
        &room[..count]
    }

    /// It has no branch for each element, so that it compiles to vector instructions.
    #[inline(always)]
    fn are_all_worse(self, block: Range<usize>, bound: T) -> bool {
        let block = self.elements[block].iter();
        if self.greatest {
            block.fold(true, |all, &x| all & (x < bound))
        } else {
            block.fold(true, |all, &x| all & (x > bound))
        }
    }
}
