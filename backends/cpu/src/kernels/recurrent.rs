//! The sequential part of a recurrent layer. What the inputs add to the gates is one large product,
//! done before.

use std::ops::Range;

use tindra_backend::{Error, Result, Run};
use tindra_ir::op::{Cell, UnaryOp};

use super::convert::read_integers;
use super::epilogue::BoundEpilogue;
use super::function::activate;
use super::gemm::{Gemm, Weights};
use super::{Call, Kernel, Operands, Rows, Scratch};
use crate::memory::StoreBlock;

/// Reading a weight from the cache takes as long as multiplying it with this many rows.
const ROWS_PER_FETCH: usize = 3;
/// A step with fewer multiply-adds than this is over before a second thread could help.
const SHARED_STEP: usize = 400 << 10;
/// The same, where each thread could take a direction of its own instead.
const SHARED_STEP_OF_TWO: usize = 4 << 20;

/// One direction's parameters.
pub struct RecurrentDirection {
    pub is_reversed: bool,
    /// For the gates that read the hidden state as it is: all, or a GRU's first two.
    pub weights: Weights,
    /// For a GRU's last gate, with its bias.
    pub candidate: Option<(Weights, StoreBlock)>,
    pub activations: Vec<UnaryOp>,
}

/// `(gates [steps * batch, directions * gates * hidden], lengths, states..., each step's h, last
/// states...)`, all contiguous and, but for the first, shaped as for the IR's operator. The states
/// are `h`, and `c` for an LSTM.
pub struct Recurrent {
    pub cell: Cell,
    pub clip: Option<f32>,
    pub lengths_dtype: tindra_ir::DType,
    pub per_direction: Vec<RecurrentDirection>,
}

impl Recurrent {
    fn states(&self) -> usize {
        if matches!(self.cell, Cell::Lstm { .. }) {
            2
        } else {
            1
        }
    }

    /// The floats of scratch for each direction.
    fn sums_length(&self, batch: usize, hidden: usize) -> usize {
        (batch * self.cell.gates() * hidden).next_multiple_of(32)
    }

    unsafe fn length_of(&self, call: &Call<'_>, sequence: usize) -> i64 {
        let lengths = call.operand(1);
        let mut length = 0;
        read_integers(
            self.lengths_dtype,
            lengths.start::<u8>().add(sequence * lengths.element_bytes),
            1,
            &mut length,
            1,
        );
        length
    }

    /// Takes some of one direction's steps, counted in its own order. The first sets the states.
    unsafe fn advance(
        &self,
        call: &Call<'_>,
        direction: usize,
        stretch: Range<usize>,
    ) -> Result<()> {
        let pass = &self.per_direction[direction];
        let states = self.states();
        let given = call.operand(0).rows::<f32>();
        let [steps, directions, batch, hidden] = call.operand(2 + states).sizes();
        let history = call.operand(2 + states).start::<f32>();
        let width = self.cell.gates() * hidden;
        let sums = Rows {
            start: call
                .shared_scratch::<f32>()
                .add(direction * self.sums_length(batch, hidden)),
            stride: width,
        };
        let state_of = |operand: usize| Rows {
            start: call
                .operand(operand)
                .start::<f32>()
                .wrapping_add(direction * batch * hidden),
            stride: hidden,
        };
        let current = [state_of(3 + states), state_of(2 + 2 * states)];
        for (k, sequence) in (0..states)
            .flat_map(|k| (0..batch).map(move |sequence| (k, sequence)))
            .filter(|_| stretch.start == 0)
        {
            match self.length_of(call, sequence) {
                0 => current[k].at(sequence, 0).write_bytes(0, hidden),
                _ => current[k]
                    .at(sequence, 0)
                    .copy_from_nonoverlapping(state_of(2 + k).at(sequence, 0), hidden),
            }
        }
        for step in stretch.map(|done| {
            if pass.is_reversed {
                steps - 1 - done
            } else {
                done
            }
        }) {
            self.step(
                call,
                pass,
                given.from(step * batch, direction * width),
                current,
                sums,
                batch,
            )?;
            for sequence in 0..batch {
                let recorded =
                    history.add(((step * directions + direction) * batch + sequence) * hidden);
                if (step as i64) < self.length_of(call, sequence) {
                    recorded.copy_from_nonoverlapping(sums.at(sequence, 0), hidden);
                    for k in 0..states {
                        current[k]
                            .at(sequence, 0)
                            .copy_from_nonoverlapping(sums.at(sequence, 3 * k * hidden), hidden);
                    }
                } else {
                    recorded.write_bytes(0, hidden);
                }
            }
        }
        Ok(())
    }

    unsafe fn activate(
        &self,
        call: &Call<'_>,
        op: UnaryOp,
        gates: Rows,
        rows: usize,
        columns: usize,
    ) {
        if let Some(bound) = self.clip {
            activate(
                call.isa,
                UnaryOp::Clip {
                    min: -bound,
                    max: bound,
                },
                gates,
                rows,
                columns,
            );
        }
        activate(call.isa, op, gates, rows, columns);
    }

