//! Fusions of standard operators, taken apart again: each backend makes its own.

use tindra_ir::op::{Norm, ReduceOp, UnaryOp};
use tindra_ir::{DType, Op};

use super::DOMAIN;
use crate::error::{Result, ensure, invalid};
use crate::import::{Node, Term, list};
use crate::operators::elementwise::{
    SELU_ALPHA, SELU_GAMMA, celu, formula, scaled_elu, swish, thresholded_relu,
};
use crate::operators::legacy::{parametric_softplus, scaled_tanh};
use crate::operators::linear::{gemm, swap_last_two};
use crate::operators::norms::statistics;
use crate::operators::recurrent::activation;
use crate::operators::windows::conv;
use crate::operators::{Operator, many, one};

pub const TABLE: &[Operator] = &[
    one("BiasGelu", "", |n| {
        let [x, bias] = n.required_inputs();
        Ok((x + bias).unary(UnaryOp::Gelu))
    })
    .of(DOMAIN),
    many("EmbedLayerNormalization", "epsilon mask_index_type", |n| {
        let [position_ids] = n.input_slots_from(8);
        embed_layer_norm(n, &|_, x| x, position_ids.optional())
    })
    .of(DOMAIN)
    .ignoring("mask_index_type"),
    one("FastGelu", "", |n| {
        let ([x], [bias]) = n.required_and_optional();
        Ok(x.plus(bias).unary(UnaryOp::GeluTanh))
    })
    .of(DOMAIN),
    one("FusedConv", FUSED_CONV_ATTRIBUTES, |n| {
        let ([x, w], [b, z]) = n.required_and_optional();
        fused_conv(n, [x, w], [b, z])
    })
    .of(DOMAIN),
    one(
        "FusedGemm",
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
        |n| {
            let names = ["activation_alpha", "activation_beta", "activation_gamma"];
            activated(n, gemm(n)?, names.map(|name| n.float(name)))
        },
    )
    .of(DOMAIN),
    one(
        "FusedMatMul",
        "alpha transA transB transBatchA transBatchB",
        fused_matmul,
    )
    .of(DOMAIN),
    one("Gelu", "", |n| n.pass(Op::Unary(UnaryOp::Gelu))).of(DOMAIN),
    one("QuickGelu", "alpha", |n| {
        Ok(swish(n.first_input(), n.float_or("alpha", 1.702)))
    })
    .of(DOMAIN),
    many("SkipLayerNormalization", "epsilon", |n| {
        let ([input, skip, gamma], [beta, bias]) = n.required_and_optional();
        let sum = skip_sum(input, skip, bias);
        let output = sum.apply_with_optional(Op::LayerNorm(norm(n)), &[gamma], beta);
        Ok(skip_outputs(n, output, sum, true))
    })
    .of(DOMAIN),
    many("SkipSimplifiedLayerNormalization", "epsilon", |n| {
        let ([input, skip, gamma], [bias]) = n.required_and_optional();
        let sum = skip_sum(input, skip, bias);
        let output = sum.apply(Op::RmsNorm(norm(n)), &[gamma]);
        Ok(skip_outputs(n, output, sum, false))
    })
    .of(DOMAIN),
    one("TransposeMatMul", "alpha transA transB", fused_matmul).of(DOMAIN),
];

pub const FUSED_CONV_ATTRIBUTES: &str =
    "activation activation_params auto_pad dilations group kernel_shape pads strides";

fn norm(n: &Node<'_, '_>) -> Norm {
    Norm::new(-1, n.float("epsilon").unwrap_or(1e-12))
}

fn skip_sum<'a>(input: Term<'a>, skip: Term<'a>, bias: Option<Term<'a>>) -> Term<'a> {
    // The bias goes first, next to the matrix product that it belongs to.
    input.plus(bias) + skip
}

/// The output, the mean, the inverse of the standard deviation, and the sum.
fn skip_outputs<'a>(
    n: &Node<'_, 'a>,
    output: Term<'a>,
    sum: Term<'a>,
    is_centred: bool,
) -> Vec<Term<'a>> {
    // Hardly any model reads the statistics, and any term can hold their places.
    let [mean, inv_std_var] = if n.uses_output(1) || n.uses_output(2) {
        statistics(sum, &norm(n), is_centred).map(|x| x.cast(DType::F32))
    } else {
        [sum; 2]
    };
    vec![output, mean, inv_std_var, sum]
}

/// The learned inputs of `EmbedLayerNormalization`, in the order of its schema.
#[derive(Clone, Copy)]
pub enum EmbedWeight {
    Word,
    Position,
    Segment,
    Gamma,
    Beta,
}

