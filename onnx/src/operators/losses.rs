//! Losses, which models for inference also use to score.

use tindra_ir::op::{Reduce, ReduceOp};
use tindra_ir::{DType, Op};

use super::reductions::log_softmax;
use super::{Operator, many, one};
use crate::error::Result;
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", "ignore_index reduction", |n| {
        loss(n, n.input(0))
    }),
    many("SoftmaxCrossEntropyLoss", "ignore_index reduction", |n| {
        let log_probabilities = log_softmax(n.input(0), 1);
        Ok(vec![loss(n, log_probabilities)?, log_probabilities])
    }),
];

fn loss<'a>(n: &Node<'_, 'a>, log_probabilities: Term<'a>) -> Result<Term<'a>> {
    let labels = n.input(1);
    let is_ignored = n
        .int("ignore_index")
        .map(|ignored| labels.cast(DType::I64).equals(ignored));
    let unless_ignored = |x: Term<'a>| {
        is_ignored.map_or(x, |is_ignored| x.number(x.dtype(), 0.0).when(is_ignored, x))
    };
    let labels = unless_ignored(labels);
    let picked = log_probabilities
        .apply(Op::GatherElements { axis: 1 }, &[labels.unsqueeze(&[1])])
        .squeeze(&[1]);
    let ones = || n.number(picked.dtype(), 1.0).expand(list![labels.shape()]);
    let weights = unless_ignored(
        n.optional(2)
            .map_or_else(ones, |weights| weights.gather(labels, 0)),
    );
    let losses = unless_ignored(picked).negated() * weights;
    let sum = |x: Term<'a>| x.apply(Op::Reduce(Reduce::new(ReduceOp::Sum, false)), &[]);
    Ok(
        match n.choice(
            "reduction",
            &[("mean", Some(true)), ("sum", Some(false)), ("none", None)],
        )? {
            Some(true) => sum(losses) / sum(weights),
            Some(false) => sum(losses),
            None => losses,
        },
    )
}
