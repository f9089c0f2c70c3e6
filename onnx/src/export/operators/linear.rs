//! Matrix products.

use tindra_ir::op::{BinaryOp, MatMul};
use tindra_ir::{Graph, NodeId, Op};

use super::Site;
use crate::export::draft::Draft;
use crate::export::writer::Wire;

fn multiplies_float_matrices(graph: &Graph, product: NodeId) -> bool {
    graph
        .operands(product)
        .iter()
        .all(|&x| graph.fact(x).rank() == Some(2) && graph.fact(x).dtype().is_float())
}

/// Whether this is the product of a `Gemm` that was imported, and is written with its bias again.
/// Engines fuse a `Gemm` with what follows, or run it in integers, only if it holds the bias.
pub fn is_part_of_gemm(graph: &Graph, node: NodeId) -> bool {
    let (Op::MatMul(_), &[product]) = (graph.op(node), graph.results(node)) else {
        return false;
    };
    let Some(sum) = graph.sole_reader(product) else {
        return false;
    };
    let (Op::Binary(BinaryOp::Add), &[first, bias]) = (graph.op(sum), graph.operands(sum)) else {
        return false;
    };
    let keeps_shape = graph.fact(graph.results(sum)[0]).ty() == graph.fact(product).ty();
    let loses_no_name = graph.value_name(product).is_none()
        && graph
            .node_name(node)
            .is_none_or(|name| graph.label(sum) == Some(name));
    first == product
        && bias != product
        && keeps_shape
        && loses_no_name
        && multiplies_float_matrices(graph, node)
}

pub fn gemm_with_bias<'a>(n: &Site<'a>) -> Option<Draft<'a>> {
    let graph = n.scope.graph;
    let product = graph
        .producer(n.values()[0])
        .filter(|&product| is_part_of_gemm(graph, product))?;
    let gemm = Site {
        scope: n.scope,
        id: product,
    }
    .pass("Gemm")
    .inputs([Some(n.operand(1))]);
    Some(gemm.flag(
        "transB",
        *graph.op(product) == Op::MatMul(MatMul::transposed_b()),
    ))
}

pub fn matmul<'a>(n: &Site<'a>, matmul: &MatMul) -> Draft<'a> {
    if !matmul.transpose_b {
        return n.pass("MatMul");
    }
    if multiplies_float_matrices(n.scope.graph, n.id) {
        return n.pass("Gemm").flag("transB", true);
    }
    let transposed = match n.fact(1).rank() {
        Some(rank) => {
            let permutation: Vec<usize> = (0..rank).collect();
            let (leading, last_two) = permutation.split_at(rank.saturating_sub(2));
            let permutation: Vec<usize> = leading
                .iter()
                .chain(last_two.iter().rev())
                .copied()
                .collect();
            n.node("Transpose", &[n.operand(1)])
                .counts("perm", &permutation)
                .add()
        }
        None => swap_last_two_of_any_rank(n),
    };
    n.node("MatMul", &[n.operand(0), transposed])
}

/// A permutation lists every axis, so the leading ones are merged for it.
fn swap_last_two_of_any_rank(n: &Site<'_>) -> Wire {
    let shape = n.shape(n.operand(1));
    let sizes = |start: i64, end: i64| n.apply("Slice", &[shape, n.ints(&[start]), n.ints(&[end])]);
    let (leading, rows, columns) = (sizes(0, -2), sizes(-2, -1), sizes(-1, i64::MAX));
    let matrices = n
        .reshaping(
            n.operand(1),
            &[n.apply("ReduceProd", &[leading]), rows, columns],
        )
        .add();
    n.reshaping(
        n.node("Transpose", &[matrices])
            .ints("perm", &[0, 2, 1])
            .add(),
        &[leading, columns, rows],
    )
    .add()
}
