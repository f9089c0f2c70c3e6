//! The operator cases. Sizes are mostly odd, so that they leave a remainder for any tile or vector
//! width.

use tindra_ir::DType::{self, BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
use tindra_ir::op::{
    Attention, BinaryOp, Cast, Conv, MatMul, Norm, Padding, Pool, PoolOp, Reduce, ReduceOp,
};
use tindra_ir::op::{UnaryOp, Window};
use tindra_ir::{Builder, Op, Result, ValueId};

use super::recipe::Numbers::{Any, Awkward, Positive, Whole};
use super::recipe::{Operand, Recipe, all_results, input, ints, sizes, weights};

pub(super) const FLOATS: &[DType] = &[F32, F64, F16, BF16];
const SIGNED: &[DType] = &[F32, F64, F16, BF16, I64, I32, I16, I8];
const INTEGERS: &[DType] = &[I64, I32, I16, I8, U64, U32, U16, U8];
const NUMBERS: &[DType] = &[F32, F64, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8];
/// Every float, and the integers of 32 bits or more.
pub(super) const WIDE: &[DType] = &[F32, F64, F16, BF16, I64, I32];
/// One type of each width, for operators that only move elements.
pub(super) const WIDTHS: &[DType] = &[F32, I64, F16, U8, Bool];

#[derive(Default)]
pub(super) struct Catalogue(Vec<Recipe>);

impl Catalogue {
    /// Adds the cases `operator::dtype::variant` for a graph of one node.
    pub(super) fn add(
        &mut self,
        op: Op,
        variant: &str,
        dtypes: &[DType],
        operands: impl Into<Vec<Operand>>,
    ) {
        self.add_graph(
            op.clone().name(),
            variant,
            dtypes,
            operands,
            move |builder, operands| all_results(builder, op.clone(), operands),
        );
    }

    /// As [`Self::add`], for a graph that `build` makes from the operands.
    pub(super) fn add_graph(
        &mut self,
        operator: &str,
        variant: &str,
        dtypes: &[DType],
        operands: impl Into<Vec<Operand>>,
        build: impl Fn(&mut Builder, &[ValueId]) -> Result<Vec<ValueId>> + Send + Sync + 'static,
    ) {
        let operator = operator.to_owned();
        let variant = variant.to_owned();
        let build = Box::new(build);
        self.0.push(Recipe {
            operator,
            variant,
            dtypes: dtypes.to_vec(),
            build,
            operands: operands.into(),
        });
    }
}

pub(super) fn all() -> Vec<Recipe> {
    let mut catalogue = Catalogue::default();
    for part in [
        unary,
        binary,
        conversions,
        movement,
        reductions,
        products,
        windows,
        normalisations,
    ] {
        part(&mut catalogue);
    }
    super::rarer::add_to(&mut catalogue);
    super::composite::add_to(&mut catalogue);
    catalogue.0
}

fn unary(all: &mut Catalogue) {
    use UnaryOp::*;
    let with_attributes = [
        HardSigmoid {
            alpha: 0.3,
            beta: 0.4,
        },
        LeakyRelu { alpha: 0.1 },
        Clip {
            min: -0.5,
            max: 1.0,
        },
    ];
    let smooth = [
        Exp, Erf, Sin, Cos, Tanh, Sigmoid, Silu, Gelu, GeluTanh, HardSwish, Floor, Ceil, Round,
        IsNan,
    ];
    let families: [(&[UnaryOp], _, _); 4] = [
        (&[Abs, Neg, Sign, Relu], SIGNED, Any),
        (&[Reciprocal, Sqrt, Log], FLOATS, Positive),
        (&smooth, FLOATS, Any),
        (&with_attributes, FLOATS, Any),
    ];
    for (ops, dtypes, numbers) in families {
        for &op in ops {
            all.add(Op::Unary(op), "plain", dtypes, [input("n 7").with(numbers)]);
            // At minus infinity these multiply infinity by zero, and correct formulas disagree on
            // the result.
            if !matches!(op, Silu | Gelu | GeluTanh | HardSwish) {
                let operands = [input("n 7").with(Awkward)];
                all.add(Op::Unary(op), "awkward", &[F32], operands);
            }
        }
    }
    all.add(Op::Unary(Not), "plain", &[Bool], [input("n 7")]);
}

fn binary(all: &mut Catalogue) {
    use BinaryOp::*;
    let families: [(&[BinaryOp], _, _, _); 6] = [
        (
            &[
                Add,
                Sub,
                Mul,
                Min,
                Max,
                Equal,
                Less,
                LessOrEqual,
                Greater,
                GreaterOrEqual,
            ],
            NUMBERS,
            Any,
            Any,
        ),
        (&[Div, Fmod], NUMBERS, Any, Positive),
        (&[Mod], INTEGERS, Any, Positive),
        (&[Pow], WIDE, Positive, Positive),
        (&[PRelu], FLOATS, Any, Any),
        (&[And, Or, Xor], &[Bool, I64, I32, U8], Any, Any),
    ];
    for (ops, dtypes, left, right) in families {
        for &op in ops {
            let mut add = |variant, dtypes, a: Operand, b: Operand| {
                let operands = [a.with(left), b.with(right)];
                all.add(Op::Binary(op), variant, dtypes, operands);
            };
            add("plain", dtypes, input("n 7"), input("n 7"));
            add("broadcast", &dtypes[..1], input("3 1 5"), input("n 1"));
            add("weights", &dtypes[..1], input("n 7"), weights("7"));
            add("scalar", &dtypes[..1], weights(""), input("n 7"));
        }
    }
    for op in [Add, Mul, Div, Min, Max, Equal, Less] {
        let operands = [input("n 1 10").with(Awkward), input("10 1").with(Awkward)];
        all.add(Op::Binary(op), "awkward", &[F32], operands);
    }
    let operands = [input("n 7").of(Bool), input("n 7"), input("n 7")];
    all.add(Op::Where, "plain", WIDTHS, operands);
    let operands = [input("n 1").of(Bool), input("3 1 5"), weights("")];
    all.add(Op::Where, "broadcast", &[F32], operands);
}

fn conversions(all: &mut Catalogue) {
    for to in [F32, F64, F16, BF16, I64, I32, I8, U8, Bool] {
        let from: Vec<_> = [F32, F16, I64, I32, U8, Bool]
            .into_iter()
            .filter(|&from| from != to)
            .collect();
        let operands = [input("n 7")];
        all.add(Op::Cast(Cast::to(to)), &format!("to_{to}"), &from, operands);
    }
    all.add(Op::DynamicQuantize, "plain", &[F32], [input("n 37")]);
}

fn movement(all: &mut Catalogue) {
    let indices = |shape, bound: i64| input(shape).of(I64).with(Whole(-bound, bound));
    all.add(Op::Identity, "plain", WIDTHS, [input("n 7")]);
    all.add(Op::Shape, "plain", &[F32], [input("n 7")]);
    let operands = [input("n 6"), sizes("2 n 3")];
    all.add(
        Op::Reshape { zero_copies: false },
        "plain",
        WIDTHS,
        operands,
    );
    all.add(Op::Flatten { axis: 2 }, "plain", WIDTHS, [input("n 2 3 5")]);
    all.add(Op::Squeeze, "plain", WIDTHS, [input("n 1 5"), ints(&[1])]);
    let operands = [input("n 5"), ints(&[0, -1])];
    all.add(Op::Unsqueeze, "plain", WIDTHS, operands);
    all.add(Op::Transpose(vec![1, 0]), "matrix", WIDTHS, [input("n 21")]);
    let operands = [input("2 n 3 5")];
    all.add(Op::Transpose(vec![0, 2, 1, 3]), "middle", &[F32], operands);
    let operands = [input("2 n 3 5")];
    all.add(Op::Transpose(vec![3, 0, 2, 1]), "all", &[F32], operands);
    all.add(Op::Expand, "plain", WIDTHS, [input("n 1"), sizes("3 1 5")]);
    let operands = [input("n 9"), ints(&[2]), ints(&[-1]), ints(&[1])];
    all.add(Op::Slice, "plain", WIDTHS, operands);
    let operands = [
        input("n 9"),
        ints(&[-1, 7]),
        ints(&[i64::MIN, 0]),
        ints(&[0, 1]),
        ints(&[-2, -3]),
    ];
    all.add(Op::Slice, "backwards", &[F32], operands);
    let operands = [input("n 5"), weights("2 5"), input("n 5")];
    all.add(Op::Concat { axis: 0 }, "outer", WIDTHS, operands);
    let operands = [input("n 5"), input("n 3")];
    all.add(Op::Concat { axis: -1 }, "inner", &[F32], operands);
    let operands = [weights("11 7"), indices("2 n", 11)];
    all.add(Op::Gather { axis: 0 }, "rows", WIDTHS, operands);
    let operands = [input("n 7 3"), indices("4", 7)];
    all.add(Op::Gather { axis: 1 }, "columns", &[F32], operands);
    let operands = [input("4 4 3"), indices("n 2", 4)];
    all.add(Op::GatherNd { batch_dims: 0 }, "plain", WIDTHS, operands);
    let operands = [input("n 4 3"), indices("n 2 1", 4)];
    all.add(Op::GatherNd { batch_dims: 1 }, "batched", &[F32], operands);
}

fn reductions(all: &mut Catalogue) {
    for op in [
        ReduceOp::Sum,
        ReduceOp::Mean,
        ReduceOp::Product,
        ReduceOp::Min,
        ReduceOp::Max,
    ] {
        let operands = [input("n 7"), ints(&[-1])];
        all.add(Op::Reduce(Reduce::new(op, true)), "last", WIDE, operands);
        let operands = [input("3 n 5"), ints(&[0, 2])];
        all.add(
            Op::Reduce(Reduce::new(op, false)),
            "apart",
            &[F32],
            operands,
        );
    }
    let op = Op::Reduce(Reduce::new(ReduceOp::Sum, false));
    all.add(op, "all", &[F32], [input("n 3")]);
}

fn products(all: &mut Catalogue) {
    let plain = || Op::MatMul(MatMul::default());
    all.add(plain(), "plain", WIDE, [input("n 13"), input("13 21")]);
    let operands = [input("2 n 37"), weights("37 35")];
    all.add(plain(), "weights", &[F32], operands);
    let operands = [input("2 1 n 5"), input("3 5 n")];
    all.add(plain(), "batched", &[F32], operands);
    all.add(plain(), "vector", &[F32], [input("n"), input("n 9")]);
    let operands = [input("n 13"), weights("21 13")];
    all.add(
        Op::MatMul(MatMul::transposed_b()),
        "transposed",
        &[F32],
        operands,
    );
    let low = Whole(0, 128);
    let high = Whole(-128, 128);
    let operands = [
        input("n 37").with(low),
        weights("37 19").of(I8).with(high),
        input("").with(low),
        weights("19").of(I8),
    ];
    all.add(Op::MatMulInteger, "weights", &[U8, I8], operands);
    let extreme = [
        input("n 64").with(Whole(250, 256)),
        weights("64 9").of(I8).with(Whole(-128, -120)),
    ];
    let operands = [&extreme[..], &[input(""), weights("").of(I8)]].concat();
    all.add(Op::MatMulInteger, "extreme", &[U8], operands);
}

pub(super) fn window(stride: usize, dilation: usize, padding: (usize, usize)) -> Window {
    let mut window = Window::default();
    (window.strides, window.dilations) = (vec![stride; 2], vec![dilation; 2]);
    window.padding = Padding::Explicit(vec![padding; 2]);
    window
}

fn windows(all: &mut Catalogue) {
    let conv = |window, groups| Op::Conv(Conv::new(window, groups));
    let padded = || window(1, 1, (1, 1));
    let operands = [input("n 2 4 3"), weights("3 2 3 3"), weights("3")];
    all.add(conv(padded(), 1), "plain", FLOATS, operands);
    let operands = [input("1 11 n 3"), weights("17 11 1 1")];
    all.add(conv(window(1, 1, (0, 0)), 1), "pointwise", &[F32], operands);
    let operands = [input("n 3 5 4"), weights("2 3 3 3")];
    all.add(conv(window(2, 1, (2, 1)), 1), "strided", &[F32], operands);
    let operands = [input("n 4 3 4"), weights("2 2 3 2")];
    all.add(
        conv(window(1, 2, (2, 2)), 2),
        "dilated_groups",
        &[F32],
        operands,
    );
    let operands = [input("n 9 3 4"), weights("9 1 3 3"), weights("9")];
    all.add(conv(padded(), 9), "depthwise", &[F32], operands);
    let operands = [input("n 3 9"), weights("4 3 3")];
    all.add(conv(Window::default(), 1), "line", &[F32], operands);
    let operands = [input("n 2 3 3 3"), input("2 2 2 2 2")];
    all.add(conv(Window::default(), 1), "volume", &[F32], operands);

    let mut overhanging = window(2, 1, (0, 0));
    overhanging.ceil_mode = true;
    for (op, variant) in [
        (PoolOp::Max, "max"),
        (PoolOp::Average, "mean"),
        (PoolOp::AverageWithPadding, "padded_mean"),
    ] {
        let node = Op::Pool(Pool::new(op, &[3, 3], window(2, 1, (1, 1))));
        all.add(node, variant, FLOATS, [input("n 3 5 6")]);
        let node = Op::Pool(Pool::new(op, &[2, 2], overhanging.clone()));
        all.add(node, &format!("{variant}_ceil"), &[F32], [input("n 3 5 5")]);
    }
}

fn normalisations(all: &mut Catalogue) {
    all.add(Op::Softmax { axis: -1 }, "last", FLOATS, [input("n 21")]);
    all.add(Op::Softmax { axis: 0 }, "first", &[F32], [input("5 n")]);
    let operands = [input("n 21").with(Whole(990, 1000))];
    all.add(Op::Softmax { axis: -1 }, "large", &[F32], operands);
    let operands = [input("n 21"), weights("21"), weights("21")];
    all.add(Op::LayerNorm(Norm::new(-1, 1e-5)), "last", FLOATS, operands);
    let operands = [input("n 3 5")];
    all.add(Op::LayerNorm(Norm::new(1, 1e-5)), "bare", &[F32], operands);
    let operands = [input("n 21"), weights("21")];
    all.add(Op::RmsNorm(Norm::new(-1, 1e-5)), "last", FLOATS, operands);
    let attention = || Op::Attention(Attention::new(0.3));
    let heads = || vec![input("1 2 n 8"), input("1 2 7 8"), input("1 2 7 5")];
    all.add(attention(), "plain", FLOATS, heads());
    let operands = [heads(), vec![input("1 1 n 7")]].concat();
    all.add(attention(), "masked", &[F32], operands);
}
