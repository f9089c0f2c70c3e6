//! Recurrent layers. The IR's take time first and every operand, so what a node leaves out is
//! filled in here.

use tindra_ir::Op;
use tindra_ir::op::{Cell, Recurrent, UnaryOp};

use super::spellings::{DIRECTIONS, PRIVATE_ACTIVATIONS};
use super::{Operator, many};
use crate::error::{Result, invalid, unsupported};
use crate::import::{Node, Term, list};
use crate::proto::PRIVATE;

macro_rules! attributes {
    ($own:literal) => {
        concat!("activation_alpha activation_beta activations clip direction hidden_size layout output_sequence", $own)
    };
}

const CAVEAT: &str = "not the activations Affine, ScaledTanh, Softsign and ThresholdedRelu";

pub const TABLE: &[Operator] = &[
    many("GRU", attributes!(" linear_before_reset"), |n| {
        layer(
            n,
            Cell::Gru {
                linear_before_reset: n.flag("linear_before_reset", false),
            },
        )
    })
    .but(CAVEAT),
    many("LSTM", attributes!(" input_forget"), |n| {
        layer(
            n,
            Cell::Lstm {
                coupled: n.flag("input_forget", false),
            },
        )
    })
    .but(CAVEAT),
    many("RNN", attributes!(""), |n| layer(n, Cell::Rnn)).but(CAVEAT),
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

fn layer<'a>(n: &Node<'_, 'a>, cell: Cell) -> Result<Vec<Term<'a>>> {
    let mut layer = Recurrent::new(cell, n.choice("direction", DIRECTIONS)?);
    layer.clip = n.float("clip");
    if let Some(names) = n.texts("activations").filter(|names| !names.is_empty()) {
        let [mut alphas, mut betas] = ["activation_alpha", "activation_beta"]
            .map(|name| n.floats(name).unwrap_or_default().iter());
        let names = names.iter().take(layer.activations.len());
        let read = |name: &String| match PRIVATE_ACTIVATIONS.iter().find(|op| op.name() == name) {
            Some(&op) if n.proto.domain == PRIVATE => Ok(op),
            _ if n.proto.domain == PRIVATE && name == "Clip" => {
                let bounds = alphas
                    .next()
                    .zip(betas.next())
                    .map(|(&min, &max)| UnaryOp::Clip { min, max });
                bounds.ok_or_else(|| invalid!("the activation Clip lacks a bound"))
            }
            _ => activation(name, &mut alphas, &mut betas),
        };
        layer.activations = names.map(read).collect::<Result<_>>()?;
    }

    let is_batch_first = n.flag("layout", false);
    let swap = |x: Term<'a>| {
        if is_batch_first {
            x.transpose(&[1, 0, 2])
        } else {
            x
        }
    };
    let (x, recurrence, passes) = (swap(n.input(0)), n.input(2), layer.direction.count() as i64);
    let bias = n
        .optional(3)
        .unwrap_or_else(|| x.zeros(list![passes, recurrence.size(1) * 2]));
    let lengths = n
        .optional(4)
        .unwrap_or_else(|| x.size(0).expand(list![x.size(1)]));
    let state = |index: usize| {
        n.optional(index).map_or_else(
            || x.zeros(list![passes, x.size(1), recurrence.size(2)]),
            swap,
        )
    };
    let mut operands = vec![x, n.input(1), recurrence, bias, lengths, state(5)];
    if matches!(cell, Cell::Lstm { .. }) {
        operands.extend(std::iter::once(state(6)).chain(n.optional(7)));
    }
    let arrange = |(index, y): (usize, Term<'a>)| {
        if index == 0 && is_batch_first {
            y.transpose(&[2, 0, 1, 3])
        } else {
            swap(y)
        }
    };
    Ok(n.node(Op::Recurrent(layer), &operands)
        .into_iter()
        .enumerate()
        .map(arrange)
        .collect())
}
