use tindra_ir::op::{Cell, Direction, Recurrent};
use tindra_ir::{Op, Tensor};

use super::harness::check;

#[test]
fn recurrent_layers() {
    let [gru, linear_gru] = [false, true].map(|linear_before_reset| Cell::Gru {
        linear_before_reset,
    });
    check(120, |case| {
        let cell = case.pick(&[Cell::Rnn, gru, linear_gru, Cell::Lstm { coupled: false }]);
        let mut layer = Recurrent::new(
            cell,
            case.pick(&[Direction::Forward, Direction::Reverse, Direction::Both]),
        );
        layer.clip = case.pick(&[None, Some(0.8)]);
        let (steps, batch, features, hidden) =
            (case.size(5), case.size(8), case.size(12), case.size(20));
        // Now and then, large enough for several stretches of steps, or for threads to share a
        // step.
        let hidden = if case.rng.usize(..20) == 0 {
            case.pick(&[200, 370])
        } else {
            hidden
        };
        let (directions, width) = (layer.direction.count(), cell.gates() * hidden);
        let lengths = Tensor::vector(
            (0..batch)
                .map(|_| case.rng.i32(0..=2 * steps as i32).min(steps as i32))
                .collect(),
        );
        let mut operands = vec![case.input(&[steps, batch, features])];
        operands.extend(
            [features, hidden].map(|depth| case.weights(&[directions, width, depth], depth)),
        );
        operands.extend([case.constant(&[directions, 2 * width]), case.feed(lengths)]);
        operands
            .extend((0..1 + cell.gates() / 4).map(|_| case.input(&[directions, batch, hidden])));
        let node = case.builder.node(Op::Recurrent(layer), &operands).unwrap();
        case.builder
            .graph()
            .results(node)
            .to_vec()
            .into_iter()
            .for_each(|result| case.output(result));
    });
}
