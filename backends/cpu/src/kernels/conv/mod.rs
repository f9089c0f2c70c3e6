//! Convolutions and pools over channels-last images. Every image has three spatial axes here, the
//! leading ones of size 1 where the model has fewer.
//!
//! Each kernel takes `(image [batch, depth, height, width, channels], epilogue..., output [pixels,
//! channels])`, whose channels are contiguous.

mod arg_max_pool;
mod depthwise;
mod fused;
mod geometry;
mod phased;
mod pixel;
mod pool;
mod sliding;
mod tiling;
mod winograd;

pub use arg_max_pool::ArgMaxPool;
pub use depthwise::{Depthwise, Int8Depthwise};
pub use fused::FusedDepthwise;
pub use geometry::{Geometry, Stencil};
pub use phased::PhasedConv;
use pixel::Pixel;
pub use pool::Pool;
pub use sliding::{PoolAxis, SlidingPool, WindowSizes};
pub use tiling::{Batching, OUT, POINTS, SIDE, WinogradTiling};
use tindra_backend::Result;
use winograd::Winograd;
pub use winograd::tiles as winograd_tiles;

use super::epilogue::Epilogue;
use super::gemm::{Gemm, Weights};
use super::{Call, Kernel, Operands, Scratch};
use crate::memory::StoreBlock;

/// A convolution as a GEMM whose rows are read, tap by tap, where they lie in the image.
#[derive(Clone)]
pub struct Conv {
    pub stencil: Stencil,
    /// K is in the order `[tap, channel]`.
    pub weights: Weights,
    /// A pixel of zeros, which taps in the padding point to.
    pub zeros: StoreBlock,
    pub epilogue: Epilogue,
    /// Whether it may use Winograd's algorithm. The output must then not lie over the residual.
    pub suits_winograd: bool,
}

impl Conv {
    /// Whether Winograd's algorithm applies, and saves more than its transforms cost on a large
    /// image.
    pub fn suits_winograd(
        stencil: &Stencil,
        groups: usize,
        channels: usize,
        filters: usize,
    ) -> bool {
        let is_dense =
            |axis: usize| stencil.window.stride(axis) == 1 && stencil.window.dilation(axis) == 1;
        stencil.kernel == [1, 3, 3]
            && is_dense(1)
            && is_dense(2)
            && groups == 1
            && channels >= 16
            && filters >= 16
    }

    /// The plan for Winograd's algorithm, if that is allowed and faster on this image.
    fn winograd<'a>(&'a self, geometry: &'a Geometry, threads: usize) -> Option<Winograd<'a>> {
        if !self.suits_winograd {
            return None;
        }
        Winograd::if_faster(geometry, &self.weights, threads)
    }
}

impl Kernel for Conv {
    fn scratch(&self, operands: Operands<'_>, threads: usize) -> Scratch {
        let Ok(geometry) = Geometry::new(&self.stencil, operands.get(0), self.zeros.start()) else {
            return Scratch::default();
        };
        // Even a call that starts with Winograd's algorithm may fall back to the GEMM.
        let gemm_bytes = Gemm::new(&self.weights, geometry.pixels(), geometry.taps()).lane_bytes();
        let winograd = match self.winograd(&geometry, threads) {
            Some(winograd) => winograd.scratch(),
            None => Scratch::default(),
        };
        Scratch {
            shared: winograd.shared,
            per_lane: winograd.per_lane.max(gemm_bytes),
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.last().count() * self.weights.k_len
    }

    fn weight_bytes(&self) -> usize {
        self.weights.bytes()
    }

    /// # Safety
    /// The image is `f32` with contiguous channels, as many as the weights' groups read, and
    /// `zeros` has that many too. The output has the columns of all groups; its rows are checked
    /// here. It may lie exactly over the residual if there is no scale and `suits_winograd` is
    /// false.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let geometry = Geometry::for_output(&self.stencil, call.operands, self.zeros.start())?;
        let epilogue = self.epilogue.bind(call.operands);
        let target = call.operands.last().rows();
        if let Some(winograd) = self.winograd(&geometry, call.threads)
            && winograd.run(call, &epilogue, target)?
        {
            return Ok(());
        }
        Gemm::new(&self.weights, geometry.pixels(), geometry.taps())
            .run(call, &geometry, &epilogue, target)
    }
}
