//! The code that computes. A [`Kernel`] holds what was decided at compile time; sizes come with
//! each call, so one kernel serves every shape, and running it allocates nothing.
//!
//! Each kernel states the operands that it takes, inputs before outputs. Lowering establishes their
//! types, layouts and the relations between their sizes, and binding checks that each lies within
//! its buffer. The unsafe functions here rely on that and, unless they say more, need only pointers
//! that are valid for the sizes beside them.
//!
//! The number of threads may decide who computes an element, but never in which order its terms are
//! added.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]
// Accumulators stay in registers only if they are indexed by plain counted loops.
#![allow(clippy::needless_range_loop)]

pub mod attention;
mod call;
pub mod conv;
pub mod convert;
pub mod copy;
mod cuts;
pub mod elementwise;
pub mod epilogue;
pub mod fallback;
pub mod formula;
pub mod function;
pub mod gather;
pub mod gemm;
pub mod generate;
pub mod group_norm;
pub mod int8;
pub mod integer;
pub mod matmul;
pub mod norm;
pub mod recurrent;
pub mod reduce;
pub mod resize;
pub mod search;
pub mod softmax;
mod transpose;
mod walk;

pub use call::{Call, Extent, LaneLock, Operand, Operands, Rows, Scratch};
use tindra_backend::Result;
pub use walk::{MAX_OPERANDS, MAX_RANK};

/// Lowering looks at a kernel's type to join it with its neighbours.
pub trait Kernel: std::any::Any + Send + Sync {
    /// The working memory that a call needs. Only the operands' shapes may be read.
    fn scratch(&self, _operands: Operands<'_>, _threads: usize) -> Scratch {
        Scratch::default()
    }

    /// The arithmetic operations of the plain algorithm, for profiles.
    fn operations(&self, _operands: Operands<'_>) -> usize {
        0
    }

    /// The bytes of the weights that the kernel holds itself, for profiles.
    fn weight_bytes(&self) -> usize {
        0
    }

    /// # Safety
    /// The operands must be as the kernel states, with some output not empty, and the scratch as it
    /// asked for.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()>;
}
