//! GEMM: matrix multiplication of floats. The right side is packed into [`Panels`] of columns. The
//! left is read where it lies, through a pointer for each row, so a convolution needs no unfolded
//! copy of its input.
//!
//! From the outside in, [`Gemm`] cuts the work for threads and caches, [`multiply`] covers one
//! block with tiles, and [`tile`] is the micro-kernel. The first two know no tile's shape and no
//! format of weights: they ask a [`FloatKernel`].

mod block;
mod bound;
mod driver;
pub mod format;
mod kernel;
pub mod lean;
mod packer;
mod panels;
pub mod tile;
mod weights;

pub use block::{GemmBlock, Lhs, multiply};
pub use bound::BoundGemm;
pub use driver::{Gemm, RowSource};
pub use format::Format;
pub use kernel::{FloatKernel, FloatKernels, Packing, Tile, Tiles, Widening, heights};
pub use packer::{Packer, pack_columns};
pub use panels::Panels;
pub use weights::{WeightMatrix, Weights};
