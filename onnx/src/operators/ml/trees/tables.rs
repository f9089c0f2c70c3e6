//! Reads trees from the parallel lists in which ONNX stores their nodes.

use std::collections::{HashMap, HashSet};

use tindra_ir::op::{Aggregate, Branch, BranchTest, Forest, TreeNode};

use crate::error::{Result, ensure, invalid};
use crate::import::Node;
use crate::operators::ml::stored_list;
use crate::proto::PRIVATE;

/// In the order of the numbers that `TreeEnsemble` gives them.
const MODES: [&str; 7] = [
    "BRANCH_LEQ",
    "BRANCH_LT",
    "BRANCH_GTE",
    "BRANCH_GT",
    "BRANCH_EQ",
    "BRANCH_NEQ",
    "BRANCH_MEMBER",
];
const MEMBER: usize = 6;

fn comparison(mode: usize, value: f64) -> Result<BranchTest> {
    Ok(match mode {
        0 => BranchTest::AtMost(value),
        1 => BranchTest::Below(value),
        2 => BranchTest::AtLeast(value),
        3 => BranchTest::Above(value),
        4 => BranchTest::Among([value].into()),
        5 => BranchTest::Unequal(value),
        _ => return Err(invalid!("a node has the mode {mode}")),
    })
}

fn check_length(name: &str, length: usize, wanted: usize) -> Result<()> {
    ensure!(
        length == wanted,
        "{name} has {length} entries, not {wanted}"
    );
    Ok(())
}

fn ints<'m>(n: &Node<'m, '_>, name: &str, length: usize) -> Result<&'m [i64]> {
    let list = n.ints(name).unwrap_or_default();
    check_length(name, list.len(), length).map(|()| list)
}

fn counts(n: &Node<'_, '_>, name: &str, length: usize) -> Result<Vec<usize>> {
    let list = n.counts(name).unwrap_or_default();
    check_length(name, list.len(), length).map(|()| list)
}

/// A list of floats, which may be stored as a tensor instead.
pub fn numbers(n: &Node<'_, '_>, name: &str) -> Result<Vec<f64>> {
    let listed = n.floats(name).unwrap_or_default();
    let stored = stored_numbers(n, &format!("{name}_as_tensor"))?;
    ensure!(
        listed.is_empty() || stored.is_empty(),
        "{name} is given twice"
    );
    Ok(listed
        .iter()
        .copied()
        .map(f64::from)
        .chain(stored)
        .collect())
}

fn stored_numbers(n: &Node<'_, '_>, name: &str) -> Result<Vec<f64>> {
    Ok(stored_list(n, name)?
        .map(|list| list.to_floats())
        .transpose()?
        .unwrap_or_default())
}

/// Whether missing values pass each node's test. The list may be short.
fn passes_missing(n: &Node<'_, '_>) -> impl Fn(usize) -> bool {
    let flags = n
        .ints("nodes_missing_value_tracks_true")
        .unwrap_or_default();
    |node| flags.get(node).is_some_and(|&flag| flag != 0)
}

