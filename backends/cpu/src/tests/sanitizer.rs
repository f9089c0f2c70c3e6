use tindra_ir::op::UnaryOp;
use tindra_ir::{DType, TensorType};

use super::harness::check;
use crate::program::poison::HIDDEN_ELEMENTS;

#[test]
#[ignore = "the sanitizer ends the process, which .ci/sanitize expects"]
fn a_tile_reads_one_element_too_far() {
    HIDDEN_ELEMENTS.set(1);
    check(1, |case| {
        let rows = case.floats(&[12, 32]);
        let x = case.feed_as(rows, TensorType::new(DType::F32, [12, 32]));
        let in_arena = case.builder.unary(UnaryOp::Sigmoid, x).unwrap();
        let weights = case.constant(&[32, 64]);
        let y = case.builder.matmul(in_arena, weights).unwrap();
        case.output(y);
    });
}
