//! The operators, and their attributes.
//!
//! Sizes, axes and bounds that ONNX lets a graph compute are operands here too, so that each
//! operator has one form. What is known of them beforehand is in their [`Fact`](crate::Fact)s. Only
//! trailing operands, shown in brackets, can be left out. An `axis` counts from the back if
//! negative.
//!
//! # How operators grow
//!
//! A backend that matches an operator would pass over an attribute that it has never heard of, and
//! give a wrong answer. So what an operator computes is fixed for good, and with it its operands
//! and its variant's fields, which programs may both build and match in full. New behaviour comes
//! as a new variant: of [`Op`], or of an enum within it such as [`UnaryOp`], [`Padding`] or
//! [`DType`]. All of those are non-exhaustive, and a backend refuses the variants that it does not
//! know. A struct such as [`Conv`] gains only fields that are safe to ignore, such as hints; make
//! one with its constructor, and then set its fields.

mod attention;
mod axes;
mod cache;
mod checks;
mod containers;
mod control;
mod convolution;
mod custom;
mod elementwise;
#[doc(hidden)]
pub mod family;
mod features;
mod forest;
mod indexing;
mod linear;
mod movement;
mod normalization;
mod pattern;
mod pooling;
mod probe;
mod properties;
mod quantization;
mod random;
mod recurrent;
mod reduction;
mod resize;
mod sampling;
mod selection;
mod shaping;
mod text;
mod window;

pub use attention::Attention;
pub use axes::{resolve_axes, resolve_axis};
pub use cache::{CacheOp, CachedAttention};
pub use containers::{OptionalOp, SequenceOp};
pub use control::Body;
pub use convolution::{Conv, ConvTranspose};
pub use custom::{Attribute, Attributes, Custom, CustomOperator};
pub use elementwise::{BinaryOp, Cast, UnaryOp};
pub use features::{FeatureOp, Lookup, MapOp, Ngrams};
pub use forest::{Aggregate, Branch, BranchTest, Forest, TreeNode};
pub use linear::MatMul;
pub use movement::{AxisSlice, PadMode, resolve_pads, resolve_slices};
pub use normalization::Norm;
pub use pattern::Pattern;
pub use pooling::{Pool, PoolOp};
pub use probe::Probe;
pub use quantization::Quantization;
pub use random::{Distribution, Random};
pub use recurrent::{Cell, Direction, Recurrent};
pub use reduction::{Cumulate, CumulateOp, Reduce, ReduceOp};
pub use resize::{AxisResize, Coordinates, Interpolation, Resize, ResizeTarget, Rounding};
pub use sampling::{GridSample, RoiMode, RoiPool};
pub use shaping::Dims;
pub use text::{TextOp, TokenRule, Tokenizer};
pub use window::{AxisWindow, Padding, Window};

use self::family::{
    Control, Convolution, Elementwise, Family, Indexing, Linear, Movement, Normalization, Pooling,
    Quantizing, Reduction, Sampling, Selection, Shaping,
};
use crate::{Constant, DType};

