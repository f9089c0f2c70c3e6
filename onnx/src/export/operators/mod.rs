//! How each of the IR's operators is spelled in ONNX. A spelling adds any steps that it needs, and
//! gives the last one as a draft, which then gets the node's name and results.

mod attention;
mod containers;
mod custom;
mod elementwise;
mod indexing;
mod linear;
mod nested;
mod quantized;
mod recurrent;
mod reductions;
mod sampling;
mod site;
mod windows;

pub use linear::is_part_of_gemm;
pub use site::Site;
use tindra_ir::op::{BinaryOp, Distribution};
use tindra_ir::{DType, Op};

use super::draft::Draft;
use crate::error::{Result, unexportable, unknown};
use crate::file::element_code;

pub fn spell<'a>(n: &Site<'a>) -> Result<Draft<'a>> {
    Ok(match n.scope.graph.op(n.id) {
        Op::Dims(dims) => {
            let pieces = n.scope.sizes.borrow_mut().pieces(n, dims.elements())?;
            match dims.shape().is_empty() {
                true => n.node("Squeeze", &[pieces[0], n.ints(&[0])]),
                false => n.join(&pieces),
            }
        }
        Op::Identity => n.identity(),

        Op::Unary(op) => elementwise::unary(n, *op),
        Op::Binary(BinaryOp::Add) => linear::gemm_with_bias(n).unwrap_or_else(|| n.pass("Add")),
        Op::Binary(op) => elementwise::binary(n, *op),
        Op::Where => n.pass("Where"),
        Op::Cast(cast) => elementwise::cast(n, cast),
        Op::BitCast(to) => n
            .pass("BitCast")
            .int("to", element_code(*to).into())
            .since(26),

        Op::Shape => n.pass("Shape"),
        Op::Range => n.node("Range", &[0, 1, 2].map(|index| n.scalar(index))),
        Op::Reshape { zero_copies } => indexing::reshape(n, *zero_copies),
        Op::Flatten { axis } => n.pass("Flatten").int("axis", *axis),
        // ONNX reads an empty list as no list.
        Op::Squeeze | Op::Unsqueeze if n.known_ints(1).is_some_and(|axes| axes.is_empty()) => {
            n.identity()
        }
        Op::Squeeze => n.with_lists("Squeeze"),
        Op::Unsqueeze => n.with_lists("Unsqueeze"),
        Op::Transpose(permutation) => n.pass("Transpose").counts("perm", permutation),
        Op::Expand => n.with_lists("Expand"),
        Op::Slice => n.with_lists("Slice"),
        Op::Concat { axis } => n.pass("Concat").int("axis", *axis),
        Op::Gather { axis } => n.pass("Gather").int("axis", *axis),
        Op::GatherNd { batch_dims } => n
            .node("GatherND", &[n.operand(0), n.indices(1)])
            .count("batch_dims", *batch_dims),
        Op::GatherElements { axis } => n.pass("GatherElements").int("axis", *axis),
        Op::ScatterElements { axis, combine } => {
            indexing::scatter(n.pass("ScatterElements").int("axis", *axis), *combine)?
        }
        Op::ScatterNd { combine } => indexing::scatter(
            n.node("ScatterND", &[n.operand(0), n.indices(1), n.operand(2)]),
            *combine,
        )?,
        Op::Pad(mode) => indexing::pad(n, *mode)?,
        Op::Tile => n.with_lists("Tile"),

        Op::ArgExtreme {
            axis,
            greatest,
            last,
        } => n
            .pass(if *greatest { "ArgMax" } else { "ArgMin" })
            .int("axis", *axis)
            .flag("select_last_index", *last),
        Op::TopK { axis, greatest } => n
            .with_lists("TopK")
            .int("axis", *axis)
            .int("largest", (*greatest).into()),
        Op::Unique { axis, sorted } => n
            .pass("Unique")
            .int("axis", *axis)
            .int("sorted", (*sorted).into()),
        Op::NonZero => n.pass("NonZero"),
        Op::NonMaxSuppression { centred } => {
            indexing::non_max_suppression(n).flag("center_point_box", *centred)
        }

        Op::Reduce(reduce) => reductions::reduce(n, reduce),
        Op::MatMul(matmul) => linear::matmul(n, matmul),
        Op::Conv(conv) => windows::conv(n, n.pass("Conv"), conv)?,
        Op::Pool(pool) => windows::pool(n, pool)?,
        Op::ArgMaxPool { pool, column_major } => windows::pool(n, pool)?
            .flag("storage_order", *column_major)
            .skipping_an_output(),
        Op::ConvTranspose(conv) => windows::conv_transpose(n, conv)?,
        Op::Resize(resize) => sampling::resize(n, resize)?,
        Op::GridSample(sample) => sampling::grid_sample(n, sample)?,
        Op::RoiPool(pool) => sampling::roi_pool(n, pool)?,
        Op::Recurrent(layer) => recurrent::layer(n, layer)?,
        Op::Cumulate(cumulate) => reductions::cumulate(n, cumulate)?,
        Op::Det => n.pass("Det"),
        Op::Dft { inverse, onesided } => reductions::dft(n)
            .flag("inverse", *inverse)
            .flag("onesided", *onesided),
        Op::Random(random) => {
            let op_type = match random.distribution {
                Distribution::Uniform => "RandomUniformLike",
                Distribution::Normal => "RandomNormalLike",
                other => return Err(unknown(other)),
            };
            let like = n
                .node("ConstantOfShape", &[n.list(0)])
                .giving(DType::F32)
                .add();
            let draw = n
                .node(op_type, &[like])
                .int("dtype", element_code(random.dtype).into());
            random
                .seed
                .into_iter()
                .fold(draw, |draw, seed| draw.float("seed", seed))
        }
        Op::Softmax { axis } => n.pass("Softmax").int("axis", *axis),
        Op::LayerNorm(norm) => reductions::layer_norm(n, norm),
        Op::RmsNorm(norm) => reductions::rms_norm(n, norm),
        Op::Attention(attributes) => attention::attention(n, attributes),

        Op::Quantize(quantization) => quantized::quantize(n, quantization),
        Op::Dequantize(quantization) => quantized::dequantize(n, quantization),
        Op::DynamicQuantize => n.pass("DynamicQuantizeLinear"),
        Op::MatMulInteger => n.pass("MatMulInteger"),
        Op::ConvInteger(conv) => windows::conv(n, quantized::conv_integer(n), conv)?,

        Op::If { then, otherwise } => nested::branch(n, then, otherwise)?,
        Op::Loop { body, carried } => nested::repeat(n, body, *carried)?,
        Op::Sequence(op) => containers::sequence(n, *op)?,
        Op::Optional(op) => containers::optional(n, op)?,
        Op::Custom(operator) => custom::node(n, operator)?,
        Op::Probe(_) => {
            return Err(unexportable!(
                "a probe's callback cannot be written; export the graph without it"
            ));
        }
        other => return Err(unknown(other)),
    })
}
