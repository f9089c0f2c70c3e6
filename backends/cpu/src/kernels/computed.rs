//! Weights that a model computes. Each request packs them into its arena, and the kernel for
//! constant weights then runs on that copy.

use tindra_backend::Result;

use super::conv::{Conv, Depthwise, PhasedConv};
use super::gemm::{Weights, pack_columns};
use super::matmul::Linear;
use super::recurrent::Recurrent;
use super::{Call, Kernel, Operands, Rows, Scratch, look_hand_made};
use crate::memory::StoreBlock;
use crate::simd::Isa;

/// A kernel whose weights can lie in operands.
pub trait HoldsWeights: Kernel + Clone {
    /// Points each of its blocks of weights, in a fixed order, at the block that `next` gives.
    ///
    /// # Safety
    /// The blocks must be readable, and hold the weights in the layout that the kernel has.
    unsafe fn borrow_weights(&mut self, next: &mut dyn FnMut() -> StoreBlock);
}

/// `(weights..., the kernel's own operands...)`, with one contiguous operand for each of its
/// blocks.
pub struct WithComputedWeights<K> {
    pub kernel: K,
    pub blocks: usize,
}

impl<K> WithComputedWeights<K> {
    fn own<'a>(&self, operands: Operands<'a>) -> Operands<'a> {
        operands.part(self.blocks..operands.len())
    }
}

impl<K: HoldsWeights> Kernel for WithComputedWeights<K> {
    fn scratch(&self, operands: Operands<'_>, threads: usize) -> Scratch {
        self.kernel.scratch(self.own(operands), threads)
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        self.kernel.operations(self.own(operands))
    }

    /// # Safety
    /// As for the kernel, with weights as [`HoldsWeights::borrow_weights`] requires.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let mut kernel = self.kernel.clone();
        let mut blocks = (0..self.blocks).map(|k| call.operand(k));
        kernel.borrow_weights(&mut || {
            let block = blocks.next().expect("lowering lists each block");
            StoreBlock::borrowed(block.start(), block.count() * block.element_bytes)
        });
        kernel.run(&Call {
            operands: self.own(call.operands),
            ..*call
        })
    }
}

impl HoldsWeights for Conv {
    unsafe fn borrow_weights(&mut self, next: &mut dyn FnMut() -> StoreBlock) {
        const SAMPLE: usize = 16 << 10;
        let block = next();
        let length = SAMPLE.min(block.len() / size_of::<f32>());
        let sample = std::slice::from_raw_parts(block.start::<f32>(), length);
        self.suits_winograd &= !look_hand_made(sample);
        self.weights.block = block;
    }
}

impl HoldsWeights for PhasedConv {
    unsafe fn borrow_weights(&mut self, next: &mut dyn FnMut() -> StoreBlock) {
        self.conv.borrow_weights(next);
    }
}

impl HoldsWeights for Depthwise {
    unsafe fn borrow_weights(&mut self, next: &mut dyn FnMut() -> StoreBlock) {
        self.weights = next();
    }
}

impl HoldsWeights for Linear {
    unsafe fn borrow_weights(&mut self, next: &mut dyn FnMut() -> StoreBlock) {
        for (weights, _) in &mut self.parts {
            weights.block = next();
        }
    }
}

impl HoldsWeights for Recurrent {
    unsafe fn borrow_weights(&mut self, next: &mut dyn FnMut() -> StoreBlock) {
        for direction in &mut self.per_direction {
            direction.weights.block = next();
            if let Some((weights, bias)) = &mut direction.candidate {
                weights.block = next();
                *bias = next();
            }
            if let Some(peepholes) = &mut direction.peepholes {
                *peepholes = next();
            }
        }
    }
}

/// `(filters [groups * columns, k_len], packed)`, contiguous. A filter is in the order `[channel,
/// tap]`.
pub struct PackWeights {
    /// The layout to pack in. Its block is not used.
    pub layout: Weights,
    pub taps: usize,
}

impl Kernel for PackWeights {
    /// # Safety
    /// Both operands are `f32`, and do not overlap. They have the layout's sizes.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let mut weights = self.layout.clone();
        weights.block = StoreBlock::borrowed(call.operand(1).start(), weights.bytes());
        let filters = call.operand(0).rows::<f32>();
        let panels_each = weights.panel_count();
        let cost = 2 * weights.k_len * weights.width;
        call.for_ranges(weights.groups * panels_each, cost, |items, _| {
            let mut spare = Vec::new();
            for item in items {
                let group = item / panels_each;
                let panels = weights.group(group);
                let columns = panels.columns_of(item % panels_each);
                let from = filters.from(group * weights.columns + columns.start, 0);
                pack_columns(call.isa, from, columns, self.taps, &panels, &mut spare);
            }
        })
    }
}

/// `(weights [channels, taps], arranged)`, contiguous: does what [`Depthwise::arrange`] does.
pub struct ArrangeDepthwise;

impl ArrangeDepthwise {
    /// The floats that it writes.
    pub fn length(isa: Isa, channels: usize, taps: usize) -> usize {
        channels.next_multiple_of(isa.lanes()) * taps
    }
}

impl Kernel for ArrangeDepthwise {
    /// # Safety
    /// Both operands are `f32`, and do not overlap. The second is as long as [`Self::length`].
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [channels, taps] = call.operand(0).sizes();
        let from = call.operand(0).rows::<f32>();
        let lanes = call.isa.lanes();
        let to = Rows {
            start: call.operand(1).start::<f32>(),
            stride: lanes,
        };
        call.for_chunks(channels.div_ceil(lanes), taps, lanes, |vector, _, range| {
            for tap in range {
                for lane in 0..lanes {
                    let channel = vector * lanes + lane;
                    let weight = if channel < channels {
                        *from.at(channel, tap)
                    } else {
                        0.0
                    };
                    *to.at(vector * taps + tap, lane) = weight;
                }
            }
        })
    }
}
