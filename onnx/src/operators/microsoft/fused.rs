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
        Ok((n.input(0) + n.input(1)).unary(UnaryOp::Gelu))
    })
    .of(DOMAIN),
    many("EmbedLayerNormalization", "epsilon mask_index_type", |n| {
        refuse_beyond(n, 9, 3, &[])?;
        embed(n, &|_, x| x, n.optional(8))
    })
    .of(DOMAIN),
    one("FastGelu", "", |n| {
        Ok(n.input(0).plus(n.optional(1)).unary(UnaryOp::GeluTanh))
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
            activated(
                n,
                gemm(n)?,
                &[n.float("activation_alpha"), n.float("activation_beta")]
                    .into_iter()
                    .flatten()
                    .collect::<Vec<_>>(),
            )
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
        Ok(swish(n.input(0), n.real("alpha", 1.702)))
    })
    .of(DOMAIN),
    many("SkipLayerNormalization", "epsilon", |n| {
        skip_norm(n, Op::LayerNorm(norm(n)), 4)
    })
    .of(DOMAIN)
    .but(STATISTICS),
    many("SkipSimplifiedLayerNormalization", "epsilon", |n| {
        skip_norm(n, Op::RmsNorm(norm(n)), 3)
    })
    .of(DOMAIN)
    .but(STATISTICS),
];

const STATISTICS: &str = "not the outputs `mean` and `inv_std_var`";

fn norm(n: &Node<'_, '_>) -> Norm {
    Norm::new(-1, n.float("epsilon").unwrap_or(1e-12))
}

/// The norm's own parameters come before the input at `bias`.
fn skip_norm<'a>(n: &Node<'_, 'a>, op: Op, bias: usize) -> Result<Vec<Term<'a>>> {
    refuse_beyond(n, bias + 1, 4, &[])?;
    if n.proto
        .output
        .iter()
        .take(3)
        .skip(1)
        .any(|name| !name.is_empty())
    {
        return Err(unsupported!("the outputs mean and inv_std_var"));
    }
    // The bias goes first, next to the product that it belongs to.
    let sum = n.input(0).plus(n.optional(bias)) + n.input(1);
    let parameters: Vec<_> = std::iter::once(n.input(2))
        .chain(n.optional(3).filter(|_| bias > 3))
        .collect();
    Ok(vec![sum.apply(op, &parameters), sum, sum, sum])
}

/// `real` gives the real values of what was read from the input at an index.
pub fn embed<'a>(
    n: &Node<'_, 'a>,
    real: &dyn Fn(usize, Term<'a>) -> Term<'a>,
    positions: Option<Term<'a>>,
) -> Result<Vec<Term<'a>>> {
    let ids = n.input(0);
    let rows = |table: usize, indices: Term<'a>| real(table, n.input(table).gather(indices, 0));
    let sum = rows(2, ids) + rows(3, positions.unwrap_or_else(|| ids.size(1).range_from(0)));
    let sum = sum.plus(n.optional(1).map(|segments| rows(4, segments)));
    let lengths = match n.optional(7) {
        Some(mask) => mask
            .equals(1)
            .cast(DType::I32)
            .reduce(ReduceOp::Sum, &[1], false),
        None => n.number(DType::I32, 0.0).expand(list![ids.size(0)]),
    };
    Ok(vec![
        sum.apply(
            Op::LayerNorm(norm(n)),
            &[5, 6].map(|index| real(index, n.input(index))),
        ),
        lengths,
        sum,
    ])
}

fn activated<'a>(n: &Node<'_, 'a>, y: Term<'a>, parameters: &[f32]) -> Result<Term<'a>> {
    Ok(match (n.text("activation").as_deref(), parameters) {
        (None | Some(""), _) => y,
        (Some("Clip"), &[min, max]) => y.unary(UnaryOp::Clip { min, max }),
        (Some("Clip"), _) => return Err(invalid!("Clip needs two parameters")),
        (Some(name), _) => y.unary(activation(
            name,
            &mut parameters.iter(),
            &mut parameters.iter().skip(1),
        )?),
    })
}

fn fused_conv<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    refuse_beyond(n, 4, 1, &[])?;
    let y = n.input(0).apply(
        Op::Conv(conv(n, n.input(1))?),
        &[&[n.input(1)], n.optional(2).as_slice()].concat(),
    );
    activated(
        n,
        y.plus(n.optional(3)),
        n.floats("activation_params").unwrap_or_default(),
    )
}

fn fused_matmul<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    // With a transposed batch, the first axis holds the rows.
    let operand = |index: usize, flag: &str| -> Result<Term<'a>> {
        let x = n.input(index);
        if !n.flag(flag, false) {
            return Ok(x);
        }
        let rank = x.known_rank()? as usize;
        ensure!(rank >= 3, "{flag} needs a batch axis");
        Ok(x.transpose(&(1..rank - 1).chain([0, rank - 1]).collect::<Vec<_>>()))
    };
    let (a, b) = (operand(0, "transBatchA")?, operand(1, "transBatchB")?);
    let a = if n.flag("transA", false) {
        swap_last_two(a, a.known_rank()? as usize)
    } else {
        a
    };
    let product = if n.flag("transB", false) && b.rank() != Some(1) {
        a.matmul_transposed(b)
    } else {
        a.matmul(b)
    };
    Ok(product.scaled(n.real("alpha", 1.0)))
}
