use super::UnaryOp;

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
}
