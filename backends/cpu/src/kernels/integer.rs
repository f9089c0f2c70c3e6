//! Element-wise arithmetic on integers, as masks, positions and indices need it. All widths go
//! through `i64`.

use std::sync::atomic::{AtomicBool, Ordering};

use tindra_backend::{Error, Result};
use tindra_ir::DType;
use tindra_ir::op::{BinaryOp, UnaryOp};

use super::convert::{read_integers, write_integers};
use super::function::Function;
use super::walk::Walk;
use super::{Call, Kernel, Operands};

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
}

/// Replaces `a` by the results, and says whether all were defined. `None` if the function is not
/// supported.
fn apply(function: Function, a: &mut [i64], b: &[i64], c: &[i64]) -> Option<bool> {
    macro_rules! map {
        (|$x:ident, $y:pat_param| $result:expr) => {
            a.iter_mut().zip(b).for_each(|(slot, &$y)| {
                let $x = *slot;
                *slot = i64::from($result);
            })
        };
    }
    match function {
        Function::Binary(BinaryOp::Div | BinaryOp::Mod | BinaryOp::Fmod) if b.contains(&0) => {
            return Some(false);
        }
        Function::Copy => {}
        Function::Select => a
            .iter_mut()
            .zip(b.iter().zip(c))
            .for_each(|(a, (&b, &c))| *a = if *a != 0 { b } else { c }),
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

    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let walk = Walk::new(call.operands);
        let columns = walk.columns().min(BLOCK);
        let tiling = walk.tiling(BLOCK / columns, columns);
        let inputs = self.dtypes.len() - 1;
        let divided_by_zero = AtomicBool::new(false);
        call.for_ranges(
            tiling.count,
            4 * tiling.rows * tiling.columns,
            |blocks, _| {
                let mut registers = [[0i64; BLOCK]; 3];
                walk.visit(tiling, blocks, |patch| {
                    let start = |k: usize, row: usize| {
                        let operand = call.operand(k);
                        operand.start::<u8>().add(
                            (patch.offsets[k] + row * walk.row_stride(k)) * operand.element_bytes,
                        )
                    };
                    for (k, register) in registers.iter_mut().enumerate().take(inputs) {
                        for (row, to) in register
                            .chunks_mut(patch.columns)
                            .enumerate()
                            .take(patch.rows)
                        {
                            read_integers(
                                self.dtypes[k],
                                start(k, row),
                                walk.column_stride(k),
                                to.as_mut_ptr(),
                                to.len(),
                            );
                        }
                    }
                    let [a, b, c] = &mut registers;
                    let count = patch.rows * patch.columns;
                    if apply(self.function, &mut a[..count], &b[..count], &c[..count]) != Some(true)
                    {
                        divided_by_zero.store(true, Ordering::Relaxed);
                    }
                    for (row, from) in a[..count].chunks(patch.columns).enumerate() {
                        let stride = walk.column_stride(inputs);
                        write_integers(
                            self.dtypes[inputs],
                            from.as_ptr(),
                            start(inputs, row),
                            stride,
                            from.len(),
                        );
                    }
                });
            },
        )?;
        if divided_by_zero.into_inner() {
            Err(Error::invalid("integer division by zero"))
        } else {
            Ok(())
        }
    }
}
