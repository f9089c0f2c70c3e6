//! Linear algebra: matrix products, determinants and Fourier transforms.

use tindra_ir::DType::{self, BF16, I8, I16, I32, I64, U8, U16};
use tindra_ir::op::family::Linear;
use tindra_ir::op::{BinaryOp, MatMul};
use tindra_ir::{Graph, NodeId, Op};

use super::IrNode;
use crate::error::Result;
use crate::export::draft::Draft;
use crate::export::support::Support;
use crate::export::writer::Wire;
use crate::operators::spellings::ALLOWS_INT8;

pub fn spell<'a>(n: &IrNode<'a>, op: Linear<'_>) -> Result<Draft<'a>> {
    Ok(match op {
        Linear::MatMul(attributes) => matmul(n, attributes),
        Linear::MatMulInteger => n.pass("MatMulInteger"),
        Linear::Det => n.pass("Det"),
        Linear::Dft { inverse, onesided } => {
            dft(n).flag("inverse", inverse).flag("onesided", onesided)
        }
    })
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    Some(match (op_type, dtype) {
        ("MatMul", I8 | U8 | I16 | U16) => Support::Through(I32),
        ("Det", BF16) => Support::Since(22),
        _ => return None,
    })
}

fn multiplies_float_matrices(graph: &Graph, product: NodeId) -> bool {
    graph
        .operands(product)
        .iter()
        .all(|&x| graph.fact(x).rank() == Some(2) && graph.fact(x).dtype().is_float())
}

/// Whether this is the product of a `Gemm` that was imported, and is written with its bias again.
/// Engines fuse a `Gemm` with what follows, or run it in integers, only if it holds the bias.
pub fn is_part_of_gemm(graph: &Graph, node: NodeId) -> bool {
    let (
        Op::MatMul(MatMul {
            allows_int8: false, ..
        }),
        &[product],
    ) = (graph.op(node), graph.results(node))
    else {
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

/// The `Gemm` for an `Add` whose first operand [is part of one](is_part_of_gemm).
pub fn gemm_with_bias<'a>(n: &IrNode<'a>) -> Option<Draft<'a>> {
    let [product, bias] = n.positions();
    let graph = n.scope.graph;
    let id = graph.producer(n.values()[product])?;
    if !is_part_of_gemm(graph, id) {
        return None;
    }
    let matmul = IrNode { scope: n.scope, id };
    let transposes_b = *graph.op(id) == Op::MatMul(MatMul::transposed_b());
    let gemm = matmul.pass("Gemm").inputs([Some(n.operand(bias))]);
    Some(gemm.flag("transB", transposes_b))
}

fn matmul<'a>(n: &IrNode<'a>, matmul: &MatMul) -> Draft<'a> {
    if !matmul.transpose_b {
        return n.pass("MatMul").flag(ALLOWS_INT8, matmul.allows_int8);
    }
    if multiplies_float_matrices(n.scope.graph, n.id) && !matmul.allows_int8 {
        return n.pass("Gemm").flag("transB", true);
    }
    let [a, b] = n.positions();
    let transposed = match n.fact(b).rank() {
        Some(rank) => {
            let mut permutation: Vec<usize> = (0..rank).collect();
            permutation[rank.saturating_sub(2)..].reverse();
            n.node("Transpose", &[n.operand(b)])
                .counts("perm", &permutation)
                .add()
        }
        None => swap_last_two_of_any_rank(n, n.operand(b)),
    };
    n.node("MatMul", &[n.operand(a), transposed])
        .flag(ALLOWS_INT8, matmul.allows_int8)
}

/// A permutation lists every axis, so the leading ones are merged for it.
fn swap_last_two_of_any_rank(n: &IrNode<'_>, x: Wire) -> Wire {
    let shape = n.shape(x);
    let sizes = |start: i64, end: i64| n.apply("Slice", &[shape, n.ints(&[start]), n.ints(&[end])]);
    let leading = sizes(0, -2);
    let rows = sizes(-2, -1);
    let columns = sizes(-1, i64::MAX);
    let count = n.apply("ReduceProd", &[leading]);
    let matrices = n.reshaping(x, &[count, rows, columns]).add();
    let swapped = n.node("Transpose", &[matrices]).ints("perm", &[0, 2, 1]);
    n.reshaping(swapped.add(), &[leading, columns, rows]).add()
}

fn dft<'a>(n: &IrNode<'a>) -> Draft<'a> {
    let [x, axis, length] = n.positions();
    let draft = n
        .node("DFT", &[n.operand(x)])
        .inputs([n.has(length).then(|| n.scalar(length))]);
    // The axis is an attribute before opset 20, and an input from then on.
    match n.known_ints(axis) {
        Some(axis) if n.opset < 20 => draft.int("axis", axis[0]).since(17),
        _ => draft.inputs([Some(n.cast(n.scalar(axis), I64))]).since(20),
    }
}
