//! What is done to a product's sums before they are stored:
//! `activation(sum * scale + bias + residual)`.

use tindra_ir::op::UnaryOp;

use super::function::{activate, rescale};
use super::{Operands, Rows};
use crate::simd::{Isa, Vector};

/// Which parts there are. They are operands, in this order, just before the output: scale and bias
/// are contiguous, with an element for each column, and the residual has the output's shape.
/// Without a scale, the output may lie exactly over the residual.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    pub has_scale: bool,
    pub has_bias: bool,
    pub has_residual: bool,
    pub activation: Option<UnaryOp>,
    /// One factor and one term for all that the activation gives. Integer products have none.
    pub rescaling: Option<(f32, f32)>,
}

/// An epilogue at some row and column of the output. A part that is absent is null.
#[derive(Clone, Copy)]
pub struct BoundEpilogue {
    pub scale: *const f32,
    pub bias: *const f32,
    pub residual: Rows,
    pub clamp: Option<(f32, f32)>,
    /// What is too long to apply in registers, and is applied to the stored block.
    pub activation: Option<UnaryOp>,
    pub rescaling: Option<(f32, f32)>,
}

impl Epilogue {
    /// How many operands it has.
    pub fn operands(&self) -> usize {
        usize::from(self.has_scale) + usize::from(self.has_bias) + usize::from(self.has_residual)
    }

    pub fn bind(&self, operands: Operands<'_>) -> BoundEpilogue {
        self.bind_before(operands, operands.len() - 1)
    }

    /// For a kernel with several epilogues, where this one's operands end before number `next`.
    pub fn bind_before(&self, operands: Operands<'_>, mut next: usize) -> BoundEpilogue {
        let mut take = |present: bool| {
            next -= usize::from(present);
            present.then(|| operands.get(next))
        };
        let residual = take(self.has_residual).map_or(Rows::NONE, |residual| residual.rows());
        let [bias, scale] = [self.has_bias, self.has_scale]
            .map(|has| take(has).map_or(std::ptr::null_mut(), |x| x.start()));
        let (clamp, activation) = match self.activation {
            Some(UnaryOp::Relu) => (Some((0.0, f32::INFINITY)), None),
            Some(UnaryOp::Clip { min, max }) => (Some((min, max)), None),
            other => (None, other),
        };
        BoundEpilogue {
            scale,
            bias,
            residual,
            clamp,
            activation,
            rescaling: self.rescaling,
        }
    }
}

impl BoundEpilogue {
    pub const NONE: Self = Self {
        scale: std::ptr::null(),
        bias: std::ptr::null(),
        residual: Rows::NONE,
        clamp: None,
        activation: None,
        rescaling: None,
    };

    /// The same epilogue, for the part of the output from `row` and `column` on.
    #[inline(always)]
    pub fn from(&self, row: usize, column: usize) -> Self {
        let advance = |vector: *const f32| {
            if vector.is_null() {
                vector
            } else {
                vector.wrapping_add(column)
            }
        };
        Self {
            scale: advance(self.scale),
            bias: advance(self.bias),
            residual: self.residual.from(row, column),
            ..*self
        }
    }

    /// Without a scale before it, the bias costs nothing as the sums' start. Returns that start, or
    /// null for 0.
    #[inline(always)]
    pub fn take_bias(&mut self) -> *const f32 {
        if self.scale.is_null() {
            std::mem::replace(&mut self.bias, std::ptr::null())
        } else {
            std::ptr::null()
        }
    }

    /// Finishes `sums` in registers, all but the activation. A row's vectors are whole, but for the
    /// last, from which `remaining` columns remain. Only the first `rows` rows of the residual are
    /// read.
    #[inline(always)]
    pub unsafe fn apply<V: Vector, const ROWS: usize, const WIDE: usize>(
        &self,
        sums: &mut [[V; WIDE]; ROWS],
        (row, column): (usize, usize),
        (rows, remaining): (usize, usize),
    ) {
        macro_rules! update {
            (|$sum:ident, $i:ident, $j:ident| $new:expr) => {
                for $j in 0..WIDE {
                    for $i in 0..ROWS {
                        let $sum = sums[$i][$j];
                        sums[$i][$j] = $new;
                    }
                }
            };
        }
        macro_rules! load {
            ($start:expr, $j:expr) => {{
                let from = $start.wrapping_add(column + $j * V::LANES);
                if $j + 1 < WIDE {
                    V::load(from)
                } else {
                    V::load_up_to(from, remaining)
                }
            }};
        }
        if !self.scale.is_null() || !self.bias.is_null() {
            for j in 0..WIDE {
                let scale = if self.scale.is_null() {
                    V::splat(1.0)
                } else {
                    load!(self.scale, j)
                };
                let bias = if self.bias.is_null() {
                    V::splat(-0.0)
                } else {
                    load!(self.bias, j)
                };
                for i in 0..ROWS {
                    sums[i][j] = sums[i][j].mul_add(scale, bias);
                }
            }
        }
        if !self.residual.start.is_null() {
            update!(|sum, i, j| if i < rows {
                sum + load!(self.residual.at(row + i, 0), j)
            } else {
                sum
            });
        }
        if let Some((low, high)) = self.clamp {
            update!(|sum, i, j| sum.at_least(V::splat(low)));
            if high < f32::INFINITY {
                update!(|sum, i, j| sum.at_most(V::splat(high)));
            }
        }
    }

    /// Applies the activation and the rescaling to a block that has been stored.
    #[inline]
    pub unsafe fn activate(&self, isa: Isa, block: Rows, rows: usize, columns: usize) {
        if let Some(op) = self.activation {
            activate(isa, op, block, rows, columns);
        }
        if let Some((factor, term)) = self.rescaling {
            rescale(isa, factor, term, block, rows, columns);
        }
    }
}
