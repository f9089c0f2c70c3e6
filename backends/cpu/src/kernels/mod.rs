//! The code that computes. A [`Kernel`] holds what was decided at compile time; sizes come with
//! each call, so one kernel serves every shape, and running it allocates nothing.
//!
//! The number of threads may decide who computes an element, but never in which order its terms are
//! added.
//!
//! # Terms
//! - A *piece* is the work that a thread takes at once. A call's *lane* is a thread's number.
//! - A *tile* is a part of the output that is summed in vector registers.
//! - A *panel* is a few columns of packed weights, through all of K, the axis that is summed over.
//! - A *tap* is one position in a convolution's kernel.
//! - An *epilogue* is the scale, bias, residual and activation that are fused into a kernel.
//!
//! # Safety
//! Each kernel states the operands that it takes, inputs before outputs. Lowering establishes their
//! types, their layouts and the relations between their sizes. Binding checks that each lies within
//! its buffer. Every unsafe function here also requires that:
//! - pointers are aligned for their type, unless only vectors load and store through them;
//! - what is written overlaps nothing else that the
//!   function uses, unless it says so;
//! - if it is generic over a [`Vector`](crate::simd::Vector), the processor has that vector's
//!   instructions. `dispatch!` sees to that, since an [`Isa`](crate::simd::Isa) exists only for
//!   sets that the processor has.
//!
//! A private function that states nothing requires what its callers in the same file do, for the
//! part of the operands that they give it. An address that is only prefetched need not be valid.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]
// Accumulators stay in registers only if they are indexed by plain counted loops.
#![allow(clippy::needless_range_loop)]

pub mod attention;
pub mod blocked;
mod call;
pub mod computed;
pub mod conv;
pub mod convert;
pub mod copy;
mod cuts;
pub mod direct;
pub mod elementwise;
pub mod epilogue;
pub mod fallback;
pub mod forest;
pub mod formula;
pub mod fourier;
pub mod function;
pub mod gather;
pub mod gemm;
pub mod generate;
pub mod grid_sample;
pub mod group_norm;
mod indices;
pub mod int8;
pub mod lookup;
pub mod matmul;
pub mod norm;
pub mod number;
pub mod random;
pub mod recurrent;
pub mod reduce;
pub mod resize;
pub mod roi_pool;
pub mod scalars;
pub mod scatter;
pub mod search;
pub mod softmax;
mod sort;
pub mod top_k;
pub mod totals;
mod transpose;
mod walk;
pub mod wide_matmul;

pub use call::{Call, Extent, LaneLock, Operand, Operands, Rows, Scratch};
use tindra_backend::Result;
pub use walk::{MAX_OPERANDS, MAX_RANK};

/// Whether someone chose these weights, and so may rely on exact sums and zeros. They are then
/// multiples of 1/256, or mostly zeros, or a few values over and over. Trained weights are not.
pub fn look_hand_made(weights: &[f32]) -> bool {
    const FEW: usize = 8;
    let are_round = weights.iter().all(|weight| (weight * 256.0).fract() == 0.0);
    let zeros = weights.iter().filter(|&&weight| weight == 0.0).count();
    let mut distinct = Vec::new();
    let are_few = weights.iter().all(|weight| {
        if !distinct.contains(weight) {
            distinct.push(*weight);
        }
        distinct.len() <= FEW
    });
    are_round || are_few || 4 * zeros >= 3 * weights.len()
}

/// One step of a compiled program. It is `Any` because lowering looks at a kernel's type to fuse it
/// with its neighbours.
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

    /// Computes the outputs.
    ///
    /// # Safety
    /// - The operands have the number, types, shapes and layouts that the kernel's type states, and
    ///   some output is not empty.
    /// - Inputs can be read and outputs written at every index within their shapes. An output
    ///   overlaps no other operand, unless the kernel or its epilogue allows it.
    /// - The scratch is as large as [`Self::scratch`] asked for these operands and threads, and
    ///   each part of it starts on a cache line.
    /// - `call.isa` is the instruction set that the kernel was made for.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()>;
}
