//! Recurrent layers.

use tindra_ir::op::{Cell, Recurrent, UnaryOp};
use tindra_ir::{DType, Op};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::export::support::Support;
use crate::operators::spellings::DIRECTIONS;
use crate::proto::Kind;

pub fn spell<'a>(n: &IrNode<'a>, layer: &Recurrent) -> Result<Draft<'a>> {
    let [x, weights, recurrence, bias, lengths, initial_h] = n.positions();
    let lengths = if takes_every_step(n, x, lengths) {
        None
    } else {
        Some(n.cast(n.operand(lengths), DType::I32))
    };
    let inputs = [x, weights, recurrence, bias].map(|index| n.operand(index));
    let states_and_peepholes = (initial_h..n.values().len()).map(|index| Some(n.operand(index)));
    let mut draft = n
        .node(layer.cell.name(), &inputs)
        .inputs([lengths])
        .inputs(states_and_peepholes);
    draft = match layer.cell {
        Cell::Rnn => draft,
        Cell::Gru {
            linear_before_reset,
        } => draft.flag("linear_before_reset", linear_before_reset),
        Cell::Lstm { coupled } => draft.flag("input_forget", coupled),
        other => return Err(unknown(other)),
    };
    draft = draft.choice("direction", DIRECTIONS, layer.direction)?;
    if let Some(hidden) = n
        .fact(recurrence)
        .shape()
        .and_then(|shape| shape[2].fixed())
    {
        draft = draft.int("hidden_size", hidden);
    }
    if let Some(clip) = layer.clip {
        draft = draft.float("clip", clip);
    }
    let are_usual = layer.activations == Recurrent::new(layer.cell, layer.direction).activations;
    Ok(draft.when(!are_usual, |draft| {
        with_activations(draft, &layer.activations)
    }))
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    match (op_type, dtype) {
        ("RNN" | "GRU" | "LSTM", DType::BF16) => Some(Support::Since(22)),
        _ => None,
    }
}

/// Whether each length is the number of steps, which is what ONNX means by no lengths.
fn takes_every_step(n: &IrNode<'_>, x: usize, lengths: usize) -> bool {
    let graph = n.scope.graph;
    let lengths = match graph.definition(n.values()[lengths]) {
        Some((Op::Expand, &[repeated, _])) => graph.fact(repeated),
        _ => n.fact(lengths),
    };
    let (Some(lengths), Some([steps, ..])) = (lengths.elements(), n.fact(x).shape()) else {
        return false;
    };
    lengths.iter().all(|length| length == steps)
}

fn with_activations<'a>(mut draft: Draft<'a>, activations: &[UnaryOp]) -> Draft<'a> {
    let mut alphas = Vec::new();
    let mut betas = Vec::new();
    for &activation in activations {
        match activation {
            UnaryOp::Relu | UnaryOp::Tanh | UnaryOp::Sigmoid | UnaryOp::Softplus => {}
            UnaryOp::LeakyRelu { alpha } | UnaryOp::Elu { alpha } => alphas.push(alpha),
            UnaryOp::HardSigmoid { alpha, beta }
            | UnaryOp::Clip {
                min: alpha,
                max: beta,
            } => {
                alphas.push(alpha);
                betas.push(beta);
                draft = draft.when(matches!(activation, UnaryOp::Clip { .. }), Draft::private);
            }
            _ => draft = draft.private(),
        }
    }
    let names = activations
        .iter()
        .map(|activation| activation.name().into())
        .collect();
    let draft = draft.attribute("activations", Kind::Strings, |list| list.strings = names);
    draft
        .floats("activation_alpha", alphas)
        .floats("activation_beta", betas)
}
