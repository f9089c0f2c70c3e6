//! Replaces the allocator, so it is alone in its binary.
#![cfg(not(loom))]
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_request_with_loops_allocates_nothing() {
    let pool = tindra_pool::Pool::builder().threads(2).build().unwrap();
    let request = || {
        pool.acquire(0)
            .run(|seat| (0..200).for_each(|pieces| seat.for_each(pieces, &|_, _| {})))
    };
    request();
    let before = ALLOCATIONS.get();
    (0..20).for_each(|_| request());
    assert_eq!(ALLOCATIONS.get(), before);
}
