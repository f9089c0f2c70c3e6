//! What becomes of an integer GEMM's sums: scale and bias, a rounding, a residual, an
//! activation, and bytes again.

use std::ops::Range;

use super::quant_params::{QuantParams, load_floats};
use crate::kernels::epilogue::{BoundEpilogue, Epilogue};
use crate::kernels::{Operands, Rows};
use crate::simd::{CACHE_LINE, Isa, Vector, dispatch, prefetch};

const UNBOUNDED: (f32, f32) = (f32::NEG_INFINITY, f32::INFINITY);

/// The output has `i32` sums, floats or bytes, and the residual floats or bytes, as the fields say.
/// The output may lie exactly over a residual of its type.
#[derive(Clone, Copy, Debug)]
pub struct Int8Epilogue {
    /// Without it, the `i32` sums are the output.
    pub floats: Option<Epilogue>,
    pub quantization: EpilogueQuantization,
}

/// The quantization parameters of those parts of an epilogue that deal in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct EpilogueQuantization {
    /// What the sums are rounded to before the residual is added.
    pub rounding: Option<QuantParams>,
    /// Of the residual, unless it is floats.
    pub residual: Option<QuantParams>,
    /// Of the output, unless it is floats.
    pub output: Option<QuantParams>,
}

/// An epilogue with its operands.
#[derive(Clone, Copy)]
pub struct BoundInt8Epilogue {
    parts: Int8Epilogue,
    floats: BoundEpilogue,
    /// Of floats, or of bytes if the output is quantized. The stride counts elements either way.
    target: Rows,
    sums_are_floats: bool,
    /// Whether the results go back where the sums were.
    in_place: bool,
}

impl Int8Epilogue {
    pub fn bind(&self, operands: Operands<'_>, sums_are_floats: bool) -> BoundInt8Epilogue {
        let floats = self
            .floats
            .map_or(BoundEpilogue::NONE, |floats| floats.bind(operands));
        BoundInt8Epilogue {
            parts: *self,
            floats,
            target: operands.last().rows(),
            sums_are_floats,
            in_place: false,
        }
    }
}

/// The rows of the output that some rows of sums belong to.
pub struct OutputRows<'a> {
    consecutive: Range<usize>,
    /// Unless this is empty, it lists the rows, and `consecutive` gives only their number.
    listed: &'a [usize],
}

impl<'a> OutputRows<'a> {
    pub fn consecutive(rows: Range<usize>) -> Self {
        Self {
            consecutive: rows,
            listed: &[],
        }
    }

    pub fn listed(rows: &'a [usize]) -> Self {
        Self {
            consecutive: 0..rows.len(),
            listed: rows,
        }
    }

    fn len(&self) -> usize {
        self.consecutive.len()
    }

    #[inline(always)]
    fn get(&self, index: usize) -> usize {
        self.listed
            .get(index)
            .copied()
            .unwrap_or(self.consecutive.start + index)
    }
}

impl BoundInt8Epilogue {
    /// Turns sums into some `rows` and `columns` of the output. `sums` starts at the first of those
    /// columns, and may be overwritten.
    ///
    /// # Safety
    /// `sums` must be readable and writable for `rows.len()` by `columns.len()` elements. The
    /// output and the epilogue's operands must have those rows and columns, and no other thread may
    /// write them.
    #[inline]
    pub unsafe fn apply(&self, isa: Isa, sums: Rows, rows: &OutputRows<'_>, columns: Range<usize>) {
        if self.parts.floats.is_none() {
            for index in 0..rows.len() {
                let to = self.target.at(rows.get(index), columns.start);
                to.copy_from_nonoverlapping(sums.at(index, 0), columns.len());
            }
        } else if self.floats.activation.is_none() {
            self.pass(isa, sums, rows, columns);
        } else {
            // The activation needs floats in memory, so it comes between two passes. The first
            // leaves them in `sums`, and the second only stores or quantizes them.
            let first = Self {
                in_place: true,
                ..*self
            };
            first.pass(isa, sums, rows, columns.clone());
            self.floats.activate(isa, sums, rows.len(), columns.len());

            let mut second = *self;
            second.parts.quantization.rounding = None;
            second.floats = BoundEpilogue::NONE;
            second.sums_are_floats = true;
            second.pass(isa, sums, rows, columns);
        }
    }

    /// Applies all but the activation. It requires what [`Self::apply`] does.
    #[inline(never)]
    unsafe fn pass(&self, isa: Isa, sums: Rows, rows: &OutputRows<'_>, columns: Range<usize>) {
        dispatch!(isa, apply_by_strips(self, sums, rows, columns));
    }
}

