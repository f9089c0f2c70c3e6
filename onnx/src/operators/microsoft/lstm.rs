//! `DynamicQuantizeLSTM`, as a loop around integer matrix products.
//!
//! The input is quantized once for all steps, and projected by one product. The hidden state is
//! quantized anew at each step, with one scale for the whole batch.

use tindra_ir::op::{Cell, Direction, Recurrent, ReduceOp, UnaryOp};
use tindra_ir::{DType, Op};

use super::DOMAIN;
use super::constant_bytes::reinterpreted;
use super::quantized::scaled_integer_matmul;
use crate::error::{Result, ensure};
use crate::import::{Node, Term, list};
use crate::operators::control::counted_loop;
use crate::operators::recurrent::{CAVEAT, settings};
use crate::operators::{Operator, many};

pub const TABLE: &[Operator] = &[many(
    "DynamicQuantizeLSTM",
    "activation_alpha activation_beta activations clip direction hidden_size input_forget",
    quantized_lstm,
)
.of(DOMAIN)
.but(CAVEAT)];

/// One direction's `[depth, 4 * hidden]` matrix of integers.
#[derive(Clone, Copy)]
struct Weights<'a> {
    integers: Term<'a>,
    scale: Term<'a>,
    zero_point: Term<'a>,
}

impl<'a> Weights<'a> {
    fn of_direction(n: &Node<'_, 'a>, inputs: [Term<'a>; 3], direction: usize) -> Result<Self> {
        let [integers, scale, zero_point] = inputs.map(|x| entry(n, x, direction));
        Ok(Self {
            integers: integers?,
            scale: scale?,
            zero_point: zero_point?,
        })
    }

    /// Quantizes `x`, and multiplies it by the matrix.
    fn project(self, x: Term<'a>) -> Term<'a> {
        // There are no results if the emitter has failed.
        let [x, x_scale, x_zero_point] = x.results(Op::DynamicQuantize)[..] else {
            return x;
        };
        let zero_points = [Some(x_zero_point), Some(self.zero_point)];
        scaled_integer_matmul([x, self.integers], zero_points, x_scale * self.scale)
    }
}

/// An entry along the first axis. That of a constant is a constant, which a backend can pack even
/// within a loop.
fn entry<'a>(n: &Node<'_, 'a>, x: Term<'a>, index: usize) -> Result<Term<'a>> {
    let constant = x.constant().filter(|constant| constant.dtype().bits() >= 8);
    let Some(constant) = constant else {
        return Ok(x.gather(index as i64, 0));
    };
    let shape = constant.shape().to_vec();
    ensure!(
        shape.first().is_some_and(|&count| index < count),
        "{constant:?} has nothing for direction {index}"
    );
    let offset = constant.byte_length() / shape[0] * index;
    Ok(n.constant(reinterpreted(constant, offset, x.dtype(), &shape[1..])?))
}

/// What one direction reads.
struct Pass<'a> {
    /// The gates' sums without the hidden state's part, `[steps, batch, 4 * hidden]`, in the order
    /// in which the steps are taken.
    projected: Term<'a>,
    recurrence: Weights<'a>,
    peepholes: Option<Term<'a>>,
    /// `[batch, 1]`.
    lengths: Option<Term<'a>>,
    first_states: [Term<'a>; 2],
}

fn quantized_lstm<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let ([x, w, r], [b, sequence_lens, initial_h, initial_c, p]) = n.required_and_optional();
    let [w_scale, w_zero_point, r_scale, r_zero_point] =
        n.input_slots_from(8).map(|slot| slot.required());
    let coupled = n.flag("input_forget", false);
    let layer = settings(n, Cell::Lstm { coupled }, r.fixed_size(1))?;
    let directions = layer.direction.count();
    ensure!(
        layer.activations.len() == 3 * directions && layer.clip.is_none_or(|clip| clip > 0.0),
        "it needs {} activations, and any clip must be positive",
        3 * directions
    );
    let steps = x.size(0);
    let hidden = r.size(1);
    let state_shape = n.join(list![x.size(1), hidden]);

    // The steps that no sequence reaches take no part in the input's scale.
    let lengths = sequence_lens.map(|lengths| checked_lengths(lengths, steps));
    let times = steps.range_from(0).unsqueeze(&[1, 2]);
    let x = match lengths {
        Some(lengths) => x.when(times.less(lengths.reduce(ReduceOp::Max, &[0], true)), 0),
        None => x,
    };
    let reversed = |x: Term<'a>| {
        let Some(lengths) = lengths else {
            return x.reversed(0);
        };
        // The steps beyond a sequence's length stay where they are.
        let sources = (lengths - 1 - times).when(times.less(lengths), times);
        let indices = sources.expand(list![x.shape()]);
        x.apply(Op::GatherElements { axis: 0 }, &[indices])
    };

    let mut passes = Vec::new();
    for direction in 0..directions {
        let own = |x: Option<Term<'a>>| x.map(|x| entry(n, x, direction)).transpose();
        let state = |x| {
            Ok::<_, crate::Error>(match own(x)? {
                Some(state) => state.expand(list![state_shape]),
                None => n.number(DType::F32, 0.0).expand(list![state_shape]),
            })
        };
        let is_reversed = direction == 1 || layer.direction == Direction::Reverse;
        let in_order = |x: Term<'a>| if is_reversed { reversed(x) } else { x };

        // The recurrence's biases follow those of the weights.
        let bias = own(b)?.map(|b| b.slice(0, 0, hidden * 4) + b.slice(0, hidden * 4, i64::MAX));
        let weights = Weights::of_direction(n, [w, w_scale, w_zero_point], direction)?;
        let projected = weights.project(in_order(x)).plus(bias);
        let pass = Pass {
            projected: projected.with_size(2, hidden * 4),
            recurrence: Weights::of_direction(n, [r, r_scale, r_zero_point], direction)?,
            peepholes: own(p)?,
            lengths,
            first_states: [state(initial_h)?, state(initial_c)?],
        };
        // There are no results if the emitter has failed.
        let [h, c, every_h] = pass.run(n, &layer, direction)?[..] else {
            return Ok(Vec::new());
        };
        // The last states of a sequence without steps are zero.
        let has_steps = lengths.unwrap_or(steps).greater(0);
        let [h, c] = [h, c].map(|state| state.when(has_steps, 0).unsqueeze(&[0]));
        passes.push([in_order(every_h).unsqueeze(&[1]), h, c]);
    }

    let joined = |output: usize, axis: i64| {
        let parts: Vec<_> = passes.iter().map(|pass| pass[output]).collect();
        n.concat(&parts, axis)
    };
    Ok(vec![joined(0, 1), joined(1, 0), joined(2, 0)])
}

