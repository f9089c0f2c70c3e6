//! Integer tensors that follow from sizes alone.

use tindra_backend::Result;
use tindra_ir::op::PadMode;
use tindra_ir::{DType, Dim};

use super::convert::write_integers;
use super::{Call, Kernel};

/// `(output)`, contiguous.
pub struct Generate {
    pub dtype: DType,
    pub elements: Elements,
}

pub enum Elements {
    Listed(Vec<Dim>),
    Range {
        start: Dim,
        step: Dim,
    },
    /// The index in an axis of this size that each element of its padded form repeats.
    Padded {
        mode: PadMode,
        size: Dim,
        before: Dim,
    },
}

impl Kernel for Generate {
    /// # Safety
    /// The output is contiguous and of `dtype`. If the elements are listed, it has room for them
    /// all.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let output = call.operand(0);
        let write = |at: usize, value: i64| {
            let to = output.start::<u8>().add(at * output.element_bytes);
            write_integers(self.dtype, &value, to, 1, 1);
        };
        match &self.elements {
            Elements::Listed(dims) => {
                for (at, dim) in dims.iter().enumerate() {
                    write(at, call.sizes.evaluate(dim)?);
                }
                Ok(())
            }
            Elements::Padded { mode, size, before } => {
                let size = call.sizes.evaluate(size)?.max(1);
                let before = call.sizes.evaluate(before)?;
                let source = |index: i64| match mode {
                    _ if (0..size).contains(&index) => index,
                    PadMode::Wrap => index.rem_euclid(size),
                    PadMode::Reflect if size > 1 => {
                        // The indices rise to the last and fall back to 0, over and over.
                        let last = size - 1;
                        last - (index.rem_euclid(2 * last) - last).abs()
                    }
                    _ => index.clamp(0, size - 1),
                };
                call.for_ranges(output.count(), 8, |part, _| {
                    for at in part {
                        write(at, source(at as i64 - before));
                    }
                })
            }
            Elements::Range { start, step } => {
                let start = call.sizes.evaluate(start)?;
                let step = call.sizes.evaluate(step)?;
                call.for_ranges(output.count(), 8, |part, _| {
                    for at in part {
                        write(at, start.wrapping_add(step.wrapping_mul(at as i64)));
                    }
                })
            }
        }
    }
}