/// What a node computes. No operator knows an ONNX opset.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// `()`: a tensor known at load time.
    Constant(Constant),
    /// `()`: a small integer tensor that follows from the shapes of the graph's inputs.
    Dims(Dims),
    /// `(x)`: the value itself, of any kind.
    Identity,

    /// `(x)`: a function of each element.
    Unary(UnaryOp),
    /// `(a, b)`: a function of each pair of elements, with broadcasting.
    Binary(BinaryOp),
    /// `(condition, a, b)`: `a` where the condition holds and `b` elsewhere, with broadcasting.
    Where,
    /// `(x)`: each element converted.
    Cast(Cast),
    /// `(x)`: the bits of each element, as another type of the same width.
    BitCast(DType),

    /// `(x)`: the sizes of the axes, as an `i64` vector.
    Shape,
    /// `(start, limit, step)`: the vector `start + i * step`, up to but without `limit`.
    Range,
    /// `(x, shape)`: the same elements under another shape, in which one size may be -1.
    Reshape {
        /// Whether a size of 0 stands for `x`'s size on that axis. Types and rewrites take a size
        /// that is an expression in symbols as it is. Where one that follows from the inputs comes
        /// to 0 and so means another, [`Signature::bind`](crate::Signature::bind) fails.
        zero_copies: bool,
    },
    /// `(x)`: a matrix whose rows are indexed by the axes before `axis`.
    Flatten {
        /// The first axis that goes into the columns; it may be the rank.
        axis: i64,
    },
    /// `(x, [axes])`: without those axes of size 1, or without all of them.
    Squeeze,
    /// `(x, axes)`: with axes of size 1 at those positions of the result.
    Unsqueeze,
    /// `(x)`: axis `i` of the result is axis `permutation[i]`. An empty permutation reverses the
    /// axes.
    Transpose(Vec<usize>),
    /// `(x, shape)`: `x` broadcast against the shape.
    Expand,
    /// `(x, starts, ends, [axes], [steps])`: a strided range of some axes, clamped as in ONNX.
    Slice,
    /// `(x, ...)`: the operands one after another.
    Concat {
        /// The axis along which they are joined.
        axis: i64,
    },
    /// `(x, indices)`: the slices of `x` at those indices, which count from the back if negative.
    Gather {
        /// The axis that is indexed.
        axis: i64,
    },
    /// `(x, indices)`: the slices of `x` at the coordinates along the last axis of `indices`.
    GatherNd {
        /// How many leading axes `x` and `indices` share.
        batch_dims: usize,
    },
    /// `(x, indices)`: for each index, the element at its own coordinates, but for the index along
    /// `axis`.
    GatherElements {
        /// The axis that is indexed.
        axis: i64,
    },
    /// `(x, indices, updates)`: `x` with the updates where [`Self::GatherElements`] would read
    /// them, in order.
    ScatterElements {
        /// The axis that is indexed.
        axis: i64,
        /// Combines the old element with the update; without it, the update replaces it.
        combine: Option<BinaryOp>,
    },
    /// `(x, indices, updates)`: `x` with the updates where [`Self::GatherNd`] would read them, in
    /// order.
    ScatterNd {
        /// Combines the old element with the update; without it, the update replaces it.
        combine: Option<BinaryOp>,
    },
    /// `(x, pads, value, [axes])`: with elements added before each axis and then after each; see
    /// [`resolve_pads`].
    Pad(PadMode),
    /// `(x, repeats)`: `x` repeated so many times along each axis.
    Tile,

    /// `(x)`: the index of the greatest or least element along an axis, which keeps size 1. A NaN
    /// beats any number.
    ArgExtreme {
        /// The axis that is searched.
        axis: i64,
        /// Whether the greatest is sought.
        greatest: bool,
        /// Whether the last of equals is chosen, rather than the first.
        last: bool,
    },
    /// `(x, k)`: gives the `k` greatest or least elements in order, and their indices. Equals keep
    /// their order, and a NaN is greater than any number.
    TopK {
        /// The axis that is searched.
        axis: i64,
        /// Whether the greatest are sought.
        greatest: bool,
    },
    /// `(x)`: gives the distinct slices, where each first occurs, which of them each slice is, and
    /// how often each occurs.
    Unique {
        /// The axis along which slices are taken.
        axis: i64,
        /// Whether they ascend, rather than keep their order.
        sorted: bool,
    },
    /// `(x)`: the coordinates of the elements that are not zero, as `[rank, count]`.
    NonZero,
    /// `(boxes, scores, most, overlap, [threshold])`: the `[image, class, box]` of at most `most`
    /// boxes for each image and class, best first, none of which has an intersection over union
    /// above `overlap` with a better one.
    NonMaxSuppression {
        /// Whether a box is its centre and sides, rather than two opposite corners.
        centred: bool,
    },

    /// `(x, [axes])`: some axes reduced to one element. Without `axes`, all of them.
    Reduce(Reduce),
    /// `(a, b)`: the matrix product, with NumPy's broadcasting and treatment of vectors.
    MatMul(MatMul),
    /// `(x, weights, [bias])`: `[batch, channels, ...]` correlated with
    /// `[filters, channels / groups, ...]`.
    Conv(Conv),
    /// `(x)`: a statistic of each window of `[batch, channels, ...]`.
    Pool(Pool),
    /// `(x)`: where in `x`, taken as a vector, each window's first greatest element lies; -1 for an
    /// empty window.
    ArgMaxPool {
        /// The maximum pool.
        pool: Pool,
        /// Whether the first spatial axis counts fastest, rather than the last.
        column_major: bool,
    },
    /// `(x, weights, [bias])`: the transpose of a convolution, with weights
    /// `[channels, filters / groups, ...]`.
    ConvTranspose(ConvTranspose),
    /// `(x, scales or sizes, [region])`: `x` resampled. Integers are rounded to the nearest.
    Resize(Resize),
    /// `(x, grid)`: see [`GridSample`].
    GridSample(GridSample),
    /// `(x, regions, images)`: `[regions, channels, bins...]`, each region from the image of that
    /// index.
    RoiPool(RoiPool),
    /// `(x, weights, recurrence, bias, lengths, h, [c], [peepholes])`: see [`Recurrent`].
    Recurrent(Recurrent),
    /// `(x, axis)`: running totals along an axis.
    Cumulate(Cumulate),
    /// `(x)`: the determinant of each matrix in the last two axes.
    Det,
    /// `(x, axis, [length])`: the discrete Fourier transform of `x`, cut or padded with zeros to
    /// the length. The last axis holds each number's real part and, unless its size is 1, its
    /// imaginary part.
    Dft {
        /// Whether it is the inverse, which divides by the length.
        inverse: bool,
        /// Whether the signal is real, and the spectrum only its first `length / 2 + 1` bins.
        onesided: bool,
    },
    /// `(shape)`: random numbers. It is never merged or computed at load.
    Random(Random),
    /// `(x)`: `exp(x) / sum(exp(x))` along one axis.
    Softmax {
        /// The axis that sums to 1.
        axis: i64,
    },
    /// `(x, [scale], [bias])`: `(x - mean) / sqrt(variance + epsilon) * scale + bias`.
    LayerNorm(Norm),
    /// `(x, [scale])`: `x / sqrt(mean(x * x) + epsilon) * scale`.
    RmsNorm(Norm),
    /// `(query, key, value, [mask])`: see [`Attention`].
    Attention(Attention),

    /// `(x, scale, zero)`: `x / scale + zero` in the type of `zero`, saturated. The quotient has
    /// the precision of `x` and `scale`, and for an integer type it is rounded, ties to even,
    /// before `zero` is added.
    Quantize(Quantization),
    /// `(x, scale, zero)`: `(x - zero) * scale` in the type of `scale`.
    Dequantize(Quantization),
    /// `(x)`: gives `(u8 tensor, f32 scale, u8 zero point)`, as ONNX's `DynamicQuantizeLinear`.
    /// Zeros get scale 1.
    DynamicQuantize,
    /// `(a, b, a_zero, b_zero)`: the `i32` matrix product of 8-bit operands less their zero points.
    /// A zero point that is a vector has an element for each row of `a` or column of `b`; any other
    /// broadcasts against its operand.
    MatMulInteger,
    /// `(x, weights, x_zero, weights_zero)`: the `i32` convolution of 8-bit operands less their
    /// zero points, which have one element, or one for each channel and for each filter.
    ConvInteger(Conv),

    /// `(condition, arguments...)`: the results of one of two graphs, both of which take all the
    /// arguments.
    If {
        /// The graph that runs if the condition's one element is true.
        then: Body,
        /// The graph that runs otherwise.
        otherwise: Body,
    },
    /// `(count, condition, carried..., captured...)`: runs the body while the condition holds, at
    /// most `count` times. Gives the carried values, and then each further result of the body,
    /// stacked along a new first axis.
    Loop {
        /// Takes `(index, true, carried..., captured...)` with two scalars first, and gives
        /// `(condition, carried..., further...)`.
        body: Body,
        /// The number of values that one iteration hands to the next.
        carried: usize,
    },
    /// An operator on sequences.
    Sequence(SequenceOp),
    /// An operator on optionals.
    Optional(OptionalOp),
    /// An operator that a user defined.
    Custom(Custom),
    /// `(x)`: shows a tensor to a callback. It has no result, and is never removed.
    Probe(Probe),
    /// An operator on what a model remembers between runs.
    Cache(CacheOp),
    /// An ensemble of decision trees.
    Forest(Forest),
    /// An operator on strings.
    Text(TextOp),
    /// Another operator of classical models.
    Feature(FeatureOp),
    /// An operator on maps.
    Map(MapOp),
}

