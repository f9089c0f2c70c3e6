//! Tree ensembles.

mod tables;

use std::collections::{BTreeSet, HashSet};

use tindra_ir::op::{Aggregate, Forest, TreeNode};
use tindra_ir::{DType, Op, Tensor};

use super::scores::{Transform, best_class, class_above};
use super::{as_matrix, class_labels};
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term};
use crate::operators::{Operator, many, one};
use crate::proto::ML;

pub const REGRESSOR_ATTRIBUTES: &str = "aggregate_function base_values base_values_as_tensor \
    n_targets nodes_falsenodeids nodes_featureids nodes_hitrates nodes_hitrates_as_tensor \
    nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids nodes_truenodeids \
    nodes_values nodes_values_as_tensor post_transform target_ids target_nodeids target_treeids \
    target_weights target_weights_as_tensor";
const HINTS: &str = "nodes_hitrates nodes_hitrates_as_tensor";

pub const TABLE: &[Operator] = &[
    one(
        "TreeEnsemble",
        "aggregate_function leaf_targetids leaf_weights membership_values n_targets \
         nodes_falseleafs nodes_falsenodeids nodes_featureids nodes_hitrates \
         nodes_missing_value_tracks_true nodes_modes nodes_splits nodes_trueleafs \
         nodes_truenodeids post_transform tree_roots",
        ensemble,
    )
    .of(ML)
    .since(5)
    .ignoring("nodes_hitrates"),
    many(
        "TreeEnsembleClassifier",
        "base_values base_values_as_tensor class_ids class_nodeids class_treeids class_weights \
         class_weights_as_tensor classlabels_int64s classlabels_strings nodes_falsenodeids \
         nodes_featureids nodes_hitrates nodes_hitrates_as_tensor nodes_missing_value_tracks_true \
         nodes_modes nodes_nodeids nodes_treeids nodes_truenodeids nodes_values \
         nodes_values_as_tensor post_transform",
        classify,
    )
    .of(ML)
    .ignoring(HINTS),
    one("TreeEnsembleRegressor", REGRESSOR_ATTRIBUTES, |n| {
        Ok(regress(n)?.cast(DType::F32))
    })
    .of(ML)
    .ignoring(HINTS),
];

/// Each with whether it is divided by the number of trees. The default comes first.
const AGGREGATES: [(&str, (Aggregate, bool)); 4] = [
    ("SUM", (Aggregate::Sum, false)),
    ("AVERAGE", (Aggregate::Sum, true)),
    ("MIN", (Aggregate::Min, false)),
    ("MAX", (Aggregate::Max, false)),
];

/// The input as `[rows, features]` of `f32` or `f64`.
fn features<'a>(n: &Node<'_, 'a>) -> Term<'a> {
    let x = as_matrix(n.first_input());
    x.cast(if x.dtype() == DType::F64 {
        DType::F64
    } else {
        DType::F32
    })
}

fn walk<'a>(x: Term<'a>, forest: &Forest, is_average: bool) -> Term<'a> {
    let scores = x.apply(Op::Forest(forest.clone()), &[]);
    if is_average {
        scores / forest.roots().len() as f64
    } else {
        scores
    }
}

fn with_base<'a>(n: &Node<'_, 'a>, scores: Term<'a>, base: &[f64]) -> Term<'a> {
    let base = (!base.is_empty()).then(|| n.constant(Tensor::vector(base.to_vec())));
    scores.plus(base.map(|base| base.cast(scores.dtype())))
}

fn ensemble<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (_, (aggregate, is_average)) = match n.count("aggregate_function").unwrap_or(1) {
        0 => AGGREGATES[1],
        1 => AGGREGATES[0],
        number @ (2 | 3) => AGGREGATES[number],
        other => return Err(unsupported!("attribute \"aggregate_function\" of {other}")),
    };
    let number = n.count("post_transform").unwrap_or(0);
    let Some((_, transform)) = Transform::ALL.get(number) else {
        return Err(unsupported!("attribute \"post_transform\" of {number}"));
    };
    let scores = walk(
        features(n),
        &tables::by_positions(n, aggregate)?,
        is_average,
    );
    Ok(transform.apply(scores).cast(n.first_input().dtype()))
}

/// The scores have the type that the trees compute in.
pub fn regress<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (aggregate, is_average) = n.choice("aggregate_function", &AGGREGATES)?;
    let targets = n.required("n_targets", Node::count);
    let base = tables::numbers(n, "base_values")?;
    ensure!(
        [0, targets].contains(&base.len()),
        "there are {} base_values for {targets} targets",
        base.len()
    );
    let scores = walk(
        features(n),
        &tables::by_ids(n, "target", targets, aggregate)?,
        is_average,
    );
    Ok(Transform::of(n)?.apply(with_base(n, scores, &base)))
}

/// A classifier's trees, on its input.
struct Classifier<'n, 'm, 'a> {
    n: &'n Node<'m, 'a>,
    x: Term<'a>,
    forest: Forest,
    sums: Term<'a>,
    base: Vec<f64>,
    transform: Transform,
}

