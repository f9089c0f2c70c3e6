//! Trees, as a `TreeEnsembleRegressor`.

use std::collections::{HashMap, VecDeque};

use tindra_ir::op::{Aggregate, Branch, BranchTest, Forest, TreeNode};
use tindra_ir::{DType, Tensor};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::proto::ML;

const AGGREGATES: [(&str, Aggregate); 3] = [
    ("SUM", Aggregate::Sum),
    ("MIN", Aggregate::Min),
    ("MAX", Aggregate::Max),
];

/// One entry of the lists `nodes_…`.
#[derive(Default)]
struct Entry {
    tree: usize,
    id: usize,
    mode: &'static str,
    feature: usize,
    value: f64,
    passes_missing: bool,
    children: [usize; 2],
}

/// One entry of the lists `target_…`.
struct Weight {
    tree: usize,
    id: usize,
    target: usize,
    value: f64,
}

pub fn spell<'a>(n: &IrNode<'a>, forest: &Forest) -> Result<Draft<'a>> {
    let (mut entries, mut weights) = (Vec::new(), Vec::new());
    for tree in 0..forest.roots().len() {
        list_tree(forest, tree, &mut entries, &mut weights)?;
    }
    let nodes = |field: fn(&Entry) -> usize| Vec::from_iter(entries.iter().map(field));
    let targets = |field: fn(&Weight) -> usize| Vec::from_iter(weights.iter().map(field));
    let draft = n
        .pass("TreeEnsembleRegressor")
        .choice("aggregate_function", &AGGREGATES, forest.aggregate())?
        .count("n_targets", forest.targets())
        .counts("nodes_treeids", &nodes(|entry| entry.tree))
        .counts("nodes_nodeids", &nodes(|entry| entry.id))
        .texts("nodes_modes", entries.iter().map(|entry| entry.mode))
        .counts("nodes_featureids", &nodes(|entry| entry.feature))
        .counts(
            "nodes_missing_value_tracks_true",
            &nodes(|entry| entry.passes_missing.into()),
        )
        .counts("nodes_truenodeids", &nodes(|entry| entry.children[0]))
        .counts("nodes_falsenodeids", &nodes(|entry| entry.children[1]))
        .counts("target_treeids", &targets(|weight| weight.tree))
        .counts("target_nodeids", &targets(|weight| weight.id))
        .counts("target_ids", &targets(|weight| weight.target));

    // The standard operator gives `f32`, and ONNX Runtime reads its numbers in the input's type.
    let values = Vec::from_iter(entries.iter().map(|entry| entry.value));
    let weights = Vec::from_iter(weights.iter().map(|weight| weight.value));
    let narrowed = |numbers: &[f64]| Vec::from_iter(numbers.iter().map(|&number| number as f32));
    let is_exact = |&value: &f64| value.is_nan() || f64::from(value as f32) == value;
    let is_repeated = forest.targets() == 1 && forest.leaves().iter().any(|leaf| leaf.len() > 1);
    Ok(
        if n.fact(0).dtype() == DType::F32 && values.iter().all(is_exact) && !is_repeated {
            draft
                .of(ML)
                .floats("nodes_values", narrowed(&values))
                .floats("target_weights", narrowed(&weights))
        } else {
            draft
                .private()
                .tensor("nodes_values_as_tensor", &Tensor::vector(values))
                .tensor("target_weights_as_tensor", &Tensor::vector(weights))
        },
    )
}

/// The comparisons that a branch makes in turn, of which one must hold.
fn comparisons(branch: &Branch) -> Result<(&'static str, &[f64])> {
    let (mode, value) = match &branch.test {
        BranchTest::AtMost(value) => ("BRANCH_LEQ", value),
        BranchTest::Below(value) => ("BRANCH_LT", value),
        BranchTest::AtLeast(value) => ("BRANCH_GTE", value),
        BranchTest::Above(value) => ("BRANCH_GT", value),
        BranchTest::Unequal(value) => ("BRANCH_NEQ", value),
        BranchTest::Among(values) if values.is_empty() => ("BRANCH_EQ", &f64::NAN),
        BranchTest::Among(values) => return Ok(("BRANCH_EQ", values)),
        other => return Err(unknown(other)),
    };
    Ok((mode, std::slice::from_ref(value)))
}

/// Lists a tree's nodes breadth first, so that their ids are in order.
fn list_tree(
    forest: &Forest,
    tree: usize,
    entries: &mut Vec<Entry>,
    weights: &mut Vec<Weight>,
) -> Result<()> {
    let mut ids = HashMap::new();
    let mut next_id = 0;
    let mut unlisted = VecDeque::new();
    let mut id_of = |node: TreeNode, unlisted: &mut VecDeque<_>| {
        if let Some(&id) = ids.get(&node) {
            return Result::<usize>::Ok(id);
        }
        let id = next_id;
        next_id += match node {
            TreeNode::Branch(index) => comparisons(&forest.branches()[index])?.1.len(),
            TreeNode::Leaf(_) => 1,
        };
        ids.insert(node, id);
        unlisted.push_back((node, id));
        Ok(id)
    };
    id_of(forest.roots()[tree], &mut unlisted)?;
    while let Some((node, id)) = unlisted.pop_front() {
        let branch = match node {
            TreeNode::Branch(index) => &forest.branches()[index],
            TreeNode::Leaf(index) => {
                entries.push(Entry {
                    tree,
                    id,
                    mode: "LEAF",
                    ..Entry::default()
                });
                let weight = |&(target, value)| Weight {
                    tree,
                    id,
                    target,
                    value,
                };
                weights.extend(forest.leaves()[index].iter().map(weight));
                continue;
            }
        };
        let passed = id_of(branch.children[0], &mut unlisted)?;
        let failed = id_of(branch.children[1], &mut unlisted)?;
        let (mode, values) = comparisons(branch)?;
        for (position, &value) in values.iter().enumerate() {
            let is_last = position + 1 == values.len();
            entries.push(Entry {
                tree,
                id: id + position,
                mode,
                feature: branch.feature,
                value,
                passes_missing: branch.passes_missing,
                children: [passed, if is_last { failed } else { id + position + 1 }],
            });
        }
    }
    Ok(())
}
