//! The sequential part of a recurrent layer. What the inputs add to the gates is one large GEMM,
//! done before.

use std::ops::Range;

use tindra_backend::{Error, Result, Run};
use tindra_ir::op::{Cell, UnaryOp};

use super::convert::read_integers;
use super::epilogue::BoundEpilogue;
use super::function::activate;
use super::gemm::{Gemm, Weights};
use super::{Call, Kernel, Operand, Operands, Rows, Scratch};
use crate::memory::StoreBlock;

/// Reading a weight from the cache takes as long as multiplying it with this many rows.
const ROWS_PER_FETCH: usize = 3;
/// A step with fewer multiply-adds than this is over before a second thread could help.
const SHARED_STEP: usize = 400 << 10;
/// The same, where each thread could take a direction of its own instead.
const SHARED_STEP_OF_TWO: usize = 4 << 20;

/// The positions of the operands that do not depend on the number of states.
const GATES: usize = 0;
const LENGTHS: usize = 1;
const FIRST_INITIAL_STATE: usize = 2;

/// One direction's parameters.
#[derive(Clone)]
pub struct RecurrentDirection {
    pub is_reversed: bool,
    /// For the gates that read the hidden state as it is: all, or a GRU's first two.
    pub weights: Weights,
    /// For a GRU's last gate, with its bias.
    pub candidate: Option<(Weights, StoreBlock)>,
    /// For an LSTM's first three gates: what each unit's `c` is multiplied by and added to it.
    pub peepholes: Option<StoreBlock>,
    pub activations: Vec<UnaryOp>,
}

/// `(gates [steps * batch, directions * gates * hidden], lengths, states..., each step's h, last
/// states...)`, all contiguous and, but for the first, shaped as for the IR's operator. The states
/// are `h`, and `c` for an LSTM.
#[derive(Clone)]
pub struct Recurrent {
    pub cell: Cell,
    pub clip: Option<f32>,
    pub lengths_dtype: tindra_ir::DType,
    pub per_direction: Vec<RecurrentDirection>,
}

impl Recurrent {
    /// How many states there are: `h`, and for an LSTM `c`.
    fn states(&self) -> usize {
        if matches!(self.cell, Cell::Lstm { .. }) {
            2
        } else {
            1
        }
    }

