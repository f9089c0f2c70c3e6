//! Exact 8-bit products and convolutions.
//!
//! A product brings a block of its rows together, sums tiles of it in `i32` with a [`Int8Kernel`],
//! and hands the sums, still in L1, to an [`BoundInt8Epilogue`] that makes floats or bytes of
//! them. Weights are made signed, and inputs what the kernel takes, by flipping their top bit where
//! need be.

mod budget;
pub mod byte_tile;
mod conv;
mod epilogue;
mod kernel;
mod outliers;
mod quant_params;
mod quantize;
mod rows;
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

/// The inputs that one lane multiplies at once, and so the lines in one step of a product.
pub const QUAD: usize = 4;
/// The columns whose weights are stored together.
pub const PANEL: usize = 16;
/// The most columns that are multiplied and ended together.
pub const STRIP: usize = 4 * PANEL;

/// The same four bytes in each lane.
#[inline(always)]
unsafe fn splat_quad<V: Vector>(from: *const u8) -> V {
    V::splat(from.cast::<f32>().read_unaligned())
}
