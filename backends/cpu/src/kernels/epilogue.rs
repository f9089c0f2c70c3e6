//! What is done to a kernel's sums before they are stored:
//! `activation(sum * scale + bias + residual) * factor + term`.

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
    /// A constant factor and term, applied after the activation. Integer kernels have none.
    pub rescaling: Option<(f32, f32)>,
}

/// An epilogue with pointers to its operands, at some row and column of the output. A part that is
/// absent is null.
#[derive(Clone, Copy)]
pub struct BoundEpilogue {
    pub scale: *const f32,
    pub bias: *const f32,
    pub residual: Rows,
    /// The bounds of a Relu or a Clip, which is applied in registers.
    pub clamp: Option<(f32, f32)>,
    /// Any other activation. It is applied to a block after that has been stored.
    pub activation: Option<UnaryOp>,
    pub rescaling: Option<(f32, f32)>,
}

impl Epilogue {
    /// How many operands it has.
    pub fn operands(&self) -> usize {
        usize::from(self.has_scale) + usize::from(self.has_bias) + usize::from(self.has_residual)
    }

    /// Finds its operands, which end just before the last of `operands`.
    pub fn bind(&self, operands: Operands<'_>) -> BoundEpilogue {
        self.bind_before(operands, operands.len() - 1)
    }

    /// For a kernel with several epilogues, where this one's operands end before number `next`.
    pub fn bind_before(&self, operands: Operands<'_>, mut next: usize) -> BoundEpilogue {
        // Take the operands from the last to the first.
        let mut take = || {
            next -= 1;
            operands.get(next)
        };
        let mut bound = BoundEpilogue::NONE;
        if self.has_residual {
            bound.residual = take().rows();
        }
        if self.has_bias {
            bound.bias = take().start();
        }
        if self.has_scale {
            bound.scale = take().start();
        }

        match self.activation {
            Some(UnaryOp::Relu) => bound.clamp = Some((0.0, f32::INFINITY)),
            Some(UnaryOp::Clip { min, max }) => bound.clamp = Some((min, max)),
            other => bound.activation = other,
        }
        bound.rescaling = self.rescaling;
        bound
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

    /// Removes the bias and returns it, for the sums to start from, which costs nothing. Returns
    /// null if there is no bias, or if a scale must come before it.
    #[inline(always)]
    pub fn take_bias(&mut self) -> *const f32 {
        if self.scale.is_null() {
            std::mem::replace(&mut self.bias, std::ptr::null())
        } else {
            std::ptr::null()
        }
    }

    /// Applies the scale, bias, residual and clamp to `sums`, which lie at `(row, column)` of the
    /// output. Each row has `WIDE - 1` whole vectors, and a last one of at most `remaining`
    /// columns.
    ///
    /// # Safety
    /// The scale and the bias must be readable for those columns, and the residual for those
    /// columns of the first `rows` rows. Nothing but `sums` is written.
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
                // Adding -0 changes nothing, not even the sign of a zero.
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
    ///
    /// # Safety
    /// `block` must be readable and writable for `rows` by `columns` floats.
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
