//! Each operator that computes or moves data, in the shapes that are hardest to cut into pieces.

use tindra::ir::op::{
    Aggregate, Attention, BinaryOp, Branch, BranchTest, Cast, Cell, Conv, ConvTranspose, Cumulate,
    CumulateOp, Direction, Distribution, FeatureOp, Forest, GridSample, Interpolation, Lookup,
    MatMul, Norm, PadMode, Pattern, Pool, PoolOp, Quantization, Random, Recurrent, Reduce,
    ReduceOp, Resize, ResizeTarget, RoiMode, RoiPool, SequenceOp, TextOp, TokenRule, Tokenizer,
    TreeNode, UnaryOp, Window,
};
use tindra::ir::{DType, Element, Op, Tensor};

pub enum Operand {
    Input(Tensor),
    Constant(Tensor),
}

pub struct Case {
    pub name: &'static str,
    pub op: Op,
    /// Takes about how many elements the largest tensor has.
    pub operands: fn(usize) -> Vec<Operand>,
}

fn case(name: &'static str, op: Op, operands: fn(usize) -> Vec<Operand>) -> Case {
    Case { name, op, operands }
}

fn random<T: Element>(shape: &[usize], element: impl Fn(&mut fastrand::Rng) -> T) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(17);
    let elements = (0..shape.iter().product()).map(|_| element(&mut rng));
    Tensor::from_vec(shape, elements.collect()).expect("the sizes agree")
}

fn floats(shape: &[usize]) -> Operand {
    Operand::Input(random(shape, |rng| rng.f32() - 0.5))
}

fn weights(shape: &[usize]) -> Operand {
    Operand::Constant(random(shape, |rng| (rng.f32() - 0.5) / 8.0))
}

fn doubles(shape: &[usize]) -> Operand {
    Operand::Input(random(shape, fastrand::Rng::f64))
}

fn bytes(shape: &[usize]) -> Operand {
    Operand::Input(random(shape, |rng| rng.u8(..)))
}

fn indices(shape: &[usize], bound: usize) -> Operand {
    Operand::Input(random(shape, |rng| rng.i64(0..bound as i64)))
}

fn ints(numbers: &[i64]) -> Operand {
    Operand::Constant(Tensor::vector(numbers.to_vec()))
}

fn scalar<T: Element>(number: T) -> Operand {
    Operand::Constant(Tensor::scalar(number))
}

fn row(n: usize) -> Vec<Operand> {
    vec![floats(&[n])]
}

/// The side of a square with about `n` elements.
fn side(n: usize) -> usize {
    n.isqrt()
}

fn image(n: usize, channels: usize) -> Operand {
    floats(&[1, channels, side(n / channels), side(n / channels)])
}

pub fn all() -> Vec<Case> {
    let groups = [
        elementwise,
        movement,
        indexing,
        along_an_axis,
        images,
        products,
        classical,
    ];
    groups.into_iter().flat_map(|group| group()).collect()
}

fn texts(n: usize) -> Vec<Operand> {
    let texts = (0..n / 8).map(|k| format!("Some words, and {k}"));
    vec![Operand::Input(
        Tensor::from_strings(&[n / 8], texts).expect("the sizes agree"),
    )]
}

fn classical() -> Vec<Case> {
    let stump = |k: usize| Branch::new(k % 8, BranchTest::Below(0.0), [0, 1].map(TreeNode::Leaf));
    let (roots, stumps) = (0..5000).map(|k| (TreeNode::Branch(k), stump(k))).unzip();
    let forest = Forest::new(roots, stumps, vec![vec![(0, 1.0)]; 2], 1, Aggregate::Sum);
    let words = Tokenizer::new(TokenRule::Matching(
        Pattern::new(r"\w+").expect("it is valid"),
    ));
    let keys = Lookup::new(Tensor::vector(vec![0.25f32])).expect("they are floats");
    vec![
        case("Forest", Op::Forest(forest.expect("they are trees")), |n| {
            vec![floats(&[n / 8, 8])]
        }),
        case("Lookup", Op::Feature(FeatureOp::Lookup(keys)), row),
        case("Lowercase", Op::Text(TextOp::Lowercase), texts),
        case("Tokenize", Op::Text(TextOp::Tokenize(words)), texts),
    ]
}

