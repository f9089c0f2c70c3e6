//! Recurrent layers. The IR's take time first and every operand, so what a node leaves out is
//! filled in here.

use tindra_ir::Op;
use tindra_ir::op::{Cell, Recurrent, UnaryOp};

use super::spellings::{DIRECTIONS, PRIVATE_ACTIVATIONS};
use super::{Operator, many};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::import::{Node, Term, list};
use crate::proto::PRIVATE;

macro_rules! attributes {
    ($own:literal) => {
        concat!(
            "activation_alpha activation_beta activations clip direction hidden_size layout \
             output_sequence",
            $own
        )
    };
}

const IGNORABLE: &str = "output_sequence";
pub const CAVEAT: &str = "not the activations Affine, ScaledTanh, Softsign and ThresholdedRelu";

pub const TABLE: &[Operator] = &[
    many("GRU", attributes!(" linear_before_reset"), |n| {
        let linear_before_reset = n.flag("linear_before_reset", false);
        layer(
            n,
            Cell::Gru {
                linear_before_reset,
            },
        )
    })
    .ignoring(IGNORABLE)
    .but(CAVEAT),
    many("LSTM", attributes!(" input_forget"), |n| {
        let coupled = n.flag("input_forget", false);
        layer(n, Cell::Lstm { coupled })
    })
    .ignoring(IGNORABLE)
    .but(CAVEAT),
    many("RNN", attributes!(""), |n| layer(n, Cell::Rnn))
        .ignoring(IGNORABLE)
        .but(CAVEAT),
];

/// The function of this name. One that has parameters takes the next of each list, or else its
/// default.
pub fn activation(
    name: &str,
    alphas: &mut dyn Iterator<Item = &f32>,
    betas: &mut dyn Iterator<Item = &f32>,
) -> Result<UnaryOp> {
    let mut alpha = |default: f32| alphas.next().copied().unwrap_or(default);
    Ok(match name.to_ascii_lowercase().as_str() {
        "relu" => UnaryOp::Relu,
        "tanh" => UnaryOp::Tanh,
        "sigmoid" => UnaryOp::Sigmoid,
        "softplus" => UnaryOp::Softplus,
        "leakyrelu" => UnaryOp::LeakyRelu { alpha: alpha(0.01) },
        "elu" => UnaryOp::Elu { alpha: alpha(1.0) },
        "hardsigmoid" => UnaryOp::HardSigmoid {
            alpha: alpha(0.2),
            beta: betas.next().copied().unwrap_or(0.5),
        },
        _ => return Err(unsupported!("the activation {name:?}")),
    })
}

/// The activations that the node names, of which at most `count` are read.
fn named_activations(n: &Node<'_, '_>, names: &[String], count: usize) -> Result<Vec<UnaryOp>> {
    let mut alphas = n.floats("activation_alpha").unwrap_or_default().iter();
    let mut betas = n.floats("activation_beta").unwrap_or_default().iter();
    let is_private = n.proto.domain == PRIVATE;
    let mut activations = Vec::new();
    for name in names.iter().take(count) {
        let private = PRIVATE_ACTIVATIONS.iter().find(|op| op.name() == name);
        let op = if is_private && let Some(&op) = private {
            op
        } else if is_private && name == "Clip" {
            let (Some(&min), Some(&max)) = (alphas.next(), betas.next()) else {
                return Err(invalid!("the activation Clip lacks a bound"));
            };
            UnaryOp::Clip { min, max }
        } else {
            activation(name, &mut alphas, &mut betas)?
        };
        activations.push(op);
    }
    Ok(activations)
}

/// The layer that the node's attributes describe. `hidden` is its size, as far as the weights tell.
pub fn settings(n: &Node<'_, '_>, cell: Cell, hidden: Option<i64>) -> Result<Recurrent> {
    if let (Some(stated), Some(hidden)) = (n.int("hidden_size"), hidden) {
        ensure!(
            stated == hidden,
            "hidden_size is {stated}, but the weights are for {hidden}"
        );
    }
    let mut layer = Recurrent::new(cell, n.choice("direction", DIRECTIONS)?);
    layer.clip = n.float("clip");
    let names = n.texts("activations").unwrap_or_default();
    let named = named_activations(n, &names, layer.activations.len())?;
    if !named.is_empty() {
        layer.activations = named;
    }
    Ok(layer)
}

fn layer<'a>(n: &Node<'_, 'a>, cell: Cell) -> Result<Vec<Term<'a>>> {
    let ([x, w, r], [b, sequence_lens, initial_h]) = n.required_and_optional();
    let layer = settings(n, cell, r.fixed_size(2))?;
    let is_batch_first = n.flag("layout", false);
    let swap_batch = |x: Term<'a>| {
        if is_batch_first {
            x.transpose(&[1, 0, 2])
        } else {
            x
        }
    };

    // By default biases and states are zero, and every sequence has the full length.
    let x = swap_batch(x);
    let directions = layer.direction.count() as i64;
    let b = b.unwrap_or_else(|| x.zeros(list![directions, r.size(1) * 2]));
    let sequence_lens = sequence_lens.unwrap_or_else(|| x.size(0).expand(list![x.size(1)]));
    let state_or_zeros = |state: Option<Term<'a>>| match state {
        Some(state) => swap_batch(state),
        None => x.zeros(list![directions, x.size(1), r.size(2)]),
    };
    let mut operands = vec![x, w, r, b, sequence_lens, state_or_zeros(initial_h)];
    if matches!(cell, Cell::Lstm { .. }) {
        let [initial_c, p] = n.input_slots_from(6);
        operands.push(state_or_zeros(initial_c.optional()));
        operands.extend(p.optional());
    }

    // The results are the outputs of all steps, and then the last states.
    let mut results = n.node(Op::Recurrent(layer), &operands);
    if is_batch_first && let Some((y, states)) = results.split_first_mut() {
        *y = y.transpose(&[2, 0, 1, 3]);
        for state in states {
            *state = swap_batch(*state);
        }
    }
    Ok(results)
}