fn classify<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let labels = class_labels(n, "classlabels_int64s")?;
    let (x, classes) = (features(n), labels.len());
    let forest = tables::by_ids(n, "class", classes, Aggregate::Sum)?;
    let base = tables::numbers(n, "base_values")?;
    ensure!(
        base.len() <= classes,
        "there are {} base_values for {classes} classes",
        base.len()
    );
    let weighted: BTreeSet<usize> = forest
        .leaves()
        .iter()
        .flatten()
        .map(|&(class, _)| class)
        .collect();
    let transform = Transform::of(n)?;
    let classifier = Classifier {
        n,
        x,
        sums: walk(x, &forest, false),
        forest,
        base,
        transform,
    };

    let is_string = labels.dtype() == DType::String;
    let label_of = |class| n.constant(labels).gather(class, 0);
    let (label, scores) = match classes {
        2 => {
            let (class, scores) = classifier.of_two(&weighted)?;
            // With weights for both classes, ONNX Runtime gives 0 or 1 for integer labels.
            (
                if weighted.len() == 2 && !is_string {
                    class
                } else {
                    label_of(class)
                },
                scores,
            )
        }
        _ => {
            let (class, scores) = classifier.of_many();
            (label_of(class), scores)
        }
    };
    Ok(vec![label, scores.cast(DType::F32)])
}

impl<'a> Classifier<'_, '_, 'a> {
    fn weights(&self) -> impl Iterator<Item = f64> {
        self.forest
            .leaves()
            .iter()
            .flatten()
            .map(|&(_, weight)| weight)
    }

    /// The classes for which every row gets a weight, since all leaves of some tree have one.
    fn always_weighted(&self) -> BTreeSet<usize> {
        let mut always = BTreeSet::new();
        let mut seen = HashSet::new();
        for &root in self.forest.roots() {
            let mut common: Option<BTreeSet<usize>> = None;
            let mut unvisited = vec![root];
            while let Some(node) = unvisited.pop() {
                match node {
                    TreeNode::Branch(index) if seen.insert(index) => {
                        unvisited.extend(self.forest.branches()[index].children);
                    }
                    TreeNode::Branch(_) => {}
                    TreeNode::Leaf(index) => {
                        let own = self.forest.leaves()[index].iter().map(|&(class, _)| class);
                        let is_common =
                            |class: &usize| common.as_ref().is_none_or(|all| all.contains(class));
                        common = Some(own.filter(is_common).collect());
                    }
                }
            }
            always.extend(common.unwrap_or_default());
            if always.len() == self.forest.targets() {
                break;
            }
        }
        always
    }

    /// Whether each row gets any weight for each class. That takes a second walk.
    fn is_weighted(&self) -> Term<'a> {
        let forest = &self.forest;
        let ones = |leaf: &Vec<(usize, f64)>| leaf.iter().map(|&(class, _)| (class, 1.0)).collect();
        let leaves = forest.leaves().iter().map(ones).collect();
        let (roots, branches) = (forest.roots().to_vec(), forest.branches().to_vec());
        match Forest::new(roots, branches, leaves, forest.targets(), Aggregate::Sum) {
            Ok(counting) => walk(self.x, &counting, false).greater(0.0),
            Err(error) => self.n.emitter.fail(error.into()),
        }
    }

    /// A class that gets neither a weight nor a base value cannot win.
    fn of_many(&self) -> (Term<'a>, Term<'a>) {
        let classes = self.forest.targets();
        let mut base = self.base.clone();
        base.resize(if base.is_empty() { 0 } else { classes }, 0.0);
        let scores = with_base(self.n, self.sums, &base);
        let mut certain = self.always_weighted();
        certain.extend(0..self.base.len());
        let mut contenders = scores;
        if certain.len() < classes
            && !(base.is_empty() && self.weights().all(|weight| weight > 0.0))
        {
            let is_certain =
                Tensor::vector((0..classes).map(|class| certain.contains(&class)).collect());
            contenders = scores.when(
                self.is_weighted().or(self.n.constant(is_certain)),
                f64::NEG_INFINITY,
            );
        }
        (best_class(contenders), self.transform.apply(scores))
    }

    /// Exporters give weights only to the first class, and mean them for the second. If none is
    /// negative they are probabilities, and otherwise margins.
    fn of_two(&self, weighted: &BTreeSet<usize>) -> Result<(Term<'a>, Term<'a>)> {
        let n = self.n;
        let are_probabilities = weighted.len() == 1 && self.weights().all(|weight| weight >= 0.0);
        let (threshold, total) = if are_probabilities {
            (0.5, 1.0)
        } else {
            (0.0, 0.0)
        };
        let [first, second] = [0, 1].map(|class| self.sums.slice(1, class, class + 1));
        let based = with_base(n, first, &self.base[..self.base.len().min(1)]);
        let shown = |first: Term<'a>| {
            if weighted.contains(&0) {
                first
            } else {
                first * 0.0
            }
        };
        let both = |first, second| self.transform.apply(n.concat(&[first, second], 1));

        let from_first = || match self.base[..] {
            [_, _] => Result::<_>::Ok((based, both(based, second))),
            _ => Ok((based, self.transform.for_two_classes(n, based, total)?)),
        };
        let from_both = || match self.base[..] {
            [_, base] => (
                first + base,
                both(shown((first + base).negated()), first + base),
            ),
            _ => (second, both(shown(based), second)),
        };
        let (decision, scores) = if !weighted.contains(&1) {
            from_first()?
        } else if self.always_weighted().contains(&1) {
            from_both()
        } else {
            let has_second = self.is_weighted().slice(1, 1, 2);
            let (with, without) = (from_both(), from_first()?);
            (
                with.0.when(has_second, without.0),
                with.1.when(has_second, without.1),
            )
        };
        Ok((class_above(decision, threshold), scores))
    }
}