fn elementwise() -> Vec<Case> {
    let normal = Random::new(Distribution::Normal, DType::F32, None);
    let layout = Quantization::along(0);
    vec![
        case("Unary", Op::Unary(UnaryOp::Sin), row),
        case("Unary-f64", Op::Unary(UnaryOp::Erf), |n| {
            vec![doubles(&[n])]
        }),
        case("Binary", Op::Binary(BinaryOp::Pow), |n| {
            vec![floats(&[n]), floats(&[n])]
        }),
        case("Binary-i64", Op::Binary(BinaryOp::Mod), |n| {
            vec![indices(&[n], n), scalar(7i64)]
        }),
        case("Where", Op::Where, |n| {
            let condition = Operand::Input(random(&[n], fastrand::Rng::bool));
            vec![condition, floats(&[n]), scalar(0f32)]
        }),
        case("Cast", Op::Cast(Cast::to(DType::F16)), row),
        case("BitCast", Op::BitCast(DType::I32), row),
        case("Quantize", Op::Quantize(layout), |n| {
            vec![floats(&[n]), scalar(0.01f32), scalar(128u8)]
        }),
        case("Dequantize", Op::Dequantize(layout), |n| {
            vec![bytes(&[n]), scalar(0.01f32), scalar(128u8)]
        }),
        case("DynamicQuantize", Op::DynamicQuantize, row),
        case("Random", Op::Random(normal), |n| vec![ints(&[n as i64])]),
        case("Range", Op::Range, |n| {
            let limit = Operand::Input(Tensor::scalar(n as i64));
            vec![scalar(0i64), limit, scalar(1i64)]
        }),
    ]
}

fn movement() -> Vec<Case> {
    let split = Op::Sequence(SequenceOp::Split { axis: 0 });
    vec![
        case("Transpose", Op::Transpose(vec![1, 0]), |n| {
            vec![floats(&[side(n), side(n)])]
        }),
        case("Expand", Op::Expand, |n| {
            vec![floats(&[1]), ints(&[n as i64])]
        }),
        case("Slice", Op::Slice, |n| {
            let bounds = [-1, i64::MIN, 0, -1].map(|bound| ints(&[bound]));
            row(n).into_iter().chain(bounds).collect()
        }),
        case("Concat", Op::Concat { axis: 0 }, |n| {
            vec![floats(&[n / 2]), floats(&[n / 2])]
        }),
        case("Pad", Op::Pad(PadMode::Reflect), |n| {
            vec![floats(&[n]), ints(&[99, 99]), scalar(0f32)]
        }),
        case("Tile", Op::Tile, |n| vec![floats(&[n / 4]), ints(&[4])]),
        case("SplitToSequence", split, |n| {
            vec![floats(&[n]), scalar(64i64)]
        }),
    ]
}

