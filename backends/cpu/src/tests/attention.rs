use tindra_ir::Op;
use tindra_ir::op::Attention;

use super::harness::{Case, check};

fn attend(case: &mut Case, queries: usize, keys: usize) {
    let (batch, key_heads, group) = (case.pick(&[1, 2]), case.pick(&[1, 2]), case.pick(&[1, 3]));
    let (depth, value_depth, heads) =
        (case.size(33), case.pick(&[1, 9, 16, 70]), key_heads * group);
    let shapes = [
        [batch, heads, queries, depth],
        [batch, key_heads, keys, depth],
        [batch, key_heads, keys, value_depth],
    ];
    let mut operands = shapes.map(|shape| case.input(&shape)).to_vec();
    if case.rng.usize(..4) > 0 {
        let shape = case.pick(&[
            vec![batch, 1, 1, keys],
            vec![queries, keys],
            vec![batch, heads, queries, keys],
            vec![queries, 1],
        ]);
        let (mut mask, hidden) = (
            case.floats(&shape),
            case.pick(&[f32::NEG_INFINITY, f32::MIN]),
        );
        for row in mask
            .as_mut_slice::<f32>()
            .unwrap()
            .chunks_mut(shape[shape.len() - 1].max(1))
        {
            // Hides nothing, all of a row, or its start or end, which may be whole blocks.
            let cut = case.rng.usize(..=row.len());
            let part = case.pick(&[0..0, 0..row.len(), 0..cut, cut..row.len()]);
            row[part].fill(hidden);
        }
        operands.push(case.feed(mask));
    }
    let mut attention = Attention::new(case.pick(&[0.125, 3.0]));
    attention.nan_to_zero = case.rng.bool();
    let y = case.add(Op::Attention(attention), &operands);
    case.output(y);
}

#[test]
fn short_sequences() {
    check(200, |case| {
        let (queries, keys) = (
            case.size(40),
            case.size(40) - usize::from(case.rng.usize(..10) == 0),
        );
        attend(case, queries, keys);
    });
}

#[test]
fn several_blocks_of_keys() {
    check(16, |case| {
        let (queries, keys) = case.pick(&[(1, 700), (20, 531), (9, 257), (160, 40)]);
        attend(case, queries, keys);
    });
}

#[test]
fn strips_that_take_several_pieces() {
    check(2, |case| {
        let shapes = [[1, 2, 70, 24], [1, 1, 4200, 24], [1, 1, 4200, 24]];
        let operands = shapes.map(|shape| case.input(&shape));
        let y = case.add(Op::Attention(Attention::new(1.0)), &operands);
        case.output(y);
    });
}

#[test]
fn wide_strips_over_keys_that_overflow_l2() {
    check(1, |case| {
        let shapes = [[1, 2, 515, 64], [1, 1, 4200, 64], [1, 1, 4200, 64]];
        let operands = shapes.map(|shape| case.input(&shape));
        let y = case.add(Op::Attention(Attention::new(1.0)), &operands);
        case.output(y);
    });
}
