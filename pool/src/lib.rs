//! A thread pool in which urgent work overtakes bulk work.
//!
//! A pool has a fixed number of *places*, and a thread computes only while it holds one. Work
//! belongs to a [`Request`], which has a priority. The thread that runs a request's task has a
//! [`Seat`], through which it splits loops into pieces for idle threads to share. Between pieces,
//! every thread gives way to a more urgent request: it either hands over its place or works on that
//! request's pieces. So an urgent request has all the threads within about one piece, however long
//! the loops that it interrupts.
//!
//! ```
//! use std::sync::atomic::{AtomicUsize, Ordering};
//!
//! let pool = tindra_pool::Pool::builder().threads(2).build()?;
//! let request = pool.acquire(5); // A higher number is more urgent.
//! let sum = AtomicUsize::new(0);
//!
//! // The caller computes, in one of the two places.
//! request.run(|seat| {
//!     seat.for_each(100, &|piece, _lane| _ = sum.fetch_add(piece, Ordering::Relaxed));
//! });
//!
//! // Workers compute, and may borrow from the caller.
//! request.scope(|scope| {
//!     scope.spawn(|_seat| _ = sum.fetch_add(40, Ordering::Relaxed));
//!     scope.spawn_intra(|| _ = sum.fetch_add(10, Ordering::Relaxed));
//! });
//! assert_eq!(sum.into_inner(), 5000);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! # Terms
//!
//! - A *place* is a permit to compute. There are as many as [`PoolBuilder::threads`].
//! - A *piece* is one iteration of a parallel loop, and its *lane* is the number of the place that
//!   runs it.
//! - An *inter task* (from inter-operator parallelism) is a long one, such as running a model. It
//!   gets a [`Seat`], and may block if it [steps aside](step_aside) first.
//! - An *intra task* (from intra-operator parallelism) is a short one that never blocks.
//! - A *general* place takes any work. An *intra* place takes only intra tasks and pieces.
//! - To *give way* is to be preempted cooperatively, between two pieces.
//! - A *handle* is a request's entry in the pool. [`PoolBuilder::handles`] limits their number.

mod assist;
mod builder;
mod clock;
#[allow(unsafe_code)]
mod fork;
#[cfg(feature = "backend")]
mod loading_threads;
mod mailbox;
#[cfg(feature = "backend")]
#[doc(hidden)]
pub mod memory;
#[allow(unsafe_code)]
mod os;
mod pool;
mod ranking;
mod request;
#[allow(unsafe_code)]
mod scope;
#[allow(unsafe_code)]
mod seat;
mod shared;
mod state;
mod sync;
mod worker;

pub use builder::PoolBuilder;
#[cfg(feature = "backend")]
pub use loading_threads::LoadingThreads;
pub use pool::{Activity, Pool};
pub use request::Request;
pub use scope::Scope;
pub use seat::{Seat, step_aside};
#[doc(hidden)]
pub use worker::delegate_tasks;
