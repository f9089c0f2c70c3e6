//! Recurrent layers, with ONNX's equations: one direction, one sequence and one step at a time.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::{Cell, Direction, Recurrent, UnaryOp};

use super::{KernelCall, scalar};
use crate::context::NodeContext;
use crate::dispatch::unknown;
use crate::element::{Input, Output};

pub fn run(call: &KernelCall<'_>, layer: &Recurrent) -> Result<Vec<Tensor>> {
    call.fill_all(|results| recurrent(call, layer, results))
}

/// One direction's parameters.
struct DirectionParams<'a> {
    cx: &'a NodeContext<'a>,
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

impl DirectionParams<'_> {
    /// What the input adds to unit `k` of a gate.
    fn input_term(&self, gate: usize, k: usize, x: &[f64]) -> f64 {
        let row = gate * self.hidden + k;
        dot(self.weights, row, x) + self.bias[row]
    }

    /// What the hidden state adds to unit `k` of a gate.
    fn state_term(&self, gate: usize, k: usize, h: &[f64]) -> f64 {
        let row = gate * self.hidden + k;
        // The recurrence's biases follow those of the weights.
        let first_bias = self.layer.cell.gates() * self.hidden;
        dot(self.recurrence, row, h) + self.bias[first_bias + row]
    }

    fn gate_sum(&self, gate: usize, k: usize, x: &[f64], h: &[f64]) -> f64 {
        self.input_term(gate, k, x) + self.state_term(gate, k, h)
    }

    /// Clips a gate's sum, and applies the first or the second activation.
    fn activate(&self, activation: usize, sum: f64) -> Result<f64> {
        // Each sum took a row of each matrix.
        self.cx
            .tick(8 + (self.weights.len() + self.recurrence.len()) / self.bias.len())?;
        let bound = self.layer.clip.map_or(f64::INFINITY, f64::from);
        scalar::unary_float(self.activations[activation], sum.clamp(-bound, bound))
    }

    /// Gives the next `h`, and updates `c`.
    fn step(&self, x: &[f64], h: &[f64], c: &mut [f64]) -> Result<Vec<f64>> {
        match self.layer.cell {
            Cell::Rnn => (0..self.hidden)
                .map(|k| self.activate(0, self.gate_sum(0, k, x, h)))
                .collect(),
            Cell::Gru {
                linear_before_reset,
            } => self.gru_step(linear_before_reset, x, h),
            Cell::Lstm { coupled } => self.lstm_step(coupled, x, h, c),
            other => Err(unknown(other.name())),
        }
    }

    fn gru_step(&self, linear_before_reset: bool, x: &[f64], h: &[f64]) -> Result<Vec<f64>> {
        const UPDATE: usize = 0;
        const RESET: usize = 1;
        const HIDDEN: usize = 2;
        let gate = |gate: usize, k: usize| self.activate(0, self.gate_sum(gate, k, x, h));
        let reset = (0..self.hidden)
            .map(|k| gate(RESET, k))
            .collect::<Result<Vec<_>>>()?;
        let reset_h: Vec<f64> = reset.iter().zip(h).map(|(r, h)| r * h).collect();
        let next_h = |k: usize| {
            let past = if linear_before_reset {
                reset[k] * self.state_term(HIDDEN, k, h)
            } else {
                self.state_term(HIDDEN, k, &reset_h)
            };
            let update = gate(UPDATE, k)?;
            let candidate = self.activate(1, self.input_term(HIDDEN, k, x) + past)?;
            Ok((1.0 - update) * candidate + update * h[k])
        };
        (0..self.hidden).map(next_h).collect()
    }

    fn lstm_step(&self, coupled: bool, x: &[f64], h: &[f64], c: &mut [f64]) -> Result<Vec<f64>> {
        const INPUT: usize = 0;
        const OUTPUT: usize = 1;
        const FORGET: usize = 2;
        const CELL: usize = 3;
        let gate = |gate: usize, k: usize, c: f64| {
            let peephole = self.peepholes.get(gate * self.hidden + k);
            let from_cell = peephole.map_or(0.0, |peephole| peephole * c);
            self.activate(0, self.gate_sum(gate, k, x, h) + from_cell)
        };
        let next_h = |(k, c): (usize, &mut f64)| {
            let input = gate(INPUT, k, *c)?;
            let forget = if coupled {
                1.0 - input
            } else {
                gate(FORGET, k, *c)?
            };
            let candidate = self.activate(1, self.gate_sum(CELL, k, x, h))?;
            *c = forget * *c + input * candidate;
            Ok(gate(OUTPUT, k, *c)? * scalar::unary_float(self.activations[2], *c)?)
        };
        c.iter_mut().enumerate().map(next_h).collect()
    }
}

/// One of `count` equal parts.
fn part<T>(all: &[T], index: usize, count: usize) -> &[T] {
    let length = all.len() / count;
    &all[index * length..][..length]
}

fn recurrent(call: &KernelCall<'_>, layer: &Recurrent, results: &mut [Output<'_>]) -> Result<()> {
    let [x, weights, recurrence, bias, lengths, initial_h] = call.required();
    let initial_c = call.optional(6);
    let peepholes = call.optional(7);
    let [every_h, last_states @ ..] = results else {
        unreachable!("the type rule gives at least two results");
    };
    let [steps, directions, batch, hidden] = std::array::from_fn(|axis| every_h.shape[axis]);
    let x = x.floats(call.cx)?;
    let weights = weights.floats(call.cx)?;
    let recurrence = recurrence.floats(call.cx)?;
    let bias = bias.floats(call.cx)?;
    let peepholes = match peepholes {
        Some(peepholes) => peepholes.floats(call.cx)?,
        None => call.cx.scratch_with_capacity(0)?,
    };
    for direction in 0..directions {
        let is_reversed = direction == 1 || layer.direction == Direction::Reverse;
        let pass = DirectionParams {
            cx: call.cx,
            layer,
            hidden,
            weights: part(&weights, direction, directions),
            recurrence: part(&recurrence, direction, directions),
            bias: part(&bias, direction, directions),
            peepholes: part(&peepholes, direction, directions),
            activations: part(&layer.activations, direction, directions),
        };
        for sequence in 0..batch {
            let length = lengths.int(sequence);
            ensure!(
                (0..=steps as i128).contains(&length),
                "a sequence of {steps} steps cannot have length {length}"
            );
            let length = length as usize;
            let state_offset = (direction * batch + sequence) * hidden;
            let read_state = |state: Option<Input<'_>>| {
                call.cx.scratch(hidden, |k| {
                    state.map_or(0.0, |state| state.float(state_offset + k))
                })
            };
            let mut h = read_state(Some(initial_h))?;
            let mut c = read_state(initial_c)?;
            for done in 0..length {
                call.cx.tick(16)?;
                let step = if is_reversed { length - 1 - done } else { done };
                let features = part(&x, step * batch + sequence, steps * batch);
                *h = pass.step(features, &h, &mut c)?;
                every_h.set_floats(step * directions * batch * hidden + state_offset, &h)?;
            }
            // The last states of a sequence without steps stay zero.
            if length > 0 {
                for (result, state) in last_states.iter_mut().zip([h, c]) {
                    result.set_floats(state_offset, &state)?;
                }
            }
        }
    }
    Ok(())
}