fn indexing() -> Vec<Case> {
    let (axis, combine) = (0, Some(BinaryOp::Add));
    vec![
        case("Gather", Op::Gather { axis }, |n| {
            vec![floats(&[n]), indices(&[n], n)]
        }),
        case("Gather-wide", Op::Gather { axis }, |n| {
            vec![floats(&[2, n / 2]), indices(&[2], 2)]
        }),
        case("GatherNd", Op::GatherNd { batch_dims: 0 }, |n| {
            vec![floats(&[side(n), side(n)]), indices(&[n / 2, 2], side(n))]
        }),
        case("GatherElements", Op::GatherElements { axis }, |n| {
            vec![floats(&[n]), indices(&[n], n)]
        }),
        case(
            "ScatterElements",
            Op::ScatterElements { axis, combine },
            |n| vec![floats(&[n]), indices(&[n], n), floats(&[n])],
        ),
        case("ScatterNd", Op::ScatterNd { combine }, |n| {
            vec![floats(&[n]), indices(&[n, 1], n), floats(&[n])]
        }),
        case("ScatterNd-wide", Op::ScatterNd { combine }, |n| {
            vec![
                floats(&[2, n / 2]),
                indices(&[2, 1], 2),
                floats(&[2, n / 2]),
            ]
        }),
        case("NonZero", Op::NonZero, row),
        case(
            "NonMaxSuppression",
            Op::NonMaxSuppression { centred: true },
            |n| {
                let boxes = Operand::Input(random(&[1, n / 4, 4], fastrand::Rng::f32));
                vec![boxes, floats(&[1, 1, n / 4]), ints(&[200]), scalar(0.1f32)]
            },
        ),
    ]
}

fn along_an_axis() -> Vec<Case> {
    let (axis, greatest, last, sorted) = (0, true, false, true);
    let sum = Op::Reduce(Reduce::new(ReduceOp::Sum, false));
    let running_sum = Op::Cumulate(Cumulate::new(CumulateOp::Sum));
    let (inverse, onesided) = (false, false);
    vec![
        case("TopK", Op::TopK { axis, greatest }, |n| {
            vec![floats(&[n]), ints(&[100])]
        }),
        case("TopK-sort", Op::TopK { axis, greatest }, |n| {
            vec![floats(&[n]), ints(&[n as i64])]
        }),
        case("Unique", Op::Unique { axis, sorted }, row),
        case("Unique-rows", Op::Unique { axis, sorted }, |n| {
            vec![indices(&[n / 4, 4], 20)]
        }),
        case(
            "ArgMax",
            Op::ArgExtreme {
                axis,
                greatest,
                last,
            },
            row,
        ),
        case("Reduce", sum.clone(), row),
        case("Reduce-columns", sum.clone(), |n| {
            vec![floats(&[n / 4, 4]), ints(&[0])]
        }),
        case("Reduce-f64", sum, |n| vec![doubles(&[n])]),
        case("CumSum", running_sum, |n| vec![floats(&[n]), scalar(0i64)]),
        case("Softmax", Op::Softmax { axis }, row),
        case("Softmax-columns", Op::Softmax { axis }, |n| {
            vec![floats(&[n / 4, 4])]
        }),
        case("LayerNorm", Op::LayerNorm(Norm::new(0, 1e-5)), row),
        case("RmsNorm", Op::RmsNorm(Norm::new(0, 1e-5)), row),
        case("Dft", Op::Dft { inverse, onesided }, |n| {
            vec![floats(&[n / 4, 2]), scalar(0i64)]
        }),
    ]
}

