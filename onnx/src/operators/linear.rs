//! Matrix products.

use tindra_ir::Op;
use tindra_ir::op::MatMul;

use super::{Operator, one};
use crate::error::{Result, ensure};
use crate::import::{Node, Term};

pub const TABLE: &[Operator] = &[
    one("Det", "", |n| n.pass(Op::Det)),
    one("Einsum", "equation", super::einsum::einsum),
    one("Gemm", "alpha beta broadcast transA transB", gemm),
    one("GroupedMatMul", "transB", grouped_matmul),
    one("MatMul", "", |n| n.pass(Op::MatMul(MatMul::default()))),
];

/// With the last two axes swapped; a vector stays as it is.
pub fn swap_last_two(x: Term<'_>, rank: usize) -> Term<'_> {
    if rank < 2 {
        x
    } else {
        x.transpose(
            &(0..rank - 2)
                .chain([rank - 1, rank - 2])
                .collect::<Vec<_>>(),
        )
    }
}

pub fn gemm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (mut a, b) = (n.input(0), n.input(1));
    ensure!(
        b.rank().is_none_or(|rank| rank == 2),
        "B must be a matrix, not {}",
        b.fact().ty()
    );
    if n.flag("transA", false) {
        a = swap_last_two(
            a,
            if n.opset < 29 {
                2
            } else {
                a.known_rank()? as usize
            },
        );
    }
    let product = if n.flag("transB", false) {
        a.matmul_transposed(b)
    } else {
        a.matmul(b)
    };
    let beta = n.real("beta", 1.0);
    Ok(product.scaled(n.real("alpha", 1.0)).plus(
        n.optional(2)
            .filter(|_| beta != 0.0)
            .map(|c| c.scaled(beta)),
    ))
}

fn grouped_matmul<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (rows, groups) = (n.input(0).unsqueeze(&[1, 2]), n.input(2));
    let weights = n.input(1).gather(groups, 0);
    let products = if n.flag("transB", false) {
        rows.matmul_transposed(weights)
    } else {
        rows.matmul(weights)
    };
    Ok(products
        .squeeze(&[2])
        .plus(n.optional(3).map(|bias| bias.gather(groups, 0))))
}
