//! Conformance cases for any Tindra backend or device, and devices for testing.
//!
//! In a backend's crate, a test target with `harness = false` and this `main` gives hundreds of
//! named tests:
//!
//! ```no_run
//! # use tindra_interpreter::Interpreter as MyBackend;
//! fn main() -> std::process::ExitCode {
//!     tindra_testsuite::Suite::for_backend(MyBackend::new()).run()
//! }
//! ```
//!
//! | Names | What they check |
//! |---|---|
//! | `operators::Add::f32::broadcast` | One operator and element type, against the interpreter |
//! | `shapes::Add::f32::broadcast` | The same, compiled once and run at several sizes |
//! | `device::…` | Stopping, freeing memory, resident values, the same bits on any thread count |
//! | `host::…` | Admission, priorities, deadlines and replacement |
//! | `partitions::…` | Graphs cut over several devices |
//! | `parallel::…` | Several devices driven as one |
//!
//! A backend says where it falls short, and the suite holds it to that:
//!
//! ```
//! # use tindra_interpreter::Interpreter as MyBackend;
//! use tindra_testsuite::Suite;
//!
//! let suite = Suite::for_backend(MyBackend::new())
//!     .with_gap("*::Neg::i8::*", "no 8-bit kernels")
//!     .with_tolerance("*::Exp::*", 1e-3, 0.0);
//! assert_eq!(suite.failures("operators::Exp::*"), []);
//! // This backend does have that kernel, so the declared gap is an error.
//! assert_eq!(suite.failures("operators::Neg::*").len(), 1);
//! ```
#![forbid(unsafe_code)]

mod cases;
mod compare;
pub mod devices;
mod fixtures;
mod random;
mod rig;
mod suite;

pub use suite::{Failure, Suite};

/// Locks a mutex even if it is poisoned: the case that panicked under it has failed already.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