    /// The output that has `h` for each step: `[steps, directions, batch, hidden]`.
    fn history<'a>(&self, call: &Call<'a>) -> Operand<'a> {
        call.operand(FIRST_INITIAL_STATE + self.states())
    }

    /// The floats of scratch for each direction.
    fn sums_length(&self, batch: usize, hidden: usize) -> usize {
        (batch * self.cell.gates() * hidden).next_multiple_of(32)
    }

    /// The steps in one sequence of the batch.
    unsafe fn length_of(&self, call: &Call<'_>, sequence: usize) -> i64 {
        let lengths = call.operand(LENGTHS);
        let from = lengths.start::<u8>().add(sequence * lengths.element_bytes);
        let mut length = 0;
        read_integers(self.lengths_dtype, from, 1, &mut length, 1);
        length
    }

    /// Takes some of one direction's steps, counted in its own order. A range that starts at 0
    /// first sets the states. It requires what [`Kernel::run`] does.
    unsafe fn advance(
        &self,
        call: &Call<'_>,
        direction: usize,
        step_range: Range<usize>,
    ) -> Result<()> {
        let parameters = &self.per_direction[direction];
        let states = self.states();
        let gate_inputs = call.operand(GATES).rows::<f32>();
        let history = self.history(call);
        let [steps, directions, batch, hidden] = history.sizes();
        let width = self.cell.gates() * hidden;
        let sums_offset = direction * self.sums_length(batch, hidden);
        let sums = Rows {
            start: call.shared_scratch::<f32>().add(sums_offset),
            stride: width,
        };

        // The outputs for the last states hold the current ones. Without a `c`, both of these are
        // `h`.
        let state_at = |operand: usize| {
            let all_directions = call.operand(operand).start::<f32>();
            Rows {
                start: all_directions.wrapping_add(direction * batch * hidden),
                stride: hidden,
            }
        };
        let last_h = FIRST_INITIAL_STATE + states + 1;
        let current = [state_at(last_h), state_at(last_h + states - 1)];

        // Start from the initial states. A sequence without steps ends with zeros instead.
        if step_range.start == 0 {
            for state in 0..states {
                let initial = state_at(FIRST_INITIAL_STATE + state);
                for sequence in 0..batch {
                    let to = current[state].at(sequence, 0);
                    if self.length_of(call, sequence) == 0 {
                        to.write_bytes(0, hidden);
                    } else {
                        to.copy_from_nonoverlapping(initial.at(sequence, 0), hidden);
                    }
                }
            }
        }

        for done in step_range {
            let step = if parameters.is_reversed {
                steps - 1 - done
            } else {
                done
            };
            let inputs = gate_inputs.from(step * batch, direction * width);
            self.step(call, parameters, inputs, current, sums, batch)?;

            // Beyond its length, a sequence keeps its states and records zeros.
            for sequence in 0..batch {
                let row = (step * directions + direction) * batch + sequence;
                let recorded = history.start::<f32>().add(row * hidden);
                if step as i64 >= self.length_of(call, sequence) {
                    recorded.write_bytes(0, hidden);
                    continue;
                }
                recorded.copy_from_nonoverlapping(sums.at(sequence, 0), hidden);
                for state in 0..states {
                    // `h` is in the first gate's columns, and `c` in the fourth's.
                    let next = sums.at(sequence, 3 * state * hidden);
                    current[state]
                        .at(sequence, 0)
                        .copy_from_nonoverlapping(next, hidden);
                }
            }
        }
        Ok(())
    }

    /// Clips some gates, if the layer does that, and applies their activation in place.
    unsafe fn activate(
        &self,
        call: &Call<'_>,
        op: UnaryOp,
        gates: Rows,
        rows: usize,
        columns: usize,
    ) {
        if let Some(bound) = self.clip {
            let clip = UnaryOp::Clip {
                min: -bound,
                max: bound,
            };
            activate(call.isa, clip, gates, rows, columns);
        }
        activate(call.isa, op, gates, rows, columns);
    }

    /// Computes one step. Leaves the next `h` in the first gate's columns of `sums`, and for an
    /// LSTM the next `c` in the last gate's.
    unsafe fn step(
        &self,
        call: &Call<'_>,
        parameters: &RecurrentDirection,
        inputs: Rows,
        [h, c]: [Rows; 2],
        sums: Rows,
        batch: usize,
    ) -> Result<()> {
        let hidden = parameters.weights.k_len;
        let activations = &parameters.activations;
        let gate = |index: usize| sums.from(0, index * hidden);
        // Writes `combine` of the elements of three matrices to the first.
        macro_rules! update {
            ($target:expr, $first:expr, $second:expr, $combine:expr) => {
                for row in 0..batch {
                    let to = $target.at(row, 0);
                    let a = $first.at(row, 0);
                    let b = $second.at(row, 0);
                    for k in 0..hidden {
                        *to.add(k) = $combine(*to.add(k), *a.add(k), *b.add(k));
                    }
                }
            };
        }

        // Each gate is `h * weights` plus what the step's input adds.
        let add_inputs = BoundEpilogue {
            residual: inputs,
            ..BoundEpilogue::NONE
        };
        Gemm::new(&parameters.weights, batch, 1).run(call, &h, &add_inputs, sums)?;

        match (self.cell, &parameters.candidate) {
            (
                Cell::Gru {
                    linear_before_reset,
                },
                Some((weights, bias)),
            ) => {
                let update_gate = gate(0);
                let reset_gate = gate(1);
                let candidate = gate(2);
                self.activate(call, activations[0], sums, batch, 2 * hidden);

                // The reset gate scales `h` either after its weights or before them.
                let gemm = Gemm::new(weights, batch, 1);
                let candidate_inputs = inputs.from(0, 2 * hidden);
                let mut epilogue = BoundEpilogue {
                    bias: bias.start(),
                    ..BoundEpilogue::NONE
                };
                if linear_before_reset {
                    gemm.run(call, &h, &epilogue, candidate)?;
                    let reset_and_add = |past: f32, reset: f32, input: f32| past * reset + input;
                    update!(candidate, reset_gate, candidate_inputs, reset_and_add);
                } else {
                    update!(reset_gate, h, h, |reset, h, _| reset * h);
                    epilogue.residual = candidate_inputs;
                    gemm.run(call, &reset_gate, &epilogue, candidate)?;
                }
                self.activate(call, activations[1], candidate, batch, hidden);

                let blend = |kept: f32, new: f32, old: f32| (1.0 - kept) * new + kept * old;
                update!(update_gate, candidate, h, blend);
            }
            (Cell::Lstm { coupled }, _) => {
                let input_gate = gate(0);
                let output_gate = gate(1);
                let forget_gate = gate(2);
                let candidate = gate(3);
                let peep = |index: usize, c: Rows, peepholes: &StoreBlock| {
                    let weights = Rows {
                        start: peepholes.start::<f32>().add(index * hidden),
                        stride: 0,
                    };
                    update!(gate(index), weights, c, |sum: f32, weight: f32, c: f32| sum
                        + weight * c);
                    self.activate(call, activations[0], gate(index), batch, hidden);
                };
                if let Some(peepholes) = &parameters.peepholes {
                    peep(0, c, peepholes);
                    peep(2, c, peepholes);
                } else {
                    self.activate(call, activations[0], sums, batch, 3 * hidden);
                }
                if coupled {
                    update!(forget_gate, input_gate, c, |_, input: f32, _| 1.0 - input);
                }
                self.activate(call, activations[1], candidate, batch, hidden);

                // The next `c` takes the candidate's place.
                update!(forget_gate, c, c, |forget, c, _| forget * c);
                let admit = |new: f32, input: f32, kept: f32| new * input + kept;
                update!(candidate, input_gate, forget_gate, admit);
                let next_c = candidate;
                if let Some(peepholes) = &parameters.peepholes {
                    peep(1, next_c, peepholes);
                }

                // The next `h` takes the input gate's place.
                let next_h = input_gate;
                update!(next_h, next_c, next_c, |_, c, _| c);
                activate(call.isa, activations[2], next_h, batch, hidden);
                update!(next_h, output_gate, output_gate, |x, output, _| x * output);
            }
            _ => self.activate(call, activations[0], sums, batch, hidden),
        }
        Ok(())
    }
}

