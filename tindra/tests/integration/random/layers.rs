//! Products, convolutions and what follows them: the patterns that a backend fuses.

use tindra::ir::op::{
    BinaryOp, Cast, Conv, MatMul, PadMode, Padding, Pool, PoolOp, Reduce, ReduceOp, UnaryOp, Window,
};
use tindra::ir::{DType, Dim, Op, Tensor, ValueId};

use super::grower::Grower;

const FUNCTIONS: &[UnaryOp] = &[
    UnaryOp::Relu,
    UnaryOp::Relu,
    UnaryOp::Neg,
    UnaryOp::Abs,
    UnaryOp::Tanh,
    UnaryOp::Sigmoid,
    UnaryOp::Erf,
    UnaryOp::Gelu,
    UnaryOp::Silu,
    UnaryOp::Clip { min: 0.0, max: 6.0 },
    UnaryOp::Clip {
        min: 0.5,
        max: -0.25,
    },
    UnaryOp::LeakyRelu { alpha: 0.1 },
    UnaryOp::HardSigmoid {
        alpha: 0.2,
        beta: 0.5,
    },
];

fn function(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let function = g.dice.pick(FUNCTIONS);
    g.unary(function, x)
}

pub fn elementwise(g: &mut Grower, mut x: ValueId) -> Option<ValueId> {
    use BinaryOp::{Add, Max, Min, Mul, PRelu, Sub};
    for _ in 0..1 + g.dice.below(5) {
        let other = g.partner(x)?;
        let [a, b] = if g.dice.chance(50) {
            [x, other]
        } else {
            [other, x]
        };
        x = match g.dice.below(10) {
            0..3 => function(g, x)?,
            3 => {
                let shape = g.thinner(&g.shape(x));
                let condition = g.typed_input(DType::Bool, &shape);
                g.add(Op::Where, &[condition, a, b])?
            }
            4 => {
                let wide = g.private(Op::Cast(Cast::to(DType::F64)), &[x])?;
                g.add(Op::Cast(Cast::to(DType::F32)), &[wide])?
            }
            _ => {
                let function = g.dice.pick(&[Add, Add, Sub, Mul, Mul, Min, Max, PRelu]);
                g.binary(function, a, b)?
            }
        };
    }
    Some(x)
}

/// Biases, scales, residuals and activations, in any order.
fn epilogue(g: &mut Grower, mut x: ValueId, channels: usize) -> Option<ValueId> {
    for _ in 0..g.dice.below(5) {
        x = match g.dice.below(8) {
            0..3 => {
                let function =
                    g.dice
                        .pick(&[BinaryOp::Add, BinaryOp::Add, BinaryOp::Mul, BinaryOp::Sub]);
                let constant = g.per_channel(x, channels)?;
                if g.dice.chance(80) {
                    g.binary(function, x, constant)?
                } else {
                    g.binary(function, constant, x)?
                }
            }
            3 => {
                let factor = g.dice.pick(&[0.5, -0.75]);
                g.scaled(x, factor)?
            }
            4..6 => {
                let (residual, function) = (
                    g.peer(x),
                    g.dice.pick(&[BinaryOp::Add, BinaryOp::Add, BinaryOp::Mul]),
                );
                g.binary(function, x, residual)?
            }
            _ => function(g, x)?,
        };
    }
    Some(x)
}

pub fn project(g: &mut Grower, x: ValueId, columns: usize) -> Option<ValueId> {
    let depth = g.shape(x).last()?.size()?;
    let bound = 1.5 / (depth.max(1) as f32).sqrt();
    let (matmul, weights) = match g.dice.below(6) {
        0 => (MatMul::transposed_b(), g.weights(&[columns, depth], bound)),
        1 => {
            let weights = g.weights(&[columns, depth], bound);
            (MatMul::default(), g.transpose(weights, &[1, 0])?)
        }
        _ => (MatMul::default(), g.weights(&[depth, columns], bound)),
    };
    g.add(Op::MatMul(matmul), &[x, weights])
}

