//! Element-wise operators that `f32` is not exact enough for. Integers of all widths go through
//! `i64`, and everything else through `f64`. Pure logic stays in `bool`.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use tindra_backend::{Error, Result};
use tindra_interpreter::shared::{binary_float, binary_int, unary_float};
use tindra_ir::DType;
use tindra_ir::op::{BinaryOp, UnaryOp};

use super::convert::{
    read_doubles, read_integers, read_truths, write_doubles, write_integers, write_truths,
};
use super::function::Function;
use super::number::Number;
use super::walk::{Patch, Walk, WalkTiling};
use super::{Call, Kernel, Operands};
use crate::simd::{Vector, dispatch};

/// The elements that are converted and computed at once.
const BLOCK: usize = 256;
/// Those that are computed at once if no operand needs a register.
const DIRECT_BLOCK: usize = 2048;

/// The type that elements are computed in.
pub trait Register: Copy + Default + Send + Sync + 'static {
    /// The type whose elements need no conversion.
    const DTYPE: DType;
    /// Each requires what the function of [`convert`](super::convert) does.
    const READ: unsafe fn(DType, *const u8, usize, *mut Self, usize);
    const WRITE: unsafe fn(DType, *const Self, *mut u8, usize, usize);

    /// Writes the function of the operands to `y`, and says whether all results were defined.
    /// `None` if the function is not supported.
    fn apply(function: Function, operands: [&[Self]; 3], y: &mut [Self]) -> Option<bool>;
}

/// `(inputs..., output)`, of one rank. Inputs broadcast; the output's axes go from outer to inner.
pub struct Scalars<T> {
    function: Function,
    /// Of each operand.
    dtypes: Vec<DType>,
    register: PhantomData<T>,
}

impl<T: Register> Scalars<T> {
    pub fn new(function: Function, dtypes: Vec<DType>) -> Self {
        Self {
            function,
            dtypes,
            register: PhantomData,
        }
    }

    pub fn supports(function: Function) -> bool {
        T::apply(function, [&[]; 3], &mut []).is_some()
    }

    /// About how many simple passes one element costs.
    fn cost(&self) -> usize {
        use {BinaryOp as B, UnaryOp as U};
        match self.function {
            Function::Binary(B::Pow | B::Mod | B::Fmod) => 40,
            Function::Binary(B::Div) => 12,
            Function::Unary(U::Neg | U::Abs | U::Relu) => 3,
            Function::Unary(_) => 30,
            _ => 3,
        }
    }

    /// Computes one block, and says whether all its results were defined.
    #[inline(always)]
    unsafe fn run_block(
        &self,
        call: &Call<'_>,
        walk: &Walk,
        patch: &Patch,
        registers: &mut [[T; BLOCK]; 4],
    ) -> bool {
        let output = self.dtypes.len() - 1;
        let count = patch.rows * patch.columns;
        let row_start = |index: usize, row: usize| {
            let operand = call.operand(index);
            let offset = patch.offsets[index] + row * walk.row_stride(index);
            operand.start::<u8>().add(offset * operand.element_bytes)
        };
        // One contiguous row of the register's type is used where it lies.
        let is_direct = |index: usize| {
            patch.rows == 1 && self.dtypes[index] == T::DTYPE && walk.column_stride(index) == 1
        };

        // Widen each other input into its register.
        let [results, sources @ ..] = registers;
        let mut inputs: [&[T]; 3] = [&[]; 3];
        for (input, register) in sources.iter_mut().enumerate().take(output) {
            if is_direct(input) {
                inputs[input] = std::slice::from_raw_parts(row_start(input, 0).cast(), count);
                continue;
            }
            let stride = walk.column_stride(input);
            for (row, to) in register[..count].chunks_mut(patch.columns).enumerate() {
                let from = row_start(input, row);
                let distinct = if stride == 0 { 1 } else { to.len() };
                (T::READ)(self.dtypes[input], from, stride, to.as_mut_ptr(), distinct);
                let first = to[0];
                to[distinct..].fill(first);
            }
            inputs[input] = &register[..count];
        }

        let y = if is_direct(output) {
            std::slice::from_raw_parts_mut(row_start(output, 0).cast(), count)
        } else {
            &mut results[..count]
        };
        let is_defined = T::apply(self.function, inputs, y) == Some(true);
        if is_direct(output) {
            return is_defined;
        }

        // Narrow the results into the output.
        let stride = walk.column_stride(output);
        for (row, from) in results[..count].chunks(patch.columns).enumerate() {
            let to = row_start(output, row);
            (T::WRITE)(self.dtypes[output], from.as_ptr(), to, stride, from.len());
        }
        is_defined
    }
}

