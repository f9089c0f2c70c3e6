//! Exact 8-bit GEMMs and convolutions.
//!
//! [`Int8Conv`] gathers a block of rows, sums tiles of it in `i32` with an [`Int8Kernel`], and
//! hands the sums, still in L1, to an [`Int8Epilogue`] that makes floats or bytes of them. Weights
//! are made signed, and inputs what the kernel takes, by flipping their top bit where need be.
//!
//! A *step* is [`QUAD`] elements of K, and a *word* is a 16-bit integer.

mod budget;
pub mod byte_tile;
mod conv;
mod epilogue;
mod job;
mod kernel;
mod outliers;
mod quant_params;
mod quantize;
mod rows;
mod stage;
mod weights;
mod winograd;
pub mod word_tile;

pub use conv::Int8Conv;
pub use epilogue::{BoundInt8Epilogue, EpilogueQuantization, Int8Epilogue, OutputRows};
pub use kernel::{Int8Kernel, Layout, Method};
pub use quant_params::{Decoder, QuantParams, load_strip};
pub use quantize::DynamicQuantize;
pub use weights::Int8Weights;

use crate::simd::Vector;

/// The bytes that one lane multiplies at once, and so the elements of K in one step.
pub const QUAD: usize = 4;
/// The columns whose weights are stored together.
pub const PANEL: usize = 16;
/// The most columns that are multiplied and passed to the epilogue together.
pub const STRIP: usize = 4 * PANEL;

/// The same four bytes in each lane.
///
/// # Safety
/// `from` must be readable for four bytes, and needs no alignment.
#[inline(always)]
unsafe fn splat_quad<V: Vector>(from: *const u8) -> V {
    V::splat(from.cast::<f32>().read_unaligned())
}
