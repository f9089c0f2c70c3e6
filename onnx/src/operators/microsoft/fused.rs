//! Fusions of standard operators, taken apart again: each backend makes its own.

use tindra_ir::op::{Norm, ReduceOp, UnaryOp};
use tindra_ir::{DType, Op};

use super::{DOMAIN, refuse_beyond};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::import::{Node, Term, list};
use crate::operators::elementwise::swish;
use crate::operators::linear::{gemm, swap_last_two};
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
        refuse_beyond(n, 9, 3, &[])?;
        let [position_ids] = n.input_slots_from(8);
        embed_layer_norm(n, &|_, x| x, position_ids.optional())
    })
    .of(DOMAIN),
    one("FastGelu", "", |n| {
        let ([x], [bias]) = n.required_and_optional();
        Ok(x.plus(bias).unary(UnaryOp::GeluTanh))
    })
    .of(DOMAIN),
    one(
        "FusedConv",
        "activation activation_params auto_pad dilations group kernel_shape pads strides",
        fused_conv,
    )
    .of(DOMAIN),
    one(
        "FusedGemm",
        "activation activation_alpha activation_beta alpha beta transA transB",
        |n| {
            let y = gemm(n)?;
            let mut parameters = Vec::new();
            parameters.extend(n.float("activation_alpha"));
            parameters.extend(n.float("activation_beta"));
            activated(n, y, &parameters)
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
        let op = Op::LayerNorm(norm(n));
        refuse_beyond(n, 5, 4, &[])?;
        refuse_statistics(n)?;
        let ([input, skip, gamma], [beta, bias]) = n.required_and_optional();
        let sum = skip_sum(input, skip, bias);
        Ok(skip_outputs(
            sum.apply_with_optional(op, &[gamma], beta),
            sum,
        ))
    })
    .of(DOMAIN)
    .but(STATISTICS),
    many("SkipSimplifiedLayerNormalization", "epsilon", |n| {
        let op = Op::RmsNorm(norm(n));
        refuse_beyond(n, 4, 4, &[])?;
        refuse_statistics(n)?;
        let ([input, skip, gamma], [bias]) = n.required_and_optional();
        let sum = skip_sum(input, skip, bias);
        Ok(skip_outputs(sum.apply(op, &[gamma]), sum))
    })
    .of(DOMAIN)
    .but(STATISTICS),
];

const STATISTICS: &str = "not the outputs `mean` and `inv_std_var`";

fn norm(n: &Node<'_, '_>) -> Norm {
    Norm::new(-1, n.float("epsilon").unwrap_or(1e-12))
}

/// Refuses a skip normalisation whose second or third output is used.
fn refuse_statistics(n: &Node<'_, '_>) -> Result<()> {
    if n.uses_output(1) || n.uses_output(2) {
        return Err(unsupported!("the outputs mean and inv_std_var"));
    }
    Ok(())
}

fn skip_sum<'a>(input: Term<'a>, skip: Term<'a>, bias: Option<Term<'a>>) -> Term<'a> {
    // The bias goes first, next to the matrix product that it belongs to.
    input.plus(bias) + skip
}

/// The sum is the fourth output. It also fills the places of the two that are never used.
fn skip_outputs<'a>(output: Term<'a>, sum: Term<'a>) -> Vec<Term<'a>> {
    vec![output, sum, sum, sum]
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
fn activated<'a>(n: &Node<'_, 'a>, y: Term<'a>, parameters: &[f32]) -> Result<Term<'a>> {
    let op = match (n.text("activation").as_deref(), parameters) {
        (None | Some(""), _) => return Ok(y),
        (Some("Clip"), &[min, max]) => UnaryOp::Clip { min, max },
        (Some("Clip"), _) => return Err(invalid!("Clip needs two parameters")),
        (Some(name), _) => {
            let mut alphas = parameters.iter();
            let mut betas = parameters.iter().skip(1);
            activation(name, &mut alphas, &mut betas)?
        }
    };
    Ok(y.unary(op))
}

fn fused_conv<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    refuse_beyond(n, 4, 1, &[])?;
    let ([x, w], [b, z]) = n.required_and_optional();
    let y = x
        .apply_with_optional(Op::Conv(conv(n, w)?), &[w], b)
        .plus(z);
    activated(n, y, n.floats("activation_params").unwrap_or_default())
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