pub fn linear(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let (shape, columns) = (g.shape(x), g.width());
    let (depth, outer) = shape.split_last()?;
    let product = if g.dice.chance(20) {
        let rows = g.reshape(x, &[outer.iter().product(), depth.clone()])?;
        let mut flat = project(g, rows, columns)?;
        if g.dice.chance(70) {
            let bias = g.per_channel(flat, 1)?;
            flat = g.binary(BinaryOp::Add, flat, bias)?;
        }
        let mut shape = [outer, &[columns.into()]].concat();
        if g.dice.chance(15) {
            g.dice.shuffle(&mut shape);
        }
        g.reshape(flat, &shape)?
    } else if depth.size().is_some() && g.dice.chance(70) {
        project(g, x, columns)?
    } else {
        let batch = g.thinner(&outer[..outer.len().saturating_sub(1)]);
        let other = match g.dice.below(5) {
            0 => g.input(std::slice::from_ref(depth)),
            1..3 => {
                let transposed =
                    g.input(&[batch.clone(), vec![columns.into(), depth.clone()]].concat());
                g.transpose(
                    transposed,
                    &(0..batch.len())
                        .chain([batch.len() + 1, batch.len()])
                        .collect::<Vec<_>>(),
                )?
            }
            _ => g.input(&[batch, vec![depth.clone(), columns.into()]].concat()),
        };
        let product = g.add(Op::MatMul(MatMul::default()), &[x, other])?;
        g.scaled(product, 0.25)?
    };
    epilogue(g, product, outer.len())
}

pub fn sibling_products(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let width = g.width();
    let mut result = None;
    for _ in 0..2 + g.dice.below(2) {
        let columns = if g.dice.chance(75) { width } else { g.width() };
        let product = project(g, x, columns)?;
        let sibling = epilogue(g, product, g.shape(x).len() - 1)?;
        let joined = result.and_then(|earlier| g.binary(BinaryOp::Mul, earlier, sibling));
        if let (Some(earlier), None) = (result, joined) {
            g.output(earlier);
        }
        result = joined.or(Some(sibling));
    }
    result
}

/// `x` if it can be an image, or else a new one.
fn image(g: &mut Grower, x: ValueId) -> ValueId {
    let is_image = match &g.shape(x)[..] {
        [_, channels, _] | [_, channels, _, _] => channels.size() > Some(0),
        _ => false,
    };
    if is_image {
        return x;
    }
    let mut shape = vec![
        g.dice.pick(&[Dim::symbol("b"), 1.into(), 2.into()]),
        g.width().into(),
    ];
    let sides = [
        Dim::symbol("s"),
        1.into(),
        4.into(),
        5.into(),
        7.into(),
        10.into(),
    ];
    shape.extend((0..g.dice.pick(&[1, 2, 2, 2])).map(|_| g.dice.pick(&sides)));
    g.input(&shape)
}

fn window(g: &mut Grower, axes: usize) -> (Vec<usize>, Window) {
    let (mut window, side) = (Window::default(), g.dice.pick(&[1, 1, 2, 3, 3, 3, 5]));
    let mut each = |usual: usize, bound: usize| -> Vec<usize> {
        (0..axes)
            .map(|_| {
                if g.dice.chance(80) {
                    usual
                } else {
                    1 + g.dice.below(bound)
                }
            })
            .collect()
    };
    let kernel = each(side, 4);
    (window.strides, window.dilations) = (each(1, 3), each(1, 2));
    window.padding = match g.dice.below(8) {
        0 => g.dice.pick(&[Padding::SameUpper, Padding::SameLower]),
        1 => Padding::Explicit(Vec::new()),
        2 => Padding::Explicit(
            kernel
                .iter()
                .map(|&taps| (g.dice.below(taps), g.dice.below(taps)))
                .collect(),
        ),
        _ => Padding::Explicit(kernel.iter().map(|taps| (taps / 2, taps / 2)).collect()),
    };
    (kernel, window)
}

/// An image, now and then padded beforehand.
fn padded_image(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let x = image(g, x);
    if g.dice.chance(80) {
        return Some(x);
    }
    let rank = g.shape(x).len();
    let mut pad = |end: usize| {
        if end % rank < 2 {
            g.dice.mostly(0, 1)
        } else {
            g.dice.pick(&[0, 0, 1, 1, 2, -1])
        }
    };
    let pads: Vec<i64> = (0..2 * rank).map(&mut pad).collect();
    let (mode, fill) = (
        g.dice.mostly(PadMode::Constant, PadMode::Edge),
        Tensor::scalar(g.dice.mostly(0.0f32, 0.5)),
    );
    let operands = [x, g.ints(&pads), g.constant(fill)];
    g.add(Op::Pad(mode), &operands)
}

