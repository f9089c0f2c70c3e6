//! LayerNorm and RMSNorm along contiguous rows.

use tindra_backend::Result;

use super::epilogue::{BoundEpilogue, Epilogue};
use super::reduce::sum_of;
use super::{Call, Kernel, Operands, Rows};
use crate::simd::{Vector, dispatch};

/// `(input [rows, length], epilogue..., output [rows, length])`, with contiguous rows. The output
/// may lie over the input.
pub struct Norm {
    /// Whether the mean is subtracted, as LayerNorm does and RMSNorm does not.
    pub is_centred: bool,
    pub epsilon: f32,
    pub epilogue: Epilogue,
}

impl Kernel for Norm {
    fn operations(&self, operands: Operands<'_>) -> usize {
        6 * operands.last().count()
    }

    /// # Safety
    /// All operands are `f32`. The input and the output have one shape and contiguous rows, and the
    /// epilogue's operands are as [`Epilogue`] states. The output may lie exactly over the input.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [rows, length] = call.operand(0).sizes();
        let input = call.operand(0).rows();
        let output = call.operands.last().rows();
        let epilogue = self.epilogue.bind(call.operands);
        call.for_ranges(rows, 2 * length, |rows, _| {
            let input = input.from(rows.start, 0);
            let output = output.from(rows.start, 0);
            let epilogue = &epilogue.from(rows.start, 0);
            let rows = rows.len();
            dispatch!(
                call.isa,
                normalize(self, input, epilogue, output, rows, length)
            );
            epilogue.activate(call.isa, output, rows, length);
        })
    }
}

#[inline(always)]
unsafe fn normalize<V: Vector>(
    norm: &Norm,
    input: Rows,
    epilogue: &BoundEpilogue,
    output: Rows,
    rows: usize,
    length: usize,
) {
    let epilogue = *epilogue;
    let whole = length / V::LANES * V::LANES;
    for row in 0..rows {
        let from = input.at(row, 0);
        let to = output.at(row, 0);
        // Centring before squaring keeps a large mean from swallowing the variance.
        let mean = if norm.is_centred {
            sum_of::<V, false>(from, length, 0.0) / length as f32
        } else {
            0.0
        };
        let variance = sum_of::<V, true>(from, length, mean) / length as f32;
        let mean = V::splat(mean);
        let factor = V::splat(1.0 / (variance + norm.epsilon).sqrt());
        for at in (0..whole).step_by(V::LANES) {
            let mut normal = [[(V::load(from.add(at)) - mean) * factor]];
            epilogue.apply(&mut normal, (row, at), (1, V::LANES));
            normal[0][0].store(to.add(at));
        }
        if whole < length {
            let mut normal = [[(V::load_first(from.add(whole), length - whole) - mean) * factor]];
            epilogue.apply(&mut normal, (row, whole), (1, length - whole));
            normal[0][0].store_first(to.add(whole), length - whole);
        }
    }
}
