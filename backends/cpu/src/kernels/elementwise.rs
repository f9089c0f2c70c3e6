//! Runs a [`Formula`] block by block, so that its intermediates never leave L1. Each intermediate
//! has a *register*: room for one block in the thread's scratch.

use tindra_backend::Result;
use tindra_ir::DType;

use super::convert::{read_floats, write_floats};
use super::formula::Formula;
use super::function::{Function, Source};
use super::int8::load_strip;
use super::walk::{Patch, Walk};
use super::{Call, Kernel, MAX_OPERANDS, Operands, Rows, Scratch};
use crate::simd::{Isa, MAX_LANES, Vector, dispatch};

/// The floats in a block.
const BLOCK: usize = 512;

/// `(inputs..., output)`, of one rank. Inputs broadcast; the output's axes go from outer to inner.
/// The output may lie exactly over an input of its type.
pub struct Elementwise {
    formula: Formula,
    /// Of each operand.
    dtypes: Vec<DType>,
    cost: usize,
}

impl Elementwise {
    pub fn new(formula: Formula, dtypes: Vec<DType>) -> Self {
        Self {
            cost: formula.cost(),
            formula,
            dtypes,
        }
    }

    /// The floats in one register. Padding keeps registers from being a multiple of a page apart.
    fn register_length(operands: Operands<'_>) -> usize {
        operands.last().count().saturating_mul(MAX_LANES).min(BLOCK) + MAX_LANES
    }

    /// Runs one block. There is a register for each input, then one for each instruction.
    #[inline(always)]
    unsafe fn run_block(&self, call: &Call<'_>, walk: &Walk, patch: &Patch, registers: Rows) {
        let rows = patch.rows;
        let columns = patch.columns;
        let inputs = self.dtypes.len() - 1;
        let output = inputs;
        let stride = padded(columns, call.isa);
        let register = |index: usize| Rows {
            start: registers.at(index, 0),
            stride,
        };
        let start = |k: usize| {
            let operand = call.operand(k);
            operand
                .start::<u8>()
                .add(patch.offsets[k] * operand.element_bytes)
        };
        // Contiguous rows of `f32` are used where they lie.
        let is_direct = |k: usize| {
            self.dtypes[k] == DType::F32 && (walk.column_stride(k) == 1 || walk.columns() == 1)
        };
        let direct = |k: usize| Rows {
            start: start(k).cast(),
            stride: walk.row_stride(k),
        };

        // Bring the other inputs into registers.
        let mut sources = [Source::rows(Rows::NONE); MAX_OPERANDS];
        for k in 0..inputs {
            sources[k] = if is_direct(k) {
                Source::rows(direct(k))
            } else {
                let dtype = self.dtypes[k];
                let from = start(k);
                let to = register(k);
                let strides = (walk.row_stride(k), walk.column_stride(k));
                dispatch!(call.isa, stage(dtype, from, strides, to, rows, columns))
            };
        }

        // Run the instructions.
        let last = self.formula.instructions.len() - 1;
        for index in 0..=last {
            let target = if index == last && is_direct(output) {
                direct(output)
            } else {
                register(inputs + index)
            };
            self.formula.apply(
                call.isa,
                index,
                (target, rows, columns),
                |k| sources[k],
                |k| register(inputs + k),
            );
        }

        // Convert the result, unless it has gone straight to the output.
        if !is_direct(output) {
            let dtype = self.dtypes[output];
            let from = register(inputs + last);
            let to = start(output);
            let strides = (walk.row_stride(output), walk.column_stride(output));
            let is_quantized = matches!(
                self.formula.instructions[last].function,
                Function::Quantize(..)
            );
            dispatch!(
                call.isa,
                unstage((dtype, is_quantized), from, to, strides, rows, columns)
            );
        }
    }
}

/// `(inputs [count]..., output [count])`, all contiguous `f32`: a formula of one instruction needs
/// no blocks.
pub struct Flat(pub Formula);

impl Kernel for Flat {
    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.last().count()
    }

    /// # Safety
    /// Each input is contiguous `f32` with the output's length, and the formula is one supported
    /// instruction. The output may lie exactly over an input.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let output = call.operands.last();
        let cost = self.0.instructions[0].function.cost();
        call.for_ranges(output.shape[0], cost, |part, _| {
            let part_of = |start: *mut f32| Rows {
                start: start.add(part.start),
                stride: 0,
            };
            let input = |index: usize| Source::rows(part_of(call.operand(index).start()));
            let block = (part_of(output.start()), 1, part.len());
            self.0.apply(call.isa, 0, block, input, |_| Rows::NONE);
        })
    }
}

