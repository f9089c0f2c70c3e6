//! Weights that are quantized in blocks.

use tindra_ir::op::{BinaryOp, MatMul, Quantization};
use tindra_ir::{DType, Op, Tensor, ValueId};

use super::harness::{Case, check};

fn codes(case: &mut Case, dtype: DType, shape: &[usize]) -> ValueId {
    let count: usize = shape.iter().product();
    let mut bytes: Vec<u8> = (0..dtype.bytes_for(shape).unwrap())
        .map(|_| case.rng.u8(..))
        .collect();
    if let (Some(last), used @ 1..) = (bytes.last_mut(), count * dtype.bits() % 8) {
        *last &= (1 << used) - 1;
    }
    case.builder
        .constant(Tensor::from_bytes(dtype, shape, &bytes).unwrap())
        .unwrap()
}

/// `[columns, depth]` if it `is_by_column`, and otherwise `[depth, columns]`.
fn weights(case: &mut Case, columns: usize, depth: usize, is_by_column: bool) -> ValueId {
    // Unoptimised, the interpreter dequantizes the weights.
    case.may_fall_back = !case.optimizes;
    let dtype = case.pick(&[
        DType::U2,
        DType::U4,
        DType::U4,
        DType::I4,
        DType::U8,
        DType::I8,
    ]);
    let block = case.pick(&[16, 32, 32, 64, 128]);
    let oriented = |along| {
        if is_by_column {
            [columns, along]
        } else {
            [along, columns]
        }
    };
    let per_block = oriented(depth.div_ceil(block));
    let quantized = codes(case, dtype, &oriented(depth));
    let scales = case.weights(&per_block, depth << (2 * dtype.bits()));
    let shape = case.pick(&[&per_block[..], &[]]);
    let zero_points = codes(case, dtype, shape);
    let quantization = Quantization::blocked(i64::from(is_by_column), block);
    case.add(
        Op::Dequantize(quantization),
        &[quantized, scales, zero_points],
    )
}

fn product(is_by_column: bool, allows_int8: bool) -> Op {
    let mut product = MatMul::default();
    product.transpose_b = is_by_column;
    product.allows_int8 = allows_int8;
    Op::MatMul(product)
}

fn rows(case: &mut Case) -> usize {
    let many = case.size(70);
    case.pick(&[1, 1, 2, 3, many])
}

#[test]
fn products_with_float_activations() {
    check(150, |case| {
        let (rows, columns, depth) = (rows(case), case.size(90), 16 * case.size(40));
        let is_by_column = case.rng.bool();
        let (x, w) = (
            case.input(&[rows, depth]),
            weights(case, columns, depth, is_by_column),
        );
        let y = case.add(product(is_by_column, false), &[x, w]);
        let y = case.epilogue(y, 1);
        case.output(y);
    });
}

/// Whole numbers whose greatest in each block is 127 lose nothing in 8 bits.
#[test]
fn products_with_int8_activations() {
    check(150, |case| {
        let (rows, columns, depth) = (rows(case), case.size(90), 32 * case.size(24));
        let mut index = 0;
        let x = case.input_of(&[rows, depth], |rng| {
            let (block, offset) = (index / 32, index % 32);
            index += 1;
            let whole = if offset == 7 { -127 } else { rng.i8(-127..) };
            f32::from(whole) / f32::from(32u8 << (block % 3))
        });
        let is_by_column = case.rng.bool();
        for _ in 0..case.pick(&[1, 1, 3]) {
            let w = weights(case, columns, depth, is_by_column);
            let y = case.add(product(is_by_column, true), &[x, w]);
            let y = case.epilogue(y, 1);
            case.output(y);
        }
        // The zero point's share is taken off afterwards, which cancels some digits.
        case.tolerance = 2e-5;
    });
}

#[test]
fn products_with_a_table_of_levels() {
    check(40, |case| {
        let (rows, columns, blocks) = (rows(case), case.size(50), case.size(6));
        case.may_fall_back = !case.optimizes;
        let block = case.pick(&[16, 64]);
        let quantized = codes(case, DType::U4, &[columns, blocks, block]);
        let indices = case.builder.cast(quantized, DType::I32).unwrap();
        let levels = case.constant(&[16]);
        let looked_up = case.add(Op::Gather { axis: 0 }, &[levels, indices]);
        let scales = case.weights(&[columns, blocks, 1], blocks * block);
        let w = case
            .builder
            .binary(BinaryOp::Mul, looked_up, scales)
            .unwrap();
        let w = case
            .builder
            .reshape(w, &[columns.into(), (blocks * block).into()])
            .unwrap();
        let x = case.input(&[rows, blocks * block]);
        let y = case.add(product(true, false), &[x, w]);
        case.output(y);
    });
}

#[test]
fn an_embedding_that_is_tied_to_a_product() {
    check(60, |case| {
        let (rows, columns, depth) = (rows(case), case.size(90), 16 * case.size(12));
        let w = weights(case, columns, depth, true);
        let bound = columns as i64;
        let ids = case.input_of(&[rows], |rng| rng.i64(-bound..bound));
        let embedded = case.add(Op::Gather { axis: 0 }, &[w, ids]);
        let y = case.add(product(true, false), &[embedded, w]);
        case.output(embedded);
        case.output(y);
    });
}