impl Op {
    /// This operator as a member of its [family], which other crates can match exhaustively.
    #[doc(hidden)]
    pub fn family(&self) -> Family<'_> {
        match *self {
            Self::Constant(ref constant) => Family::Shaping(Shaping::Constant(constant)),
            Self::Dims(ref dims) => Family::Shaping(Shaping::Dims(dims)),
            Self::Identity => Family::Shaping(Shaping::Identity),
            Self::Shape => Family::Shaping(Shaping::Shape),
            Self::Range => Family::Shaping(Shaping::Range),
            Self::Reshape { zero_copies } => Family::Shaping(Shaping::Reshape { zero_copies }),
            Self::Flatten { axis } => Family::Shaping(Shaping::Flatten { axis }),
            Self::Squeeze => Family::Shaping(Shaping::Squeeze),
            Self::Unsqueeze => Family::Shaping(Shaping::Unsqueeze),

            Self::Unary(op) => Family::Elementwise(Elementwise::Unary(op)),
            Self::Binary(op) => Family::Elementwise(Elementwise::Binary(op)),
            Self::Where => Family::Elementwise(Elementwise::Where),
            Self::Cast(cast) => Family::Elementwise(Elementwise::Cast(cast)),
            Self::BitCast(to) => Family::Elementwise(Elementwise::BitCast(to)),

            Self::Transpose(ref permutation) => Family::Movement(Movement::Transpose(permutation)),
            Self::Expand => Family::Movement(Movement::Expand),
            Self::Slice => Family::Movement(Movement::Slice),
            Self::Concat { axis } => Family::Movement(Movement::Concat { axis }),
            Self::Pad(mode) => Family::Movement(Movement::Pad(mode)),
            Self::Tile => Family::Movement(Movement::Tile),

            Self::Gather { axis } => Family::Indexing(Indexing::Gather { axis }),
            Self::GatherNd { batch_dims } => Family::Indexing(Indexing::GatherNd { batch_dims }),
            Self::GatherElements { axis } => Family::Indexing(Indexing::GatherElements { axis }),
            Self::ScatterElements { axis, combine } => {
                Family::Indexing(Indexing::ScatterElements { axis, combine })
            }
            Self::ScatterNd { combine } => Family::Indexing(Indexing::ScatterNd { combine }),

            Self::ArgExtreme {
                axis,
                greatest,
                last,
            } => Family::Selection(Selection::ArgExtreme {
                axis,
                greatest,
                last,
            }),
            Self::TopK { axis, greatest } => Family::Selection(Selection::TopK { axis, greatest }),
            Self::Unique { axis, sorted } => Family::Selection(Selection::Unique { axis, sorted }),
            Self::NonZero => Family::Selection(Selection::NonZero),
            Self::NonMaxSuppression { centred } => {
                Family::Selection(Selection::NonMaxSuppression { centred })
            }

            Self::Reduce(ref reduce) => Family::Reduction(Reduction::Reduce(reduce)),
            Self::Cumulate(ref cumulate) => Family::Reduction(Reduction::Cumulate(cumulate)),

            Self::MatMul(ref matmul) => Family::Linear(Linear::MatMul(matmul)),
            Self::MatMulInteger => Family::Linear(Linear::MatMulInteger),
            Self::Det => Family::Linear(Linear::Det),
            Self::Dft { inverse, onesided } => Family::Linear(Linear::Dft { inverse, onesided }),

            Self::Conv(ref conv) => Family::Convolution(Convolution::Conv(conv)),
            Self::ConvInteger(ref conv) => Family::Convolution(Convolution::ConvInteger(conv)),
            Self::ConvTranspose(ref conv) => Family::Convolution(Convolution::ConvTranspose(conv)),

            Self::Pool(ref pool) => Family::Pooling(Pooling::Pool(pool)),
            Self::ArgMaxPool {
                ref pool,
                column_major,
            } => Family::Pooling(Pooling::ArgMaxPool { pool, column_major }),

            Self::GridSample(ref sample) => Family::Sampling(Sampling::GridSample(sample)),
            Self::RoiPool(ref pool) => Family::Sampling(Sampling::RoiPool(pool)),

            Self::Softmax { axis } => Family::Normalization(Normalization::Softmax { axis }),
            Self::LayerNorm(ref norm) => Family::Normalization(Normalization::LayerNorm(norm)),
            Self::RmsNorm(ref norm) => Family::Normalization(Normalization::RmsNorm(norm)),

            Self::Quantize(ref layout) => Family::Quantizing(Quantizing::Quantize(layout)),
            Self::Dequantize(ref layout) => Family::Quantizing(Quantizing::Dequantize(layout)),
            Self::DynamicQuantize => Family::Quantizing(Quantizing::DynamicQuantize),

            Self::If {
                ref then,
                ref otherwise,
            } => Family::Control(Control::If { then, otherwise }),
            Self::Loop { ref body, carried } => Family::Control(Control::Loop { body, carried }),

            Self::Attention(ref attention) => Family::Attention(attention),
            Self::Resize(ref resize) => Family::Resize(resize),
            Self::Recurrent(ref layer) => Family::Recurrent(layer),
            Self::Random(ref random) => Family::Random(random),
            Self::Sequence(op) => Family::Sequence(op),
            Self::Forest(ref op) => Family::Forest(op),
            Self::Text(ref op) => Family::Text(op),
            Self::Feature(ref op) => Family::Feature(op),
            Self::Map(ref op) => Family::Map(op),
            Self::Optional(ref op) => Family::Optional(op),
            Self::Custom(ref custom) => Family::Custom(custom),
            Self::Probe(ref probe) => Family::Probe(probe),
            Self::Cache(op) => Family::Cache(op),
        }
    }
}
