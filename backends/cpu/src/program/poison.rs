//! Under AddressSanitizer, poisons all of the arena that the next step has no business with.
#![allow(unsafe_code)]

use std::cell::Cell;

use super::binding::SegmentBinding;
use super::{Location, Segment, Task};
use crate::kernels::Call;
use crate::memory::sanitizer::{allow, forbid};

thread_local! {
    /// The elements at the end of each input that stay poisoned. With 1, a correct kernel reads one
    /// element too far, which lets a test show that the sanitizer notices.
    pub static HIDDEN_ELEMENTS: Cell<usize> = const { Cell::new(0) };
}

/// Leaves only the task's operands and the scratch that it asked for.
///
/// # Safety
/// `arena` must be the one that `call` lies in, and as long as `binding` says.
pub unsafe fn all_but_task(
    arena: *mut u8,
    segment: &Segment,
    binding: &SegmentBinding,
    task: &Task,
    call: &Call<'_>,
) {
    // SAFETY: the plan puts each buffer and the scratch within the arena.
    unsafe {
        forbid(arena, binding.arena_bytes());
        for (index, extent) in call.operands.extents.iter().enumerate() {
            let buffer = &segment.buffers[extent.buffer as usize];
            if matches!(buffer.location, Location::Arena(_)) {
                let hidden = if index < task.inputs {
                    HIDDEN_ELEMENTS.get()
                } else {
                    0
                };
                let elements = binding.numbers[buffer.length].saturating_sub(hidden);
                let start = call.operands.buffers[extent.buffer as usize];
                allow(start, elements * (buffer.dtype.bits() / 8));
            }
        }
        let wanted = task.kernel.scratch(call.operands, call.threads);
        allow(call.shared_scratch(), wanted.shared);
        for lane in 0..call.threads {
            allow(call.lane_scratch(lane), wanted.per_lane);
        }
    }
}
