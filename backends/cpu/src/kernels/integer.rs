//! Element-wise arithmetic on integers, as masks, positions and indices need it. All widths go
//! through `i64`.

use std::sync::atomic::{AtomicBool, Ordering};

use tindra_backend::{Error, Result};
use tindra_ir::DType;
use tindra_ir::op::{BinaryOp, UnaryOp};

use super::convert::{read_integers, write_integers};
use super::function::Function;
use super::walk::{Patch, Walk};
use super::{Call, Kernel, Operands};

/// The elements that are converted and computed at once.
const BLOCK: usize = 128;

/// `(inputs..., output)`, of one rank. Inputs broadcast; the output's axes go from outer to inner.
pub struct Integer {
    pub function: Function,
    /// Of each operand.
    pub dtypes: Vec<DType>,
}

impl Integer {
    pub fn supports(function: Function) -> bool {
        apply(function, &mut [], &[], &[]).is_some()
    }

    /// Computes one block, and says whether all its results were defined.
    #[inline(always)]
    unsafe fn run_block(
        &self,
        call: &Call<'_>,
        walk: &Walk,
        patch: &Patch,
        registers: &mut [[i64; BLOCK]; 3],
    ) -> bool {
        let inputs = self.dtypes.len() - 1;
        let output = inputs;
        let count = patch.rows * patch.columns;
        let row_start = |index: usize, row: usize| {
            let operand = call.operand(index);
            let offset = patch.offsets[index] + row * walk.row_stride(index);
            operand.start::<u8>().add(offset * operand.element_bytes)
        };

        // Widen each input into its register.
        for (input, register) in registers.iter_mut().enumerate().take(inputs) {
            let stride = walk.column_stride(input);
            for (row, to) in register[..count].chunks_mut(patch.columns).enumerate() {
                let from = row_start(input, row);
                read_integers(self.dtypes[input], from, stride, to.as_mut_ptr(), to.len());
            }
        }

        let [a, b, c] = registers;
        let outcome = apply(self.function, &mut a[..count], &b[..count], &c[..count]);

        // Narrow the results into the output.
        let stride = walk.column_stride(output);
        for (row, from) in a[..count].chunks(patch.columns).enumerate() {
            let to = row_start(output, row);
            write_integers(self.dtypes[output], from.as_ptr(), to, stride, from.len());
        }
        outcome == Some(true)
    }
}

/// Replaces `a` by the results, and says whether all were defined. `None` if the function is not
/// supported.
fn apply(function: Function, a: &mut [i64], b: &[i64], c: &[i64]) -> Option<bool> {
    macro_rules! map {
        (|$x:ident, $y:pat_param| $result:expr) => {
            for (slot, &$y) in a.iter_mut().zip(b) {
                let $x = *slot;
                *slot = i64::from($result);
            }
        };
    }
    match function {
        Function::Binary(BinaryOp::Div | BinaryOp::Mod | BinaryOp::Fmod) if b.contains(&0) => {
            return Some(false);
        }
        Function::Copy => {}
        Function::Select => {
            for (a, (&b, &c)) in a.iter_mut().zip(b.iter().zip(c)) {
                *a = if *a != 0 { b } else { c };
            }
        }
        Function::Unary(UnaryOp::Neg) => map!(|x, _| x.wrapping_neg()),
        Function::Unary(UnaryOp::Abs) => map!(|x, _| x.wrapping_abs()),
        Function::Unary(UnaryOp::Sign) => map!(|x, _| x.signum()),
        Function::Unary(UnaryOp::Relu) => map!(|x, _| x.max(0)),
        Function::Binary(BinaryOp::Add) => map!(|x, y| x.wrapping_add(y)),
        Function::Binary(BinaryOp::Sub) => map!(|x, y| x.wrapping_sub(y)),
        Function::Binary(BinaryOp::Mul) => map!(|x, y| x.wrapping_mul(y)),
        Function::Binary(BinaryOp::Div) => map!(|x, y| x.wrapping_div(y)),
        Function::Binary(BinaryOp::Fmod) => map!(|x, y| x.wrapping_rem(y)),
        Function::Binary(BinaryOp::Mod) => map!(|x, y| match x.wrapping_rem(y) {
            rest if rest != 0 && (rest < 0) != (y < 0) => rest + y,
            rest => rest,
        }),
        Function::Binary(BinaryOp::Min) => map!(|x, y| x.min(y)),
        Function::Binary(BinaryOp::Max) => map!(|x, y| x.max(y)),
        Function::Binary(BinaryOp::And) => map!(|x, y| x & y),
        Function::Binary(BinaryOp::Or) => map!(|x, y| x | y),
        Function::Binary(BinaryOp::Xor) => map!(|x, y| x ^ y),
        Function::Binary(BinaryOp::Equal) => map!(|x, y| x == y),
        Function::Binary(BinaryOp::Less) => map!(|x, y| x < y),
        Function::Binary(BinaryOp::LessOrEqual) => map!(|x, y| x <= y),
        Function::Binary(BinaryOp::Greater) => map!(|x, y| x > y),
        Function::Binary(BinaryOp::GreaterOrEqual) => map!(|x, y| x >= y),
        _ => return None,
    }
    Some(true)
}

impl Kernel for Integer {
    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.last().count()
    }

    /// # Safety
    /// There are at most three inputs. The operands have the integer types in `dtypes`, and each
    /// input axis has the output's size or 1.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let walk = Walk::new(call.operands);
        let columns = walk.columns().min(BLOCK);
        let tiling = walk.tiling(BLOCK / columns, columns);
        let divided_by_zero = AtomicBool::new(false);
        let block_cost = 4 * tiling.rows * tiling.columns;
        call.for_ranges(tiling.count, block_cost, |blocks, _| {
            let mut registers = [[0i64; BLOCK]; 3];
            walk.visit(tiling, blocks, |patch| {
                if !self.run_block(call, &walk, patch, &mut registers) {
                    divided_by_zero.store(true, Ordering::Relaxed);
                }
            });
        })?;
        if divided_by_zero.into_inner() {
            Err(Error::invalid("integer division by zero"))
        } else {
            Ok(())
        }
    }
}