impl Kernel for Recurrent {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let [_, batch, hidden] = operands.last().sizes();
        let lane_bytes = |weights: &Weights| Gemm::new(weights, batch, 1).lane_bytes();
        let mut per_lane = 0;
        for direction in &self.per_direction {
            per_lane = per_lane.max(lane_bytes(&direction.weights));
            if let Some((weights, _)) = &direction.candidate {
                per_lane = per_lane.max(lane_bytes(weights));
            }
        }
        let sums = self.per_direction.len() * self.sums_length(batch, hidden);
        Scratch {
            shared: sums * size_of::<f32>(),
            per_lane,
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.get(GATES).count() * self.per_direction[0].weights.k_len
    }

    /// # Safety
    /// The lengths are `batch` integers of `lengths_dtype`, whose values are checked here. All
    /// other operands are `f32`, with as many directions as `per_direction`, and the weights'
    /// `hidden`. No output overlaps another operand.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [steps, directions, batch, hidden] = self.history(call).sizes();
        for sequence in 0..batch {
            let length = self.length_of(call, sequence);
            if !(0..=steps as i64).contains(&length) {
                return Err(Error::invalid(format!(
                    "a sequence of {steps} steps cannot have length {length}"
                )));
            }
        }

        // Either all threads share each step, or each takes a direction. The latter needs no
        // barrier after each step, and keeps a direction's weights in one thread's cache.
        let step_work = batch.max(ROWS_PER_FETCH) * self.cell.gates() * hidden * hidden;
        let worth_sharing = if directions == 1 {
            SHARED_STEP
        } else {
            SHARED_STEP_OF_TWO
        };
        let shares_steps = step_work >= worth_sharing;
        // One thread, too, finishes with one direction's weights before it fetches the other's.
        let directions_at_once = if shares_steps || call.threads == 1 {
            1
        } else {
            directions
        };

        // Take about a piece's worth of steps between checkpoints.
        let steps_at_once = (call.isa.floats.piece_macs / step_work.max(1)).max(1);
        for first_direction in (0..directions).step_by(directions_at_once) {
            for first_step in (0..steps.max(1)).step_by(steps_at_once) {
                let step_range = first_step..steps.min(first_step + steps_at_once);
                call.run.parallel().checkpoint()?;
                if shares_steps {
                    self.advance(call, first_direction, step_range)?;
                    continue;
                }
                call.for_each(directions_at_once, |piece, lane| {
                    let run = Run::default();
                    let alone = call.alone(lane, &run);
                    let outcome = self.advance(&alone, first_direction + piece, step_range.clone());
                    outcome.expect("only cancelling fails a step, and nobody can cancel this run");
                })?;
            }
        }
        Ok(())
    }
}