pub fn convolution(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let x = padded_image(g, x)?;
    let shape = g.shape(x);
    let (channels, (kernel, window)) = (shape[1].size()?, window(g, shape.len() - 2));
    let groups = g.dice.pick(&[
        1,
        1,
        1,
        channels,
        if channels.is_multiple_of(2) { 2 } else { 1 },
    ]);
    let filters = if g.dice.chance(50) {
        channels
    } else {
        g.width().div_ceil(groups) * groups
    };
    let taps = channels / groups * kernel.iter().product::<usize>();
    let weights = g.weights(
        &[vec![filters, channels / groups], kernel].concat(),
        1.5 / (taps as f32).sqrt(),
    );
    let mut operands = vec![x, weights];
    if g.dice.chance(60) {
        operands.push(g.weights(&[filters], 1.0));
    }
    let result = g.add(Op::Conv(Conv::new(window, groups)), &operands)?;
    epilogue(g, result, 1)
}

pub fn pool(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let x = padded_image(g, x)?;
    let (kernel, mut window) = window(g, g.shape(x).len() - 2);
    // Dilated taps could all miss the image.
    window.dilations.clear();
    window.ceil_mode = g.dice.chance(30);
    let op = g.dice.pick(&[
        PoolOp::Max,
        PoolOp::Max,
        PoolOp::Average,
        PoolOp::AverageWithPadding,
    ]);
    g.add(Op::Pool(Pool::new(op, &kernel, window)), &[x])
}

pub fn reduction(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let shape = g.shape(x);
    let first = g.dice.below(shape.len());
    if g.dice.chance(35) {
        return g.add(Op::Softmax { axis: first as i64 }, &[x]);
    }
    let axes: Vec<i64> = (first..shape.len())
        .filter(|_| g.dice.chance(80))
        .map(|axis| axis as i64)
        .collect();
    let reduce = Reduce::new(
        g.dice.pick(&[ReduceOp::Mean, ReduceOp::Sum, ReduceOp::Max]),
        g.dice.chance(60),
    );
    // Over nothing these are NaN or infinite, with which most algebra stops holding.
    let may_be_empty = axes
        .iter()
        .any(|&axis| !Dim::from(0).is_below(&shape[axis as usize]));
    let axes = g.ints(&axes);
    if may_be_empty && reduce.op != ReduceOp::Sum {
        let result = g.private(Op::Reduce(reduce), &[x, axes])?;
        g.output(result);
        return None;
    }
    g.add(Op::Reduce(reduce), &[x, axes])
}

/// It reads a new input, since rounding to 8 bits would amplify any earlier difference.
pub fn quantized_linear(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let (shape, columns) = (g.shape(x), g.width());
    let depth = shape.last()?.size()?;
    let x = g.input(&shape);
    let node = g.builder.node(Op::DynamicQuantize, &[x]).ok()?;
    let &[levels, scale, zero] = g.builder.graph().results(node) else {
        return None;
    };
    let per_column = if g.dice.chance(50) {
        vec![columns]
    } else {
        Vec::new()
    };
    let mut bytes = |shape: &[usize], bound: usize| {
        let elements = (0..shape.iter().product())
            .map(|_| g.dice.below(bound) as i8)
            .collect();
        g.constant(Tensor::from_vec(shape, elements).unwrap())
    };
    let (weights, weight_zero) = (
        bytes(&[depth, columns], 256),
        bytes(&per_column, 1 + columns % 3),
    );
    let sums = g.private(Op::MatMulInteger, &[levels, weights, zero, weight_zero])?;
    g.sometimes_output(sums);
    let sums = g.private(Op::Cast(Cast::to(DType::F32)), &[sums])?;
    let weight_scale = g.weights(&per_column, 0.003);
    let scale = g.binary(BinaryOp::Mul, scale, weight_scale)?;
    let product = g.binary(BinaryOp::Mul, sums, scale)?;
    epilogue(g, product, shape.len() - 1)
}

pub fn concatenation(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let rank = g.shape(x).len();
    let mut parts = Vec::new();
    for _ in 0..1 + g.dice.below(3) {
        let peer = g.peer(x);
        parts.push(g.dice.pick::<fn(&mut Grower, ValueId) -> _>(&[
            function,
            function,
            convolution,
            linear,
            |_, x| Some(x),
        ])(g, peer)?);
    }
    let mut axes: Vec<usize> = (0..rank).collect();
    g.dice.shuffle(&mut axes);
    axes.into_iter().find_map(|axis| {
        let others = |part: ValueId| {
            let shape = g.shape(part);
            shape
                .into_iter()
                .enumerate()
                .filter(|&(k, _)| k != axis)
                .collect::<Vec<_>>()
        };
        parts
            .iter()
            .all(|&part| others(part) == others(parts[0]))
            .then(|| g.add(Op::Concat { axis: axis as i64 }, &parts))?
    })
}
