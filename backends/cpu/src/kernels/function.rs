//! Element-wise functions on a block of floats in the cache. Truth is 1 and falsehood 0.

use tindra_ir::op::{BinaryOp, UnaryOp};

use super::Rows;
use crate::simd::{Four, Isa, MAX_LANES, Vector, dispatch, math};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Copy,
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// `b` where `a` is true, and `c` elsewhere.
    Select,
    /// `a` in steps of `b`, rounded, plus `c`, and kept within these bounds. NaN becomes 0.
    Quantize(f32, f32),
    /// `(a - c) * b`.
    Dequantize,
}

/// An operand of a function.
#[derive(Clone, Copy)]
pub struct Source {
    rows: Rows,
    /// All ones, or 0 where each row is one vector that stands for all its columns.
    column_mask: usize,
}

impl Source {
    /// An operand with an element for each row and column.
    pub fn rows(rows: Rows) -> Self {
        Self {
            rows,
            column_mask: usize::MAX,
        }
    }

    /// An operand with one vector of equal lanes for each row.
    pub fn splats(rows: Rows) -> Self {
        Self {
            rows,
            column_mask: 0,
        }
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> *const f32 {
        self.rows.at(row, column & self.column_mask)
    }
}

/// A function's operands and result. The result may be one of the operands.
pub struct FunctionBlock {
    pub sources: [Source; 3],
    pub target: Rows,
    pub rows: usize,
    pub columns: usize,
}

impl Function {
    pub fn is_supported(self) -> bool {
        use {BinaryOp as B, UnaryOp as U};
        match self {
            Self::Copy | Self::Select | Self::Quantize(..) | Self::Dequantize => true,
            Self::Unary(U::Clip { min, max }) => !min.is_nan() && !max.is_nan(),
            Self::Unary(U::Abs | U::Neg | U::Sign | U::Reciprocal | U::Sqrt) => true,
            Self::Unary(U::Floor | U::Ceil | U::Round | U::IsNan | U::Not) => true,
            Self::Unary(U::Exp | U::Expm1 | U::Log | U::Log1p) => true,
            Self::Unary(U::Erf | U::Sin | U::Cos | U::Tanh) => true,
            Self::Unary(U::Relu | U::LeakyRelu { .. } | U::Elu { .. } | U::Softplus) => true,
            Self::Unary(U::Sigmoid | U::HardSigmoid { .. } | U::Silu | U::HardSwish) => true,
            Self::Unary(U::Gelu | U::GeluTanh) => true,
            Self::Unary(U::Tan | U::Atan | U::Asin | U::Acos) => true,
            Self::Unary(U::Sinh | U::Cosh | U::Asinh | U::Acosh | U::Atanh) => true,
            Self::Unary(_) => false,
            Self::Binary(B::Add | B::Sub | B::Mul | B::Div | B::Pow) => true,
            Self::Binary(B::Min | B::Max | B::PRelu | B::And | B::Or | B::Xor) => true,
            Self::Binary(op) => op.is_comparison(),
        }
    }

    /// About how many simple passes it costs.
    pub fn cost(self) -> usize {
        use UnaryOp as U;
        match self {
            Self::Binary(BinaryOp::Pow) => 40,
            Self::Unary(U::Exp | U::Log | U::Erf | U::Sin | U::Cos | U::Tanh) => 3,
            Self::Unary(U::Sigmoid | U::Silu | U::Gelu | U::GeluTanh) => 3,
            Self::Unary(U::Expm1 | U::Log1p | U::Softplus | U::Elu { .. }) => 4,
            Self::Unary(U::Tan | U::Atan | U::Asin | U::Acos | U::Sinh | U::Cosh) => 6,
            Self::Unary(U::Asinh | U::Acosh | U::Atanh) => 8,
            _ => 1,
        }
    }

