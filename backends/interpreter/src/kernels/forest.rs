//! One row and one tree at a time.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::{Aggregate, Forest, TreeNode};

use super::KernelCall;
use crate::element::round_to;

pub fn run(call: &KernelCall<'_>, forest: &Forest) -> Result<Vec<Tensor>> {
    let (cx, [x]) = (call.cx, call.required());
    call.fill(|y| {
        for row in 0..x.shape[0] {
            let mut scores = cx.scratch(forest.targets(), |_| None::<f64>)?;
            for &root in forest.roots() {
                let mut node = root;
                let leaf = loop {
                    cx.tick(2)?;
                    match node {
                        TreeNode::Leaf(index) => break &forest.leaves()[index],
                        TreeNode::Branch(index) => {
                            let branch = &forest.branches()[index];
                            node = branch.follow(x.float(row * x.shape[1] + branch.feature));
                        }
                    }
                };
                cx.tick(leaf.len())?;
                for &(target, weight) in leaf {
                    let weight = round_to(x.dtype, weight);
                    scores[target] = Some(match (scores[target], forest.aggregate()) {
                        (None, _) => weight,
                        (Some(score), Aggregate::Min) => score.min(weight),
                        (Some(score), Aggregate::Max) => score.max(weight),
                        (Some(score), _) => round_to(x.dtype, score + weight),
                    });
                }
            }
            for (target, score) in scores.iter().enumerate() {
                y.set_float(row * forest.targets() + target, score.unwrap_or(0.0));
            }
        }
        Ok(())
    })
}