/// Sums the embeddings of words, positions and segments, and normalises the sum. `dequantize` gives
/// the real values of what was read from one of the weights.
pub fn embed_layer_norm<'a>(
    n: &Node<'_, 'a>,
    dequantize: &dyn Fn(EmbedWeight, Term<'a>) -> Term<'a>,
    position_ids: Option<Term<'a>>,
) -> Result<Vec<Term<'a>>> {
    let [input_ids, segment_ids, word_embedding, position_embedding] = n.input_slots();
    let [segment_embedding, gamma, beta, mask] = n.input_slots_from(4);
    let input_ids = input_ids.required();

    let words = word_embedding.required().gather(input_ids, 0);
    let words = dequantize(EmbedWeight::Word, words);
    let position_ids = position_ids.unwrap_or_else(|| input_ids.size(1).range_from(0));
    let positions = position_embedding.required().gather(position_ids, 0);
    let mut sum = words + dequantize(EmbedWeight::Position, positions);
    if let Some(segment_ids) = segment_ids.optional() {
        let segments = segment_embedding.required().gather(segment_ids, 0);
        sum = sum + dequantize(EmbedWeight::Segment, segments);
    }

    // The second output counts the ones in each row of the mask.
    let mask_index = match mask.optional() {
        Some(mask) => mask
            .equals(1)
            .cast(DType::I32)
            .reduce(ReduceOp::Sum, &[1], false),
        None => n.number(DType::I32, 0.0).expand(list![input_ids.size(0)]),
    };
    let op = Op::LayerNorm(norm(n));
    let gamma = dequantize(EmbedWeight::Gamma, gamma.required());
    let beta = dequantize(EmbedWeight::Beta, beta.required());
    Ok(vec![sum.apply(op, &[gamma, beta]), mask_index, sum])
}

/// Applies the function that the attribute `activation` names, if any.
fn activated<'a>(
    n: &Node<'_, 'a>,
    y: Term<'a>,
    [alpha, beta, gamma]: [Option<f32>; 3],
) -> Result<Term<'a>> {
    let name = n.text("activation").unwrap_or_default();
    let alpha_or = |default: f32| f64::from(alpha.unwrap_or(default));
    let both = || {
        let both = alpha.zip(beta);
        both.ok_or_else(|| invalid!("the activation {name} needs two parameters"))
    };
    Ok(match name.as_str() {
        "" => y,
        "Celu" => celu(y, alpha_or(1.0)),
        "Clip" => {
            let (min, max) = both()?;
            y.unary(UnaryOp::Clip { min, max })
        }
        "HardSwish" => y.unary(UnaryOp::HardSwish),
        "ParametricSoftplus" => parametric_softplus(y, both()?),
        "ScaledTanh" => scaled_tanh(y, both()?),
        "Selu" => {
            let gamma = gamma.unwrap_or(SELU_GAMMA);
            scaled_elu(y, alpha.unwrap_or(SELU_ALPHA), gamma.into())
        }
        "Softsign" => formula(y, |y| y / (y.abs() + 1)),
        "ThresholdedRelu" => thresholded_relu(y, alpha_or(1.0)),
        _ => y.unary(activation(&name, &mut alpha.iter(), &mut beta.iter())?),
    })
}

/// A convolution with the bias `b`, plus `z`, and then activated.
pub fn fused_conv<'a>(
    n: &Node<'_, 'a>,
    [x, w]: [Term<'a>; 2],
    [b, z]: [Option<Term<'a>>; 2],
) -> Result<Term<'a>> {
    let y = x.apply_with_optional(Op::Conv(conv(n, w)?), &[w], b);
    let parameters = n.floats("activation_params").unwrap_or_default();
    activated(n, y.plus(z), [0, 1, 2].map(|k| parameters.get(k).copied()))
}

fn fused_matmul<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [a, b] = n.input_slots();
    // With a transposed batch, the first axis holds the rows.
    let batch_first = |x: Term<'a>, flag: &str| -> Result<Term<'a>> {
        if !n.flag(flag, false) {
            return Ok(x);
        }
        let rank = x.known_rank()? as usize;
        ensure!(rank >= 3, "{flag} needs a batch axis");
        let permutation: Vec<_> = (1..rank - 1).chain([0, rank - 1]).collect();
        Ok(x.transpose(&permutation))
    };
    let mut a = batch_first(a.required(), "transBatchA")?;
    let b = batch_first(b.required(), "transBatchB")?;
    if n.flag("transA", false) {
        a = swap_last_two(a, a.known_rank()? as usize);
    }
    let product = if n.flag("transB", false) && b.rank() != Some(1) {
        a.matmul_transposed(b)
    } else {
        a.matmul(b)
    };
    Ok(product.scaled(n.float_or("alpha", 1.0)))
}
