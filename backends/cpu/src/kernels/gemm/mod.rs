//! Matrix products of floats. The right side is packed into [`Panels`] of columns. The left is read
//! where it lies, through a pointer for each row, which is what lets a convolution be a product
//! without a copy of its input.
//!
//! The drivers here know no shape of a tile and no format of weights: they ask a [`FloatKernel`].

mod block;
mod driver;
pub mod format;
mod kernel;
pub mod lean;
mod panels;
pub mod tile;
mod weights;

pub use block::{GemmBlock, Lhs, multiply};
pub use driver::{BoundGemm, Gemm, RowSource};
pub use format::Format;
pub use kernel::{FloatKernel, FloatKernels, Packing, Tile, Tiles, Widening, heights};
pub use panels::Panels;
pub use weights::{Packer, WeightMatrix, Weights};