#[inline(always)]
unsafe fn apply_by_strips<V: Vector>(
    epilogue: &BoundInt8Epilogue,
    sums: Rows,
    rows: &OutputRows<'_>,
    columns: Range<usize>,
) {
    let mut column = columns.start;
    while column < columns.end {
        let sums = sums.from(0, column - columns.start);
        let remaining = columns.end - column;
        // Without masks, a width that is not a constant is slow.
        column += if remaining >= 4 * V::LANES {
            apply_to_strip::<V, 4>(epilogue, sums, rows, column, 4 * V::LANES)
        } else if const { !V::HAS_MASKS } && remaining >= 2 * V::LANES {
            apply_to_strip::<V, 2>(epilogue, sums, rows, column, 2 * V::LANES)
        } else {
            apply_to_strip::<V, 2>(epilogue, sums, rows, column, remaining.min(2 * V::LANES))
        };
    }
}

/// Applies all but the activation to `width` columns, which `WIDE` vectors hold. Returns that
/// width.
#[inline(always)]
unsafe fn apply_to_strip<V: Vector, const WIDE: usize>(
    epilogue: &BoundInt8Epilogue,
    sums: Rows,
    rows: &OutputRows<'_>,
    column: usize,
    width: usize,
) -> usize {
    let BoundInt8Epilogue {
        parts: Int8Epilogue { quantization, .. },
        floats,
        target,
        sums_are_floats,
        in_place,
    } = *epilogue;

    // Load what all rows share.
    let has_scale = !floats.scale.is_null();
    let has_bias = !floats.bias.is_null();
    let scale = if has_scale {
        load_floats(floats.scale.add(column), width)
    } else {
        [V::splat(1.0); WIDE]
    };
    let bias = if has_bias {
        load_floats(floats.bias.add(column), width)
    } else {
        [V::splat(-0.0); WIDE]
    };
    let [rounding, residual, output] = [
        quantization.rounding,
        quantization.residual,
        quantization.output,
    ]
    .map(|quant_params| quant_params.unwrap_or(QuantParams::UNSIGNED));
    let clamp = floats.clamp.unwrap_or(UNBOUNDED);
    let rounder = rounding.rounder::<V>();
    let decoder = residual.decoder::<V>();
    let encoder = output.encoder::<V>(clamp);

    let as_bytes = |matrix: Rows| Rows {
        start: matrix.start.cast::<u8>(),
        stride: matrix.stride,
    };
    let lanes_of = |vector: usize| width.saturating_sub(vector * V::LANES);
    // As many rows again usually follow these, and are prefetched now.
    let count = rows.len();
    let prefetch_floats = |matrix: Rows, row: usize| {
        for line in 0..(WIDE * V::BYTES).div_ceil(CACHE_LINE) {
            prefetch(
                matrix
                    .at(row + count, column)
                    .cast::<u8>()
                    .wrapping_add(line * CACHE_LINE),
            );
        }
    };

    for index in 0..count {
        let row = rows.get(index);
        let mut x = load_floats::<V, WIDE>(sums.at(index, 0), width);
        macro_rules! update {
            (|$j:ident| $new:expr) => {
                for $j in 0..WIDE {
                    x[$j] = $new;
                }
            };
        }

        // Scale the sums and add the bias. Round them, if the model quantizes them here.
        if !sums_are_floats {
            update!(|j| x[j].i32_to_float());
        }
        update!(|j| x[j].mul_add(scale[j], bias[j]));
        if quantization.rounding.is_some() {
            update!(|j| rounder.steps(x[j]) * V::splat(rounding.scale));
        }

        // Add the residual.
        if !floats.residual.start.is_null() {
            if quantization.residual.is_some() {
                let from = as_bytes(floats.residual).at(row, column);
                prefetch(as_bytes(floats.residual).at(row + count, column));
                update!(|j| {
                    let bytes = V::widen_bytes_up_to(from.wrapping_add(j * V::LANES), lanes_of(j));
                    decoder.steps(bytes).mul_add(V::splat(residual.scale), x[j])
                });
            } else {
                prefetch_floats(floats.residual, row);
                let added = load_floats::<V, WIDE>(floats.residual.at(row, column), width);
                update!(|j| x[j] + added[j]);
            }
        }

        // Clamp and store, as bytes or as floats.
        if quantization.output.is_some() && !in_place {
            prefetch(as_bytes(target).at(row + count, column));
            encoder
                .bytes(x)
                .store_bytes_up_to(as_bytes(target).at(row, column), width);
            continue;
        }
        if floats.clamp.is_some() {
            update!(|j| x[j].at_least(V::splat(clamp.0)).at_most(V::splat(clamp.1)));
        }
        if !in_place {
            prefetch_floats(target, row);
        }
        let to = if in_place {
            sums.at(index, 0)
        } else {
            target.at(row, column)
        };
        for j in 0..WIDE {
            x[j].store_up_to(to.wrapping_add(j * V::LANES), lanes_of(j));
        }
    }
    width
}