fn images() -> Vec<Case> {
    let conv = Conv::new(Window::default(), 1);
    let depthwise = Conv::new(Window::default(), 16);
    let transposed = ConvTranspose::new(Window::default(), 1);
    let pool = |op, side| Pool::new(op, &[side, side], Window::default());
    let arg_max_pool = Op::ArgMaxPool {
        pool: pool(PoolOp::Max, 3),
        column_major: false,
    };
    let resize = Resize::new(ResizeTarget::Sizes, Interpolation::Cubic(-0.75));
    let mut antialiased = resize.clone();
    antialiased.antialias = true;
    let sample = GridSample::new(Interpolation::Linear, PadMode::Constant, false);
    let roi_align = RoiPool::new(RoiMode::AlignAverage, [1, 1], 1.0);
    vec![
        case("Conv", Op::Conv(conv.clone()), |n| {
            vec![image(n, 64), weights(&[64, 64, 3, 3])]
        }),
        case("Conv-computed", Op::Conv(conv.clone()), |n| {
            vec![image(n, 64), floats(&[64, 64, 3, 3])]
        }),
        case("Conv-audio", Op::Conv(conv.clone()), |n| {
            vec![floats(&[1, 1, n]), weights(&[1, 1, 255])]
        }),
        case("Conv-depthwise", Op::Conv(depthwise), |n| {
            vec![image(n, 16), weights(&[16, 1, 7, 7])]
        }),
        case("ConvInteger", Op::ConvInteger(conv), |n| {
            let filters = Operand::Constant(random(&[64, 64, 3, 3], |rng| rng.i8(..)));
            let image = bytes(&[1, 64, side(n / 64), side(n / 64)]);
            vec![image, filters, scalar(9u8), scalar(0i8)]
        }),
        case("ConvTranspose", Op::ConvTranspose(transposed), |n| {
            vec![image(n, 64), weights(&[64, 64, 3, 3])]
        }),
        case("Pool", Op::Pool(pool(PoolOp::Max, 3)), |n| {
            vec![image(n, 1)]
        }),
        case("Pool-wide", Op::Pool(pool(PoolOp::Average, 31)), |n| {
            vec![image(n, 1)]
        }),
        case("ArgMaxPool", arg_max_pool, |n| vec![image(n, 1)]),
        case("Resize", Op::Resize(resize.clone()), |n| {
            vec![floats(&[64, 64]), ints(&[side(n) as i64; 2])]
        }),
        case("Resize-audio", Op::Resize(resize), |n| {
            vec![floats(&[n / 8]), ints(&[n as i64 / 4])]
        }),
        case("Resize-antialias", Op::Resize(antialiased), |n| {
            vec![floats(&[side(n), side(n)]), ints(&[8, 8])]
        }),
        case("GridSample", Op::GridSample(sample), |n| {
            vec![image(n, 2), floats(&[1, side(n / 2), side(n / 2), 2])]
        }),
        case("RoiAlign", Op::RoiPool(roi_align), |n| {
            let side = side(n / 4) as f32;
            let whole = Tensor::from_vec(&[1, 4], vec![0.0, 0.0, side, side]);
            let whole = Operand::Input(whole.expect("the sizes agree"));
            vec![image(n, 4), whole, ints(&[0])]
        }),
    ]
}

fn products() -> Vec<Case> {
    let matmul = Op::MatMul(MatMul::default());
    let attention = Op::Attention(Attention::new(0.125));
    let lstm = Recurrent::new(Cell::Lstm { coupled: false }, Direction::Forward);
    vec![
        case("MatMul", matmul.clone(), |n| {
            vec![floats(&[n / 512, 512]), weights(&[512, 512])]
        }),
        case("MatMul-dot", matmul.clone(), |n| {
            vec![floats(&[n]), floats(&[n])]
        }),
        case("MatMul-f64", matmul, |n| {
            vec![doubles(&[n / 256, 256]), doubles(&[256, 256])]
        }),
        case("MatMulInteger", Op::MatMulInteger, |n| {
            let [a, b] = [n / 512, 512].map(|rows| bytes(&[rows, 512]));
            vec![a, b, scalar(9u8), scalar(9u8)]
        }),
        case("Det", Op::Det, |n| vec![floats(&[n >> 16, 256, 256])]),
        case("Attention", attention.clone(), |n| {
            [n / 64, 1024, 1024]
                .map(|rows| floats(&[1, 1, rows, 64]))
                .into()
        }),
        case("Attention-decode", attention, |n| {
            [1, n / 64, n / 64]
                .map(|rows| floats(&[1, 1, rows, 64]))
                .into()
        }),
        case("LSTM", Op::Recurrent(lstm), |n| {
            let (steps, hidden) = (n / 256, 256);
            vec![
                floats(&[steps, 1, hidden]),
                weights(&[1, 4 * hidden, hidden]),
                weights(&[1, 4 * hidden, hidden]),
                weights(&[1, 8 * hidden]),
                Operand::Constant(Tensor::vector(vec![steps as i32])),
                floats(&[1, 1, hidden]),
                floats(&[1, 1, hidden]),
            ]
        }),
    ]
}