/// The lengths as `[batch, 1]`. One that is not from 0 to `steps` fails as an index.
fn checked_lengths<'a>(lengths: Term<'a>, steps: Term<'a>) -> Term<'a> {
    let lengths = lengths.cast(DType::I64);
    let indices = lengths.when(lengths.at_least(0), steps + 1);
    let possible = (steps + 1).range_from(0);
    possible.gather(indices, 0).unsqueeze(&[1])
}

impl<'a> Pass<'a> {
    /// Gives the last `h` and `c`, and the `h` of every step.
    fn run(&self, n: &Node<'_, 'a>, layer: &Recurrent, direction: usize) -> Result<Vec<Term<'a>>> {
        counted_loop(
            self.projected.size(0),
            &self.first_states,
            &|body, step, states| {
                let [h, c] = [states[0], states[1]];
                let lengths = self.lengths.map(|lengths| body.capture(lengths));
                let recurrence = Weights {
                    integers: body.capture(self.recurrence.integers),
                    scale: body.capture(self.recurrence.scale),
                    zero_point: body.capture(self.recurrence.zero_point),
                };
                // ONNX Runtime reads the state back from `Y`, or else from `Y_h`. So a sequence
                // that has ended counts in the batch's scale as it stands there.
                let visible_h = match lengths {
                    Some(lengths) if n.uses_output(0) => h.when(step.at_most(lengths), 0),
                    Some(lengths) => h.when(step.min(1).at_most(lengths), 0),
                    None => h,
                };
                let sums =
                    recurrence.project(visible_h) + body.capture(self.projected).gather(step, 0);
                let peepholes = self.peepholes.map(|peepholes| body.capture(peepholes));
                let [next_h, next_c] = next_states(layer, direction, sums, c, peepholes);

                let Some(lengths) = lengths else {
                    return Ok(vec![next_h, next_c, next_h]);
                };
                let is_running = step.less(lengths);
                let output = next_h.when(is_running, 0);
                Ok(vec![
                    next_h.when(is_running, h),
                    next_c.when(is_running, c),
                    output,
                ])
            },
        )
    }
}

/// The next `h` and `c`, from the sums of the gates input, output, forget and cell.
fn next_states<'a>(
    layer: &Recurrent,
    direction: usize,
    sums: Term<'a>,
    c: Term<'a>,
    peepholes: Option<Term<'a>>,
) -> [Term<'a>; 2] {
    let [gate_activation, cell_activation, output_activation] =
        [0, 1, 2].map(|k| layer.activations[3 * direction + k]);
    let hidden = c.size(1);
    let part = |x: Term<'a>, gate: i64| x.slice(-1, hidden * gate, hidden * (gate + 1));
    let [input, output, forget, cell] = [0, 1, 2, 3].map(|gate| part(sums, gate));
    let clipped = |sum: Term<'a>| match layer.clip {
        Some(max) => sum.unary(UnaryOp::Clip { min: -max, max }),
        None => sum,
    };
    let gate = |sum: Term<'a>, index: i64, c: Term<'a>| {
        let from_cell = peepholes.map(|peepholes| part(peepholes, index) * c);
        clipped(sum.plus(from_cell)).unary(gate_activation)
    };

    let input = gate(input, 0, c);
    let forget = match layer.cell {
        Cell::Lstm { coupled: true } => input.negated() + 1,
        _ => gate(forget, 2, c),
    };
    let next_c = forget * c + input * clipped(cell).unary(cell_activation);
    [
        gate(output, 1, next_c) * next_c.unary(output_activation),
        next_c,
    ]
}
