//! Recurrent layers: RNN, GRU and LSTM.

use super::UnaryOp;
use super::checks::{
    expect_float, expect_indices, expect_shape, ranked, required, same_dtype, unify,
};
use super::properties::Schema;
use crate::error::{Result, ensure};
use crate::{Dim, Fact, TensorType};

/// What a recurrent layer computes at each step, with ONNX's equations and order of gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cell {
    /// One gate.
    Rnn,
    /// The gates update, reset and hidden.
    Gru {
        /// Whether the reset gate scales the hidden state's projection, rather than the hidden
        /// state.
        linear_before_reset: bool,
    },
    /// The gates input, output, forget and cell.
    Lstm {
        /// Whether the forget gate is 1 less the input gate.
        coupled: bool,
    },
}

impl Cell {
    /// The operator's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rnn => "RNN",
            Self::Gru { .. } => "GRU",
            Self::Lstm { .. } => "LSTM",
        }
    }

    /// The number of gates.
    pub fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    /// The activations of one direction, unless others are chosen.
    pub fn usual_activations(self) -> &'static [UnaryOp] {
        match self {
            Self::Rnn => &[UnaryOp::Tanh],
            Self::Gru { .. } => &[UnaryOp::Sigmoid, UnaryOp::Tanh],
            Self::Lstm { .. } => &[UnaryOp::Sigmoid, UnaryOp::Tanh, UnaryOp::Tanh],
        }
    }
}

/// Which way a recurrent layer goes through time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Direction {
    /// From the first step on.
    Forward,
    /// From each sequence's last step back.
    Reverse,
    /// Forward and then in reverse, each with its own weights.
    Both,
}

impl Direction {
    /// The number of passes.
    pub fn count(self) -> usize {
        if self == Self::Both { 2 } else { 1 }
    }
}

/// A recurrent layer over whole sequences.
///
/// | Operand | Shape |
/// |---|---|
/// | `x` | `[steps, batch, features]` |
/// | `weights` | `[directions, gates * hidden, features]` |
/// | `recurrence` | `[directions, gates * hidden, hidden]` |
/// | `bias` | `[directions, 2 * gates * hidden]`, for the weights and then for the recurrence |
/// | `lengths` | `[batch]`, integers from 0 to `steps` |
/// | `h`, and for an LSTM `c` | `[directions, batch, hidden]` |
/// | for an LSTM, optionally, `peepholes` | `[directions, 3 * hidden]` |
///
/// It gives each step's `h` as `[steps, directions, batch, hidden]`, zero beyond a sequence's
/// length, and then the last `h` and for an LSTM `c`, which are zero for a sequence of no steps.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recurrent {
    /// What is computed at each step.
    pub cell: Cell,
    /// Which way it goes.
    pub direction: Direction,
    /// For each direction, as many as [`Cell::usual_activations`].
    pub activations: Vec<UnaryOp>,
    /// A bound on the magnitude of each gate before its activation.
    pub clip: Option<f32>,
}

impl Recurrent {
    /// A layer with the usual activations.
    pub fn new(cell: Cell, direction: Direction) -> Self {
        Self {
            cell,
            direction,
            activations: cell.usual_activations().repeat(direction.count()),
            clip: None,
        }
    }

    pub(super) fn schema(&self) -> Schema<'static> {
        Schema::new(self.cell.name(), 6..=8)
    }

    pub(super) fn infer(&self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        let is_lstm = matches!(self.cell, Cell::Lstm { .. });
        let arity = if is_lstm { 7..=8 } else { 6..=6 };
        ensure!(
            arity.contains(&operands.len()),
            "it cannot take {} operands",
            operands.len()
        );
        let [x, weights, recurrence, bias, lengths, initial_h] = required(operands);
        let initial_c = operands.get(6);
        let peepholes = operands.get(7);
        let mut floats = vec![x, weights, recurrence, bias, initial_h];
        floats.extend(initial_c);
        floats.extend(peepholes);
        let dtype = expect_float(same_dtype(&floats)?)?;
        self.check_attributes()?;

        // The input and the recurrence give the sizes that all the other operands must have.
        let x_shape = ranked("the input", x, 3)?;
        let [steps, batch, features] = std::array::from_fn(|axis| x_shape[axis].clone());
        let hidden = ranked("the recurrence", recurrence, 3)?[2].clone();
        let directions = Dim::from(self.direction.count());
        let rows = &hidden * self.cell.gates();
        expect_shape(
            "the weights",
            weights,
            &[directions.clone(), rows.clone(), features],
        )?;
        let recurrence_shape = [directions.clone(), rows.clone(), hidden.clone()];
        expect_shape("the recurrence", recurrence, &recurrence_shape)?;
        expect_shape("the bias", bias, &[directions.clone(), rows * 2])?;
        expect_indices("the lengths", lengths)?;
        expect_shape("the lengths", lengths, std::slice::from_ref(&batch))?;
        let batch = unify("batch sizes", &batch, &ranked("a state", initial_h, 3)?[1])?;
        let state = [directions.clone(), batch, hidden.clone()];
        expect_shape("a state", initial_h, &state)?;
        if let Some(initial_c) = initial_c {
            expect_shape("a state", initial_c, &state)?;
        }
        if let Some(peepholes) = peepholes {
            expect_shape("the peepholes", peepholes, &[directions, hidden * 3])?;
        }

        let every_h = TensorType::new(dtype, [&[steps][..], &state].concat());
        let last_state = Fact::from(TensorType::new(dtype, &state));
        let mut results = vec![every_h.into(), last_state.clone()];
        if is_lstm {
            results.push(last_state);
        }
        Ok(results)
    }

    fn check_attributes(&self) -> Result<()> {
        let wanted = self.cell.usual_activations().len() * self.direction.count();
        let gives_bool = |op: &UnaryOp| matches!(op, UnaryOp::Not | UnaryOp::IsNan);
        ensure!(
            self.activations.len() == wanted && !self.activations.iter().any(gives_bool),
            "it needs {wanted} activations"
        );
        ensure!(
            self.clip.is_none_or(|clip| clip > 0.0),
            "the clip must be positive"
        );
        Ok(())
    }
}