impl Kernel for Elementwise {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let registers = self.dtypes.len() - 1 + self.formula.instructions.len();
        Scratch {
            shared: 0,
            per_lane: registers * Self::register_length(operands) * size_of::<f32>(),
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.last().count() * self.formula.instructions.len()
    }

    /// # Safety
    /// The operands have the types in `dtypes`, and each input axis has the output's size or 1. The
    /// formula has only supported instructions, and names no input beyond those. The output may lie
    /// exactly over an input of its type.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let walk = Walk::new(call.operands);
        let columns = walk.columns().min(BLOCK);
        let rows = (BLOCK as u32 / padded(columns, call.isa) as u32) as usize;
        let tiling = walk.tiling(rows, columns);
        let stride = Self::register_length(call.operands);
        let block_cost = tiling.rows * tiling.columns * self.cost;
        call.for_ranges(tiling.count, block_cost, |blocks, lane| {
            let registers = Rows {
                start: call.lane_scratch(lane),
                stride,
            };
            walk.visit(tiling, blocks, |patch| {
                self.run_block(call, &walk, patch, registers)
            });
        })
    }
}

/// Rounds up to whole vectors, without a division.
#[inline(always)]
fn padded(columns: usize, isa: Isa) -> usize {
    (columns + isa.lanes() - 1) & !(isa.lanes() - 1)
}

/// Brings a block that is strided, broadcast or not `f32` into a register.
///
/// # Safety
/// `from` must be readable for the block at these strides. `to` must be writable for its rows, each
/// padded to whole vectors.
#[inline(always)]
unsafe fn stage<V: Vector>(
    dtype: DType,
    from: *const u8,
    (row_stride, column_stride): (usize, usize),
    to: Rows,
    rows: usize,
    columns: usize,
) -> Source {
    // A row that is broadcast is staged once.
    let (rows, to) = if row_stride == 0 {
        (1, Rows { stride: 0, ..to })
    } else {
        (rows, to)
    };
    for row in 0..rows {
        let from = from.add(row * row_stride * (dtype.bits() / 8));
        let to = to.at(row, 0);
        // Only contiguous `f16` has a vector loop, so `done` counts two bytes each.
        let mut done = 0;
        while dtype == DType::F16 && column_stride == 1 && done + V::LANES <= columns {
            V::load_f16(from.cast::<u16>().add(done)).store(to.add(done));
            done += V::LANES;
        }
        let count = if column_stride == 0 {
            1
        } else {
            columns - done
        };
        read_floats(
            dtype,
            from.add(done * 2),
            column_stride,
            to.add(done),
            count,
        );
        if column_stride == 0 {
            V::splat(*to).store(to);
        }
    }
    if column_stride == 0 {
        Source::splats(to)
    } else {
        Source::rows(to)
    }
}

/// Writes a block from a register to an output that is strided or not `f32`.
///
/// # Safety
/// `from` must be readable for the block, and `to` writable for it at these strides.
#[inline(always)]
unsafe fn unstage<V: Vector>(
    (dtype, is_quantized): (DType, bool),
    from: Rows,
    to: *mut u8,
    (row_stride, column_stride): (usize, usize),
    rows: usize,
    columns: usize,
) {
    for row in 0..rows {
        let from = from.at(row, 0);
        let to = to.add(row * row_stride * (dtype.bits() / 8));
        let mut done = 0;
        while dtype == DType::F16 && column_stride == 1 && done + V::LANES <= columns {
            V::load(from.add(done)).store_f16(to.cast::<u16>().add(done));
            done += V::LANES;
        }
        if is_quantized && dtype.bits() == 8 && column_stride == 1 {
            let flip = if dtype == DType::I8 { 0x80 } else { 0 };
            for at in (0..columns).step_by(V::BYTES) {
                let bytes = V::round_to_bytes(load_strip(from.add(at), columns - at), flip)
                    .xor(V::splat_byte(flip));
                bytes.store_bytes_up_to(to.add(at), columns - at);
            }
            continue;
        }
        write_floats(
            dtype,
            from.add(done),
            to.add(done * (dtype.bits() / 8)),
            column_stride,
            columns - done,
        );
    }
}