    /// Computes the function for a block. Panics unless it [is supported](Self::is_supported).
    ///
    /// # Safety
    /// The target must be writable for `rows` by `columns` floats. Each source that the function
    /// reads must be readable for as many, or for one vector in each row if it is
    /// [splats](Source::splats). A source may be exactly the target.
    #[inline]
    pub unsafe fn apply(self, isa: Isa, block: &FunctionBlock) {
        // Not a `match`: clippy crashes when it compares arms that declare functions, as these do.
        if let Self::Unary(op) = self {
            dispatch!(isa, unary(op, block));
        } else {
            dispatch!(isa, combine(self, block));
        }
    }
}

/// Replaces each element of a block by a function of it.
///
/// # Safety
/// `target` must be readable and writable for `rows` by `columns` floats.
pub unsafe fn activate(isa: Isa, op: UnaryOp, target: Rows, rows: usize, columns: usize) {
    let block = FunctionBlock {
        sources: [Source::rows(target); 3],
        target,
        rows,
        columns,
    };
    Function::Unary(op).apply(isa, &block);
}

/// Stores an expression of the first sources' vectors.
macro_rules! map {
    ($block:expr, |$($name:ident),+| $result:expr) => {{
        let FunctionBlock { sources: [$($name,)+ ..], target, rows, columns } = *$block;
        let whole = columns / V::LANES * V::LANES;
        for row in 0..rows {
            for column in (0..whole).step_by(V::LANES) {
                $(let $name = V::load($name.at(row, column));)+
                $result.store(target.at(row, column));
            }
            if whole < columns {
                $(let $name = V::load_first($name.at(row, whole), columns - whole);)+
                $result.store_first(target.at(row, whole), columns - whole);
            }
        }
    }};
}

/// As [`map!`], for a long function of one source. It takes two runs of two vectors at a time.
macro_rules! map_long {
    ($block:expr, |$x:ident| $result:expr) => {{
        let FunctionBlock {
            sources: [source, ..],
            target,
            rows,
            columns,
        } = *$block;
        let whole = if V::INTERLEAVES {
            columns / (2 * V::LANES) * (2 * V::LANES)
        } else {
            0
        };
        let after = |(row, column): (usize, usize)| {
            if column + 2 * V::LANES < whole {
                (row, column + 2 * V::LANES)
            } else {
                (row + 1, 0)
            }
        };
        let mut first = (0, 0);
        while first.0 < rows && whole > 0 {
            // A last run without a partner is paired with itself. That is right even in place,
            // since both are loaded before either is stored.
            let second = if after(first).0 < rows {
                after(first)
            } else {
                first
            };
            let mut $x = Four([V::zero(); 4]);
            for k in 0..4 {
                let (row, column) = if k < 2 { first } else { second };
                $x.0[k] = V::load(source.at(row, column + k % 2 * V::LANES));
            }
            let Four(results) = $result;
            for k in 0..4 {
                let (row, column) = if k < 2 { first } else { second };
                results[k].store(target.at(row, column + k % 2 * V::LANES));
            }
            first = after(second);
        }
        if whole < columns {
            let source = Source {
                rows: source.rows.from(0, whole & source.column_mask),
                ..source
            };
            let rest = &FunctionBlock {
                sources: [source; 3],
                target: target.from(0, whole),
                rows,
                columns: columns - whole,
            };
            map!(rest, |$x| $result);
        }
    }};
}

/// Replaces each element `x` of a block by `x * factor + term`.
///
/// # Safety
/// `target` must be readable and writable for `rows` by `columns` floats.
pub unsafe fn rescale(isa: Isa, factor: f32, term: f32, target: Rows, rows: usize, columns: usize) {
    #[inline(always)]
    unsafe fn by_vectors<V: Vector>(factor: f32, term: f32, block: &FunctionBlock) {
        map!(block, |x| x.mul_add(V::splat(factor), V::splat(term)));
    }
    let block = &FunctionBlock {
        sources: [Source::rows(target); 3],
        target,
        rows,
        columns,
    };
    dispatch!(isa, by_vectors(factor, term, block));
}

#[inline(always)]
unsafe fn unary<V: Vector>(op: UnaryOp, block: &FunctionBlock) {
    let zero = V::zero();
    let one = V::splat(1.0);
    match op {
        UnaryOp::Abs => map!(block, |x| x.abs()),
        UnaryOp::Neg => map!(block, |x| x.negate()),
        UnaryOp::Sign => map!(block, |x| zero
            .less(x.abs())
            .select(one.or(x.and(V::splat(-0.0))), x)),
        UnaryOp::Relu => map!(block, |x| x.at_least(zero)),
        UnaryOp::Reciprocal => map!(block, |x| one / x),
        UnaryOp::Sqrt => map!(block, |x| x.sqrt()),
        UnaryOp::Exp => map_long!(block, |x| math::exp(x)),
        UnaryOp::Log => map!(block, |x| math::log(x)),
        UnaryOp::Expm1 => map!(block, |x| math::expm1(x)),
        UnaryOp::Log1p => map!(block, |x| math::log1p(x)),
        UnaryOp::Softplus => map!(block, |x| x.at_least(zero)
            + math::log1p(math::exp(x.abs().negate()))),
        UnaryOp::Elu { alpha } => map!(block, |x| x
            .less(zero)
            .select(math::expm1(x) * V::splat(alpha), x)),
        UnaryOp::Erf => map_long!(block, |x| math::erf(x)),
        UnaryOp::Sin => map!(block, |x| mend_large_angles(math::sin(x), x, f32::sin)),
        UnaryOp::Cos => map!(block, |x| mend_large_angles(math::cos(x), x, f32::cos)),
        UnaryOp::Tan => map!(block, |x| mend_large_angles(
            math::sin(x) / math::cos(x),
            x,
            f32::tan
        )),
        UnaryOp::Atan => map!(block, |x| math::atan(x)),
        UnaryOp::Asin => map!(block, |x| math::atan(x / ((one - x) * (one + x)).sqrt())),
        UnaryOp::Acos => map!(block, |x| math::atan(((one - x) / (one + x)).sqrt())
            * V::splat(2.0)),
        UnaryOp::Sinh => map!(block, |x| math::sinh_and_cosh(x).0),
        UnaryOp::Cosh => map!(block, |x| math::sinh_and_cosh(x).1),
        UnaryOp::Asinh => map!(block, |x| math::asinh(x)),
        UnaryOp::Acosh => map!(block, |x| math::acosh(x)),
        UnaryOp::Atanh => map!(block, |x| (math::log1p(x) - math::log1p(x.negate()))
            * V::splat(0.5)),
        UnaryOp::Tanh => map_long!(block, |x| math::tanh(x)),
        UnaryOp::Sigmoid => map_long!(block, |x| math::sigmoid(x)),
        UnaryOp::Silu => map_long!(block, |x| math::times_sigmoid(x, x)),
        UnaryOp::Gelu => map_long!(block, |x| math::gelu(x)),
        UnaryOp::GeluTanh => map_long!(block, |x| math::gelu_tanh(x)),
        UnaryOp::HardSwish => map!(block, |x| x * hard_sigmoid(x, 1.0 / 6.0, 0.5)),
        UnaryOp::HardSigmoid { alpha, beta } => map!(block, |x| hard_sigmoid(x, alpha, beta)),
        UnaryOp::LeakyRelu { alpha } => {
            map!(block, |x| x.less(zero).select(x * V::splat(alpha), x))
        }
        UnaryOp::Clip { min, max } => {
            map!(block, |x| x.at_least(V::splat(min)).at_most(V::splat(max)))
        }
        UnaryOp::Floor => map!(block, |x| x.floor()),
        UnaryOp::Ceil => map!(block, |x| x.negate().floor().negate()),
        UnaryOp::Round => map!(block, |x| x.round()),
        UnaryOp::IsNan => map!(block, |x| x.equal(x).select(zero, one)),
        UnaryOp::Not => map!(block, |x| one - x),
        other => unreachable!("lowering leaves {other:?} to the interpreter"),
    }
}

/// Computes any function that is not a unary operator.
#[inline(always)]
unsafe fn combine<V: Vector>(function: Function, block: &FunctionBlock) {
    let zero = V::zero();
    let one = V::splat(1.0);
    match function {
        Function::Copy => map!(block, |a| a),
        Function::Select => map!(block, |a, b, c| a.equal(zero).select(c, b)),
        Function::Quantize(low, high) => map!(block, |a, b, c| {
            let steps = (a / b).round() + c;
            steps
                .and(steps.equal(steps))
                .at_least(V::splat(low))
                .at_most(V::splat(high))
        }),
        Function::Dequantize => map!(block, |a, b, c| (a - c) * b),
        Function::Binary(BinaryOp::Add) => map!(block, |a, b| a + b),
        Function::Binary(BinaryOp::Sub) => map!(block, |a, b| a - b),
        Function::Binary(BinaryOp::Mul | BinaryOp::And) => map!(block, |a, b| a * b),
        Function::Binary(BinaryOp::Div) => map!(block, |a, b| a / b),
        Function::Binary(BinaryOp::Pow) => {
            map!(block, |a, b| V::load(
                powers(a.to_array(), &b.to_array()[..V::LANES]).as_ptr()
            ))
        }
        Function::Binary(BinaryOp::Min) => map!(block, |a, b| a.minimum(b)),
        Function::Binary(BinaryOp::Max | BinaryOp::Or) => map!(block, |a, b| a.maximum(b)),
        Function::Binary(BinaryOp::Xor) => map!(block, |a, b| (a - b).abs()),
        Function::Binary(BinaryOp::PRelu) => map!(block, |a, b| a.less(zero).select(a * b, a)),
        Function::Binary(BinaryOp::Equal) => map!(block, |a, b| a.equal(b).and(one)),
        Function::Binary(BinaryOp::Less) => map!(block, |a, b| a.less(b).and(one)),
        Function::Binary(BinaryOp::LessOrEqual) => map!(block, |a, b| a.less_or_equal(b).and(one)),
        Function::Binary(BinaryOp::Greater) => map!(block, |a, b| b.less(a).and(one)),
        Function::Binary(BinaryOp::GreaterOrEqual) => {
            map!(block, |a, b| b.less_or_equal(a).and(one))
        }
        other => unreachable!("lowering leaves {other:?} to the interpreter"),
    }
}

#[inline(always)]
fn hard_sigmoid<V: Vector>(x: V, alpha: f32, beta: f32) -> V {
    x.mul_add(x.all(alpha), x.all(beta))
        .at_least(x.all(0.0))
        .at_most(x.all(1.0))
}

#[inline(never)]
fn powers(mut bases: [f32; MAX_LANES], exponents: &[f32]) -> [f32; MAX_LANES] {
    for (base, &exponent) in bases.iter_mut().zip(exponents) {
        *base = base.powf(exponent);
    }
    bases
}

/// Recomputes the lanes whose angle is too large for the polynomial.
#[inline(always)]
unsafe fn mend_large_angles<V: Vector>(result: V, angle: V, exact: fn(f32) -> f32) -> V {
    let is_large = V::splat(math::LARGEST_ANGLE).less(angle.abs());
    if is_large.and(V::splat(1.0)).sum() == 0.0 {
        return result;
    }
    is_large.select(V::load(angle.to_array().map(exact).as_ptr()), result)
}
