//! Layers whose weights are inputs.

use tindra_ir::op::{Cell, Direction, Recurrent};
use tindra_ir::{DType, Op, ValueId};

use super::convolution::{any_geometry, depthwise};
use super::harness::{Case, check};
use super::products::bytes;

fn weights(case: &mut Case, shape: &[usize], depth: usize) -> ValueId {
    let bound = 2.0 / (depth as f32).sqrt();
    case.input_of(shape, |rng| (rng.f32() * 2.0 - 1.0) * bound)
}

#[test]
fn convolutions() {
    check(150, |case| {
        let (conv, image, filters) = match case.rng.bool() {
            true => any_geometry(case),
            false => depthwise(case),
        };
        let operands = [
            case.input(&image),
            weights(case, &filters, filters[1..].iter().product()),
            case.parameter(&filters[..1]),
        ];
        let given = case.rng.usize(2..=3);
        let y = case.add(Op::Conv(conv), &operands[..given]);
        let y = case.epilogue(y, 1);
        case.output(y);
    });
}

#[test]
fn recurrent_layers_with_or_without_peepholes() {
    check(100, |case| {
        let gru = Cell::Gru {
            linear_before_reset: case.rng.bool(),
        };
        let lstm = Cell::Lstm {
            coupled: case.rng.bool(),
        };
        let cell = case.pick(&[Cell::Rnn, gru, lstm, lstm]);
        let direction = case.pick(&[Direction::Forward, Direction::Reverse, Direction::Both]);
        let [steps, batch, features, hidden] = [5, 8, 12, 20].map(|most| case.size(most));
        let (directions, width) = (direction.count(), cell.gates() * hidden);
        let mut operands = vec![
            case.input(&[steps, batch, features]),
            weights(case, &[directions, width, features], features),
            weights(case, &[directions, width, hidden], hidden),
            case.parameter(&[directions, 2 * width]),
            case.input_of(&[batch], |rng| rng.i32(0..=steps as i32)),
            case.input(&[directions, batch, hidden]),
        ];
        if cell == lstm {
            operands.push(case.input(&[directions, batch, hidden]));
            if case.rng.bool() {
                operands.push(case.parameter(&[directions, 3 * hidden]));
            }
        }
        case.output_all(Op::Recurrent(Recurrent::new(cell, direction)), &operands);
    });
}

#[test]
fn products_of_bytes() {
    check(60, |case| {
        let [batch, rows, depth, columns] = [3, 20, 70, 40].map(|most| case.size(most));
        let [a_dtype, b_dtype] = [(); 2].map(|()| case.pick(&[DType::U8, DType::I8]));
        let operands = [
            (a_dtype, vec![batch, rows, depth]),
            (b_dtype, vec![batch, depth, columns]),
            (a_dtype, vec![]),
            (b_dtype, case.pick(&[vec![], vec![columns]])),
        ]
        .map(|(dtype, shape)| {
            let tensor = bytes(case, dtype, &shape, 127);
            case.feed(tensor)
        });
        case.output_all(Op::MatMulInteger, &operands);
    });
}