/// Computes some blocks, and says whether all results were defined. `V` only chooses the
/// instructions that the compiler may use.
#[inline(always)]
unsafe fn run_blocks<V: Vector, T: Register>(
    kernel: &Scalars<T>,
    call: &Call<'_>,
    (walk, tiling): (&Walk, WalkTiling),
    blocks: Range<usize>,
) -> bool {
    let _ = V::LANES;
    let mut registers = [[T::default(); BLOCK]; 4];
    let mut is_defined = true;
    walk.visit(
        tiling,
        blocks,
        #[inline(always)]
        |patch| is_defined &= kernel.run_block(call, walk, patch, &mut registers),
    );
    is_defined
}

#[inline(always)]
fn map<T: Copy>([a, ..]: [&[T]; 3], y: &mut [T], mut function: impl FnMut(T) -> T) {
    for (y, &a) in y.iter_mut().zip(a) {
        *y = function(a);
    }
}

#[inline(always)]
fn zip<T: Copy>([a, b, _]: [&[T]; 3], y: &mut [T], mut function: impl FnMut(T, T) -> T) {
    for (y, (&a, &b)) in y.iter_mut().zip(a.iter().zip(b)) {
        *y = function(a, b);
    }
}

/// Computes a function that integers and floats have in common. Returns false for any other.
#[inline(always)]
fn apply_common<T: Number>(function: Function, x: [&[T]; 3], y: &mut [T]) -> bool {
    let zero = T::default();
    let truth = |holds: bool| if holds { T::ONE } else { zero };
    match function {
        Function::Copy => y.copy_from_slice(x[0]),
        Function::Select => {
            for (y, (&condition, (&b, &c))) in
                y.iter_mut().zip(x[0].iter().zip(x[1].iter().zip(x[2])))
            {
                *y = if condition != zero { b } else { c };
            }
        }
        Function::Unary(UnaryOp::Relu) => map(x, y, |a| a.greater(zero)),
        Function::Binary(BinaryOp::Add) => zip(x, y, T::plus),
        Function::Binary(BinaryOp::Sub) => zip(x, y, T::minus),
        Function::Binary(BinaryOp::Mul) => zip(x, y, T::times),
        Function::Binary(BinaryOp::Min) => zip(x, y, T::lesser),
        Function::Binary(BinaryOp::Max) => zip(x, y, T::greater),
        Function::Binary(BinaryOp::Equal) => zip(x, y, |a, b| truth(a == b)),
        Function::Binary(BinaryOp::Less) => zip(x, y, |a, b| truth(a < b)),
        Function::Binary(BinaryOp::LessOrEqual) => zip(x, y, |a, b| truth(a <= b)),
        Function::Binary(BinaryOp::Greater) => zip(x, y, |a, b| truth(a > b)),
        Function::Binary(BinaryOp::GreaterOrEqual) => zip(x, y, |a, b| truth(a >= b)),
        _ => return false,
    }
    true
}

impl Register for i64 {
    const DTYPE: DType = DType::I64;
    const READ: unsafe fn(DType, *const u8, usize, *mut Self, usize) = read_integers;
    const WRITE: unsafe fn(DType, *const Self, *mut u8, usize, usize) = write_integers;

    #[inline(always)]
    fn apply(function: Function, x: [&[Self]; 3], y: &mut [Self]) -> Option<bool> {
        use BinaryOp as B;
        let mut is_defined = true;
        let shift = |bits: i64| u32::try_from(bits).unwrap_or(u32::MAX);
        match function {
            _ if apply_common(function, x, y) => {}
            Function::Binary(B::Div | B::Mod | B::Fmod) if x[1].contains(&0) => return Some(false),
            Function::Unary(UnaryOp::Neg) => map(x, y, i64::wrapping_neg),
            Function::Unary(UnaryOp::Abs) => map(x, y, i64::wrapping_abs),
            Function::Unary(UnaryOp::Sign) => map(x, y, i64::signum),
            Function::Binary(B::Div) => zip(x, y, i64::wrapping_div),
            Function::Binary(B::Fmod) => zip(x, y, i64::wrapping_rem),
            Function::Binary(B::Mod) => zip(x, y, |a, b| match a.wrapping_rem(b) {
                rest if rest != 0 && (rest < 0) != (b < 0) => rest + b,
                rest => rest,
            }),
            Function::Binary(B::And) => zip(x, y, |a, b| a & b),
            Function::Binary(B::Or) => zip(x, y, |a, b| a | b),
            Function::Binary(B::Xor) => zip(x, y, |a, b| a ^ b),
            Function::Binary(B::ShiftLeft) => zip(x, y, |a, b| a.unbounded_shl(shift(b))),
            Function::Binary(B::ShiftRight) => zip(x, y, |a, b| a.unbounded_shr(shift(b))),
            Function::Binary(op @ (B::Pow | B::PRelu)) => zip(x, y, |a, b| {
                let result = binary_int(op, a.into(), b.into());
                is_defined &= result.is_ok();
                result.unwrap_or(0) as i64
            }),
            _ => return None,
        }
        Some(is_defined)
    }
}

