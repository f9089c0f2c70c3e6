//! Recurrent layers.

use tindra_ir::op::{Cell, Recurrent, UnaryOp};
use tindra_ir::{DType, Op};

use super::Site;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::operators::spellings::DIRECTIONS;
use crate::proto::Kind;

pub fn layer<'a>(n: &Site<'a>, layer: &Recurrent) -> Result<Draft<'a>> {
    let lengths = (!takes_every_step(n)).then(|| n.cast(n.operand(4), DType::I32));
    let draft = n
        .node(
            layer.cell.name(),
            &[0, 1, 2, 3].map(|index| n.operand(index)),
        )
        .inputs([lengths]);
    let draft = draft.inputs((5..n.values().len()).map(|index| Some(n.operand(index))));
    let mut draft = match layer.cell {
        Cell::Rnn => draft,
        Cell::Gru {
            linear_before_reset,
        } => draft.flag("linear_before_reset", linear_before_reset),
        Cell::Lstm { coupled } => draft.flag("input_forget", coupled),
        other => return Err(unknown(other)),
    }
    .choice("direction", DIRECTIONS, layer.direction)?;
    if let Some(hidden) = n.fact(2).shape().and_then(|shape| shape[2].fixed()) {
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

/// Whether each length is the number of steps, which is what ONNX means by no lengths.
fn takes_every_step(n: &Site<'_>) -> bool {
    let graph = n.scope.graph;
    let lengths = match graph.definition(n.values()[4]) {
        Some((Op::Expand, &[repeated, _])) => graph.fact(repeated),
        _ => n.fact(4),
    };
    lengths
        .elements()
        .zip(n.fact(0).shape())
        .is_some_and(|(lengths, x)| lengths.iter().all(|length| *length == x[0]))
}

fn with_activations<'a>(mut draft: Draft<'a>, activations: &[UnaryOp]) -> Draft<'a> {
    let (mut alphas, mut betas) = (Vec::new(), Vec::new());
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