    /// Leaves the next `h` in the first columns of `sums`, and for an LSTM the next `c` in the
    /// last.
    unsafe fn step(
        &self,
        call: &Call<'_>,
        pass: &RecurrentDirection,
        given: Rows,
        [h, c]: [Rows; 2],
        sums: Rows,
        batch: usize,
    ) -> Result<()> {
        let hidden = pass.weights.k_len;
        Gemm::new(&pass.weights, batch, 1).run(
            call,
            &h,
            &BoundEpilogue {
                residual: given,
                ..BoundEpilogue::NONE
            },
            sums,
        )?;
        let gate = |k: usize| sums.from(0, k * hidden);
        // Writes `combine` of the elements of three matrices to the first.
        macro_rules! update {
            ($target:expr, $first:expr, $second:expr, $combine:expr) => {
                for row in 0..batch {
                    let to = $target.at(row, 0);
                    let a = $first.at(row, 0);
                    let b = $second.at(row, 0);
                    (0..hidden)
                        .for_each(|k| *to.add(k) = $combine(*to.add(k), *a.add(k), *b.add(k)));
                }
            };
        }
        match (self.cell, &pass.candidate) {
            (
                Cell::Gru {
                    linear_before_reset,
                },
                Some((weights, bias)),
            ) => {
                self.activate(call, pass.activations[0], sums, batch, 2 * hidden);
                let gemm = Gemm::new(weights, batch, 1);
                let epilogue = BoundEpilogue {
                    bias: bias.start(),
                    ..BoundEpilogue::NONE
                };
                if linear_before_reset {
                    gemm.run(call, &h, &epilogue, gate(2))?;
                    update!(
                        gate(2),
                        gate(1),
                        given.from(0, 2 * hidden),
                        |past, reset, input| past * reset + input
                    );
                } else {
                    update!(gate(1), h, h, |reset, h, _| reset * h);
                    gemm.run(
                        call,
                        &gate(1),
                        &BoundEpilogue {
                            residual: given.from(0, 2 * hidden),
                            ..epilogue
                        },
                        gate(2),
                    )?;
                }
                self.activate(call, pass.activations[1], gate(2), batch, hidden);
                update!(gate(0), gate(2), h, |kept: f32, candidate, h| (1.0 - kept)
                    * candidate
                    + kept * h);
            }
            (Cell::Lstm { .. }, _) => {
                self.activate(call, pass.activations[0], sums, batch, 3 * hidden);
                self.activate(call, pass.activations[1], gate(3), batch, hidden);
                update!(gate(2), c, c, |forget, c, _| forget * c);
                update!(
                    gate(3),
                    gate(0),
                    gate(2),
                    |candidate, input, kept| candidate * input + kept
                );
                update!(gate(0), gate(3), gate(3), |_, c, _| c);
                activate(call.isa, pass.activations[2], gate(0), batch, hidden);
                update!(gate(0), gate(1), gate(1), |squashed, output, _| squashed
                    * output);
            }
            _ => self.activate(call, pass.activations[0], sums, batch, hidden),
        }
        Ok(())
    }
}

impl Kernel for Recurrent {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let [_, batch, hidden] = operands.last().sizes();
        let all_weights = self.per_direction.iter().flat_map(|pass| {
            [&pass.weights]
                .into_iter()
                .chain(pass.candidate.iter().map(|last| &last.0))
        });
        Scratch {
            shared: self.per_direction.len() * self.sums_length(batch, hidden) * size_of::<f32>(),
            per_lane: all_weights
                .map(|weights| Gemm::new(weights, batch, 1).lane_bytes())
                .max()
                .unwrap_or(0),
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.get(0).count() * self.per_direction[0].weights.k_len
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [steps, directions, batch, hidden] = call.operand(2 + self.states()).sizes();
        let mut lengths = (0..batch).map(|sequence| self.length_of(call, sequence));
        if let Some(length) = lengths.find(|length| !(0..=steps as i64).contains(length)) {
            return Err(Error::invalid(format!(
                "a sequence of {steps} steps cannot have length {length}"
            )));
        }
        let work = batch.max(ROWS_PER_FETCH) * self.cell.gates() * hidden * hidden;
        // A direction for each thread needs no meeting after each step, and keeps its weights in
        // that thread's cache.
        let shares_steps = work
            >= if directions == 1 {
                SHARED_STEP
            } else {
                SHARED_STEP_OF_TWO
            };
        // One thread, too, finishes with one direction's weights before it fetches the other's.
        let together = if shares_steps || call.threads == 1 {
            1
        } else {
            directions
        };
        let each = (call.isa.floats.piece_macs / work.max(1)).max(1);
        for first in (0..directions).step_by(together) {
            for stretch in (0..steps.max(1))
                .step_by(each)
                .map(|start| start..steps.min(start + each))
            {
                call.run.parallel().checkpoint()?;
                if shares_steps {
                    self.advance(call, first, stretch)?;
                    continue;
                }
                call.for_each(together, |piece, lane| {
                    let outcome = self.advance(
                        &call.alone(lane, &Run::default()),
                        first + piece,
                        stretch.clone(),
                    );
                    outcome.expect("only cancelling fails a step, and nobody can cancel this run");
                })?;
            }
        }
        Ok(())
    }
}