impl Register for f64 {
    const DTYPE: DType = DType::F64;
    const READ: unsafe fn(DType, *const u8, usize, *mut Self, usize) = read_doubles;
    const WRITE: unsafe fn(DType, *const Self, *mut u8, usize, usize) = write_doubles;

    #[inline(always)]
    fn apply(function: Function, x: [&[Self]; 3], y: &mut [Self]) -> Option<bool> {
        match function {
            _ if apply_common(function, x, y) => {}
            Function::Unary(UnaryOp::Neg) => map(x, y, |a| -a),
            Function::Unary(UnaryOp::Abs) => map(x, y, f64::abs),
            Function::Unary(UnaryOp::Sqrt) => map(x, y, f64::sqrt),
            Function::Unary(UnaryOp::Reciprocal) => map(x, y, f64::recip),
            Function::Unary(UnaryOp::Exp) => map(x, y, f64::exp),
            Function::Unary(UnaryOp::Log) => map(x, y, f64::ln),
            Function::Unary(UnaryOp::Sin) => map(x, y, f64::sin),
            Function::Unary(UnaryOp::Cos) => map(x, y, f64::cos),
            Function::Unary(UnaryOp::Tanh) => map(x, y, tanh),
            Function::Binary(BinaryOp::Div) => zip(x, y, |a, b| a / b),
            // The others spend their time in the mathematics library in any case.
            Function::Unary(op) if unary_float(op, 1.0).is_ok() => {
                map(x, y, |a| unary_float(op, a).unwrap_or(f64::NAN));
            }
            Function::Binary(op) if binary_float(op, 1.0, 1.0).is_ok() => {
                zip(x, y, |a, b| binary_float(op, a, b).unwrap_or(f64::NAN));
            }
            _ => return None,
        }
        Some(true)
    }
}

/// Away from zero nothing cancels, and an exponential takes a third of the library's time.
fn tanh(x: f64) -> f64 {
    if x.abs() > 0.25 {
        (1.0 - 2.0 / ((2.0 * x.abs()).exp() + 1.0)).copysign(x)
    } else {
        x.tanh()
    }
}

impl Register for bool {
    const DTYPE: DType = DType::Bool;
    const READ: unsafe fn(DType, *const u8, usize, *mut Self, usize) = read_truths;
    const WRITE: unsafe fn(DType, *const Self, *mut u8, usize, usize) = write_truths;

    #[inline(always)]
    fn apply(function: Function, x: [&[Self]; 3], y: &mut [Self]) -> Option<bool> {
        match function {
            Function::Unary(UnaryOp::Not) => map(x, y, |a| !a),
            Function::Binary(BinaryOp::And) => zip(x, y, |a, b| a & b),
            Function::Binary(BinaryOp::Or) => zip(x, y, |a, b| a | b),
            Function::Binary(BinaryOp::Xor) => zip(x, y, |a, b| a ^ b),
            _ => return None,
        }
        Some(true)
    }
}

impl<T: Register> Kernel for Scalars<T> {
    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.last().count()
    }

    /// # Safety
    /// There are at most three inputs, and the output overlaps none. The operands have the types in
    /// `dtypes`, which the register can read and write. Each input axis has the output's size or 1.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let walk = Walk::new(call.operands);
        let is_direct = |(k, &dtype): (usize, _)| dtype == T::DTYPE && walk.column_stride(k) == 1;
        let are_direct = self.dtypes.iter().enumerate().all(is_direct);
        let widest = if are_direct { DIRECT_BLOCK } else { BLOCK };
        let columns = walk.columns().min(widest);
        let tiling = walk.tiling((BLOCK / columns).max(1), columns);
        let divided_by_zero = AtomicBool::new(false);
        let block_cost = self.cost() * tiling.rows * tiling.columns + 16 * tiling.rows;
        call.for_ranges(tiling.count, block_cost, |blocks, _| {
            let walk = (&walk, tiling);
            if !dispatch!(call.isa, run_blocks::<T>(self, call, walk, blocks)) {
                divided_by_zero.store(true, Ordering::Relaxed);
            }
        })?;
        if divided_by_zero.into_inner() {
            Err(Error::invalid("integer division by zero"))
        } else {
            Ok(())
        }
    }
}