/// The form in which each node has an id within its tree. `weights` starts the names of the lists
/// of weights.
pub fn by_ids(
    n: &Node<'_, '_>,
    weights: &str,
    targets: usize,
    aggregate: Aggregate,
) -> Result<Forest> {
    let modes = n.words("nodes_modes").unwrap_or_default();
    let count = modes.len();
    let trees = ints(n, "nodes_treeids", count)?;
    let ids = ints(n, "nodes_nodeids", count)?;
    let features = ints(n, "nodes_featureids", count)?;
    let children = [
        ints(n, "nodes_truenodeids", count)?,
        ints(n, "nodes_falsenodeids", count)?,
    ];
    let values = numbers(n, "nodes_values")?;
    check_length("nodes_values", values.len(), count)?;

    // Number the branches and the leaves. A tree's first node is its root.
    let mut nodes = HashMap::with_capacity(count);
    let (mut roots, mut seen_trees) = (Vec::new(), HashSet::new());
    let mut leaves = Vec::new();
    for (position, mode) in modes.iter().enumerate() {
        let (tree, id) = (trees[position], ids[position]);
        let node = if mode == b"LEAF" {
            leaves.push(Vec::new());
            TreeNode::Leaf(leaves.len() - 1)
        } else {
            TreeNode::Branch(position - leaves.len())
        };
        ensure!(
            nodes.insert((tree, id), node).is_none(),
            "tree {tree} has node {id} twice"
        );
        if (position == 0 || trees[position - 1] != tree) && seen_trees.insert(tree) {
            roots.push(node);
        }
    }
    let find = |tree: i64, id: i64| {
        let node = nodes.get(&(tree, id)).copied();
        node.ok_or_else(|| invalid!("node {id} of tree {tree} is missing"))
    };

    let passes_missing = passes_missing(n);
    let mut branches = Vec::with_capacity(count - leaves.len());
    for (position, mode) in modes
        .iter()
        .enumerate()
        .filter(|(_, mode)| *mode != b"LEAF")
    {
        let known = MODES[..MEMBER]
            .iter()
            .position(|known| known.as_bytes() == mode);
        let mode = known
            .ok_or_else(|| invalid!("a node has the mode {:?}", String::from_utf8_lossy(mode)))?;
        let feature = features[position];
        let feature = feature
            .try_into()
            .map_err(|_| invalid!("a node tests feature {feature}"))?;
        let [passed, failed] = children.map(|ids| find(trees[position], ids[position]));
        let mut branch = Branch::new(
            feature,
            comparison(mode, values[position])?,
            [passed?, failed?],
        );
        branch.passes_missing = passes_missing(position);
        branches.push(branch);
    }

    let name = |suffix: &str| format!("{weights}_{suffix}");
    let weights = numbers(n, &name("weights"))?;
    let trees = ints(n, &name("treeids"), weights.len())?;
    let ids = ints(n, &name("nodeids"), weights.len())?;
    for (position, target) in counts(n, &name("ids"), weights.len())?
        .into_iter()
        .enumerate()
    {
        // Old converters also gave weights to branches, which mean nothing.
        if let TreeNode::Leaf(leaf) = find(trees[position], ids[position])? {
            leaves[leaf].push((target, weights[position]));
        }
    }
    // skl2onnx repeats a leaf's number for each class, and relies on only the first counting.
    if targets == 1 && n.proto.domain != PRIVATE {
        leaves.iter_mut().for_each(|leaf| leaf.truncate(1));
    }
    Ok(Forest::new(roots, branches, leaves, targets, aggregate)?)
}

/// The form in which nodes name each other by their positions in the lists.
pub fn by_positions(n: &Node<'_, '_>, aggregate: Aggregate) -> Result<Forest> {
    let modes = stored_numbers(n, "nodes_modes")?;
    let count = modes.len();
    let features = counts(n, "nodes_featureids", count)?;
    let splits = stored_numbers(n, "nodes_splits")?;
    check_length("nodes_splits", splits.len(), count)?;
    let children = |side: &str| {
        let ids = counts(n, &format!("nodes_{side}nodeids"), count)?;
        let are_leaves = ints(n, &format!("nodes_{side}leafs"), count)?;
        let node = |(id, &is_leaf)| {
            if is_leaf == 0 {
                TreeNode::Branch(id)
            } else {
                TreeNode::Leaf(id)
            }
        };
        Result::<Vec<_>>::Ok(ids.into_iter().zip(are_leaves).map(node).collect())
    };
    let (passed, failed) = (children("true")?, children("false")?);

    // A NaN ends each set.
    let members = stored_numbers(n, "membership_values")?;
    let mut sets = members.split(|member| member.is_nan());
    let passes_missing = passes_missing(n);
    let mut branches = Vec::with_capacity(count);
    for (position, &mode) in modes.iter().enumerate() {
        let test = match mode as usize {
            MEMBER => BranchTest::Among(
                sets.next()
                    .ok_or_else(|| invalid!("membership_values has too few sets"))?
                    .into(),
            ),
            mode => comparison(mode, splits[position])?,
        };
        let mut branch = Branch::new(
            features[position],
            test,
            [passed[position], failed[position]],
        );
        branch.passes_missing = passes_missing(position);
        branches.push(branch);
    }

    let weights = stored_numbers(n, "leaf_weights")?;
    let targets = counts(n, "leaf_targetids", weights.len())?;
    let leaves = targets
        .into_iter()
        .zip(weights)
        .map(|weight| vec![weight])
        .collect();
    let roots = n
        .required("tree_roots", Node::counts)
        .into_iter()
        .map(TreeNode::Branch)
        .collect();
    Ok(Forest::new(
        roots,
        branches,
        leaves,
        n.required("n_targets", Node::count),
        aggregate,
    )?)
}
