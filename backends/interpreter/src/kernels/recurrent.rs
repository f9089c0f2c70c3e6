use tindra_backend::Result;
use tindra_ir::op::{Cell, Direction, Recurrent, UnaryOp};

use super::scalar;
use crate::context::{Context, scratch};
use crate::dispatch::unknown;
use crate::element::{Input, Output};

/// One direction's parameters.
struct Pass<'a> {
    layer: &'a Recurrent,
    hidden: usize,
    weights: &'a [f64],
    recurrence: &'a [f64],
    bias: &'a [f64],
    peepholes: &'a [f64],
    activations: &'a [UnaryOp],
}

/// One row of `matrix @ vector`.
fn dot(matrix: &[f64], row: usize, vector: &[f64]) -> f64 {
    matrix[row * vector.len()..]
        .iter()
        .zip(vector)
        .map(|(a, b)| a * b)
        .sum()
}

impl Pass<'_> {
    /// Gives the next `h`, and updates `c`.
    fn step(&self, x: &[f64], h: &[f64], c: &mut [f64]) -> Result<Vec<f64>> {
        let (n, bound) = (
            self.hidden,
            self.layer.clip.map_or(f64::INFINITY, f64::from),
        );
        let from_input =
            |gate: usize, k: usize| dot(self.weights, gate * n + k, x) + self.bias[gate * n + k];
        let from_state = |gate: usize, k: usize, h: &[f64]| {
            dot(self.recurrence, gate * n + k, h)
                + self.bias[(self.layer.cell.gates() + gate) * n + k]
        };
        let both = |gate: usize, k: usize| from_input(gate, k) + from_state(gate, k, h);
        let activate = |which: usize, sum: f64| {
            scalar::unary_float(self.activations[which], sum.clamp(-bound, bound))
        };
        match self.layer.cell {
            Cell::Rnn => (0..n).map(|k| activate(0, both(0, k))).collect(),
            Cell::Gru {
                linear_before_reset,
            } => {
                let reset = (0..n)
                    .map(|k| activate(0, both(1, k)))
                    .collect::<Result<Vec<_>>>()?;
                let reset_h: Vec<f64> = reset.iter().zip(h).map(|(r, h)| r * h).collect();
                let next = |k: usize| {
                    let past = if linear_before_reset {
                        reset[k] * from_state(2, k, h)
                    } else {
                        from_state(2, k, &reset_h)
                    };
                    let update = activate(0, both(0, k))?;
                    Ok((1.0 - update) * activate(1, from_input(2, k) + past)? + update * h[k])
                };
                (0..n).map(next).collect()
            }
            Cell::Lstm { coupled } => {
                let gate = |gate: usize, k: usize, c: f64| {
                    activate(
                        0,
                        both(gate, k)
                            + self
                                .peepholes
                                .get(gate * n + k)
                                .map_or(0.0, |peephole| peephole * c),
                    )
                };
                let next = |(k, c): (usize, &mut f64)| {
                    let input = gate(0, k, *c)?;
                    let forget = if coupled {
                        1.0 - input
                    } else {
                        gate(2, k, *c)?
                    };
                    *c = forget * *c + input * activate(1, both(3, k))?;
                    Ok(gate(1, k, *c)? * scalar::unary_float(self.activations[2], *c)?)
                };
                c.iter_mut().enumerate().map(next).collect()
            }
            other => Err(unknown(other.name())),
        }
    }
}

/// One of `count` equal parts.
fn part<T>(all: &[T], index: usize, count: usize) -> &[T] {
    &all[index * (all.len() / count)..][..all.len() / count]
}

pub fn recurrent(
    cx: &Context<'_>,
    layer: &Recurrent,
    operands: &[Input<'_>],
    results: &mut [Output<'_>],
) -> Result<()> {
    let [steps, directions, batch, hidden] = std::array::from_fn(|axis| results[0].shape[axis]);
    let floats = |index: usize| operands.get(index).map_or(Ok(Vec::new()), Input::floats);
    let (x, weights, recurrence, bias, peepholes) =
        (floats(0)?, floats(1)?, floats(2)?, floats(3)?, floats(7)?);
    for direction in 0..directions {
        let [weights, recurrence, bias, peepholes] =
            [&weights, &recurrence, &bias, &peepholes].map(|all| part(all, direction, directions));
        let activations = part(&layer.activations, direction, directions);
        let pass = Pass {
            layer,
            hidden,
            weights,
            recurrence,
            bias,
            peepholes,
            activations,
        };
        for sequence in 0..batch {
            let length = operands[4].int(sequence);
            ensure!(
                (0..=steps as i128).contains(&length),
                "a sequence of {steps} steps cannot have length {length}"
            );
            let (length, state) = (length as usize, (direction * batch + sequence) * hidden);
            let initial = |index: usize| {
                scratch(hidden, |k| {
                    operands.get(index).map_or(0.0, |x| x.float(state + k))
                })
            };
            let (mut h, mut c) = (initial(5)?, initial(6)?);
            for done in 0..length {
                cx.checkpoint()?;
                let step = if direction == 1 || layer.direction == Direction::Reverse {
                    length - 1 - done
                } else {
                    done
                };
                h = pass.step(part(&x, step * batch + sequence, steps * batch), &h, &mut c)?;
                let start = step * directions * batch * hidden + state;
                h.iter()
                    .enumerate()
                    .for_each(|(k, &value)| results[0].set_float(start + k, value));
            }
            for (result, last) in results[1..].iter_mut().zip([h, c]).filter(|_| length > 0) {
                last.into_iter()
                    .enumerate()
                    .for_each(|(k, value)| result.set_float(state + k, value));
            }
        }
    }
    Ok(())
}
