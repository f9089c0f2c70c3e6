//! Losses, which models for inference also use to score.

use tindra_ir::op::{Reduce, ReduceOp};
use tindra_ir::{DType, Op};

use super::reductions::log_softmax;
use super::{Operator, many, one};
use crate::error::Result;
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", "ignore_index reduction", |n| {
        loss(n, n.first_input())
    }),
    many("SoftmaxCrossEntropyLoss", "ignore_index reduction", |n| {
        let log_probabilities = log_softmax(n.first_input(), 1);
        Ok(vec![loss(n, log_probabilities)?, log_probabilities])
    }),
];

#[derive(Clone, Copy)]
enum LossReduction {
    Mean,
    Sum,
    None,
}

const LOSS_REDUCTIONS: &[(&str, LossReduction)] = &[
    ("mean", LossReduction::Mean),
    ("sum", LossReduction::Sum),
    ("none", LossReduction::None),
];

/// The negative log likelihood of the node's labels.
fn loss<'a>(n: &Node<'_, 'a>, log_probabilities: Term<'a>) -> Result<Term<'a>> {
    let ([_scores, labels], [weights]) = n.required_and_optional();
    let is_ignored = n
        .int("ignore_index")
        .map(|ignored| labels.cast(DType::I64).equals(ignored));
    let zero_if_ignored = |x: Term<'a>| match is_ignored {
        Some(is_ignored) => n.number(x.dtype(), 0.0).when(is_ignored, x),
        None => x,
    };

    // An ignored label may be out of range, so it is replaced before it is used as an index.
    let labels = zero_if_ignored(labels);
    let picked = log_probabilities
        .apply(Op::GatherElements { axis: 1 }, &[labels.unsqueeze(&[1])])
        .squeeze(&[1]);
    let weights = match weights {
        Some(weights) => weights.gather(labels, 0),
        None => n.number(picked.dtype(), 1.0).expand(list![labels.shape()]),
    };
    let weights = zero_if_ignored(weights);
    let losses = zero_if_ignored(picked).negated() * weights;

    let sum = |x: Term<'a>| x.apply(Op::Reduce(Reduce::new(ReduceOp::Sum, false)), &[]);
    Ok(match n.choice("reduction", LOSS_REDUCTIONS)? {
        LossReduction::Mean => sum(losses) / sum(weights),
        LossReduction::Sum => sum(losses),
        LossReduction::None => losses,
    })
}
