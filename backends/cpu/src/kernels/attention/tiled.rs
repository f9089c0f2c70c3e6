//! Attention for many queries, computed transposed: each query has a lane of its own.
//!
//! The scores are `K · Qᵀ` and the output is `Vᵀ · weights`. So keys and values are both left
//! sides, which are read where they lie, and softmax never sums across lanes. A *strip* of queries
//! meets one block of keys at a time, so that its scores stay in L1, and keeps a running maximum
//! and sum from block to block.

use std::ops::Range;

use tindra_backend::Result;

use super::strip::Strip;
use super::{Attention, AttentionProblem};
use crate::kernels::cuts::{piece_count, share};
use crate::kernels::{Call, Scratch};
use crate::simd::{CACHE_LINE, Isa, l2_bytes};

/// The most queries in a strip. With many queries and keys, it is three times as many.
const STRIP: usize = 64;
/// The most scores that a panel has for one block of keys, and the most keys. Whole tiles of any
/// set fill a block.
const SCORES: usize = 72 * STRIP;
const MAX_KEYS: usize = 288;
/// Softmax costs each score as much as this many multiply-adds.
const SOFTMAX_COST: usize = 20;
/// The strips for each thread that are under way at once, if each takes several pieces.
const STRIPS_IN_FLIGHT: usize = 2;

/// How the work is cut. The heads that share a key head lay their queries side by side, as
/// *columns*.
pub struct AttentionPlan {
    pub isa: Isa,
    pub columns: usize,
    /// For each key head.
    pub strips_each: usize,
    pub key_blocks: usize,
    /// The multiply-adds in one strip.
    pub strip_work: usize,
    /// The pieces that one strip takes, one after another.
    pub phases: usize,
    /// The bytes of the state that a strip keeps from block to block.
    pub state_bytes: usize,
}

/// The start of a thread's scratch. After it come pointers to the rows of `Vᵀ`, and then the state
/// of a strip that takes only one piece.
#[repr(C, align(64))]
pub struct AttentionWorkspace {
    pub scores: [f32; SCORES],
    pub mask: [f32; SCORES],
    pub key_rows: [*const f32; MAX_KEYS],
}

impl AttentionPlan {
    fn new(isa: Isa, problem: &AttentionProblem<'_>) -> Self {
        let columns = problem.group * problem.queries;
        let key_blocks = problem
            .keys
            .div_ceil((SCORES / isa.floats.f32.columns).min(MAX_KEYS));
        let both_depths = problem.depth + problem.value_depth;
        // Each strip reads all keys and values, which is slow once they overflow L2.
        let is_long =
            problem.keys * both_depths * size_of::<f32>() > l2_bytes() && columns >= 16 * STRIP;
        let strip = if is_long { 3 * STRIP } else { STRIP };
        let strip_work = columns.min(strip).next_multiple_of(isa.lanes())
            * problem.keys
            * (both_depths + SOFTMAX_COST);
        Self {
            isa,
            columns,
            strips_each: columns.div_ceil(strip),
            key_blocks,
            strip_work,
            phases: strip_work
                .div_ceil(2 * isa.floats.piece_macs)
                .min(key_blocks),
            state_bytes: (both_depths + 2) * strip * size_of::<f32>(),
        }
    }

    /// Strips differ by at most one vector, since a narrow one is slow.
    fn columns_of(&self, strip: usize) -> Range<usize> {
        let lanes = self.isa.lanes();
        let vectors = share(self.columns.div_ceil(lanes), self.strips_each, strip);
        vectors.start * lanes..self.columns.min(vectors.end * lanes)
    }
}

fn value_table_bytes(problem: &AttentionProblem<'_>) -> usize {
    (problem.value_depth * size_of::<*const f32>()).next_multiple_of(CACHE_LINE)
}

pub fn scratch(isa: Isa, problem: &AttentionProblem<'_>, threads: usize) -> Scratch {
    let plan = AttentionPlan::new(isa, problem);
    let fixed = size_of::<AttentionWorkspace>() + value_table_bytes(problem);
    match plan.phases {
        1 => Scratch {
            shared: 0,
            per_lane: fixed + plan.state_bytes,
        },
        _ => Scratch {
            shared: STRIPS_IN_FLIGHT * threads * plan.state_bytes,
            per_lane: fixed,
        },
    }
}

/// Computes a strip of queries at a time.
///
/// # Safety
/// The problem's operands must be as [`Attention`] requires, and the call must have [`scratch`] for
/// its threads. There must be at least one key.
pub unsafe fn run(
    attention: &Attention,
    problem: &AttentionProblem<'_>,
    call: &Call<'_>,
) -> Result<()> {
    let plan = &AttentionPlan::new(call.isa, problem);
    let strips = problem.heads / problem.group * plan.strips_each;
    let strip = |index: usize, lane: usize, state: *mut u8| Strip {
        attention,
        problem,
        plan,
        key_head: index / plan.strips_each,
        columns: plan.columns_of(index % plan.strips_each),
        state: state.cast(),
        workspace: call.lane_scratch(lane),
    };

    // A short strip is done in one go, with its state in the thread's own scratch.
    if plan.phases == 1 {
        let pieces = piece_count(
            strips,
            strips.saturating_mul(plan.strip_work),
            call.isa.floats.piece_macs,
            call.threads,
        );
        return call.for_each(pieces, |piece, lane| {
            let state = call
                .lane_scratch::<u8>(lane)
                .add(size_of::<AttentionWorkspace>() + value_table_bytes(problem));
            for index in share(strips, pieces, piece) {
                strip(index, lane, state).advance(0..plan.key_blocks);
            }
        });
    }

    // A long one takes several pieces, perhaps on different threads, so its state is shared.
    let in_flight = STRIPS_IN_FLIGHT * call.threads;
    for first in (0..strips).step_by(in_flight) {
        for phase in 0..plan.phases {
            call.for_each(in_flight.min(strips - first), |slot, lane| {
                let state = call.shared_scratch::<u8>().add(slot * plan.state_bytes);
                let blocks = share(plan.key_blocks, plan.phases, phase);
                strip(first + slot, lane, state).advance(blocks);
            })?;
        }
    }
    Ok(())
}
