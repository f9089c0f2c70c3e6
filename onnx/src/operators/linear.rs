//! Matrix products.

use tindra_ir::Op;

use super::spellings::ALLOWS_INT8;
use super::{Operator, one};
use crate::error::{Result, ensure};
use crate::import::{Node, Term};

pub const TABLE: &[Operator] = &[
    one("Det", "", |n| n.pass(Op::Det)),
    one("Einsum", "equation", super::einsum::einsum),
    one("Gemm", "alpha beta broadcast transA transB", gemm).ignoring("broadcast"),
    one("GroupedMatMul", "transB", grouped_matmul),
    one("MatMul", "", |n| {
        n.pass(n.product(false, n.flag(ALLOWS_INT8, false)))
    }),
];

/// With the last two axes swapped; a vector stays as it is.
pub fn swap_last_two(x: Term<'_>, rank: usize) -> Term<'_> {
    if rank < 2 {
        return x;
    }
    let mut permutation: Vec<_> = (0..rank).collect();
    permutation.swap(rank - 2, rank - 1);
    x.transpose(&permutation)
}

pub fn gemm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([mut a, b], [c]) = n.required_and_optional();
    ensure!(
        b.rank().is_none_or(|rank| rank == 2),
        "B must be a matrix, not {}",
        b.fact().ty()
    );
    if n.flag("transA", false) {
        // From opset 29 on, A may have batch axes.
        let rank = if n.opset < 29 {
            2
        } else {
            a.known_rank()? as usize
        };
        a = swap_last_two(a, rank);
    }
    let product = if n.flag("transB", false) {
        a.matmul_transposed(b)
    } else {
        a.matmul(b)
    };
    let beta = n.float_or("beta", 1.0);
    let mut y = product.scaled(n.float_or("alpha", 1.0));
    if let Some(c) = c
        && beta != 0.0
    {
        y = y + c.scaled(beta);
    }
    Ok(y)
}

/// Multiplies each row by the weights of each of the groups that it names.
fn grouped_matmul<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([input, weights, group_indices], [bias]) = n.required_and_optional();
    let rows = input.unsqueeze(&[1, 2]);
    let weights = weights.gather(group_indices, 0);
    let products = if n.flag("transB", false) {
        rows.matmul_transposed(weights)
    } else {
        rows.matmul(weights)
    };
    let y = products.squeeze(&[2]);
    Ok(y.plus(bias.map(|bias| bias.gather(group_indices, 0))))
}
