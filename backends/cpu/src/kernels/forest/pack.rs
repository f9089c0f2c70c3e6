//! Lays a forest out for the kernel.

use std::collections::HashMap;
use std::ops::Range;

use tindra_ir::op::{Aggregate, Branch, BranchTest, Forest, TreeNode};

use super::keys::{Feature, Key, KeyRange, bounds};
use super::{BLOCK, Leaves, PackedForest, Slot, Sweep, SweptBranch, Tree};

/// The steps of a walk, for one row, in a group of trees. With a block that takes about 100 µs.
const STEPS_IN_GROUP: usize = 2500;
/// Sweeping so many branches takes as long as one step of a walk.
const SWEPT_PER_STEP: usize = 10;

/// A branch that tests one range of keys.
#[derive(Clone, Copy)]
struct RangeBranch<K> {
    range: KeyRange<K>,
    /// Where its feature's keys start in a block.
    offset: u32,
    /// Within the range, and outside it.
    children: [TreeNode; 2],
}

pub fn pack<F: Feature>(forest: &Forest) -> PackedForest<F> {
    // Only the features that are tested get keys.
    let mut features: Vec<usize> = forest
        .branches()
        .iter()
        .map(|branch| branch.feature)
        .collect();
    features.sort_unstable();
    features.dedup();
    let offsets: HashMap<usize, u32> = features.iter().copied().zip((0..).step_by(BLOCK)).collect();

    // A branch keeps its position. The further branches that a set takes come after all others.
    let count = forest.branches().len();
    let mut further = Vec::new();
    let convert =
        |branch: &Branch| as_range::<F>(branch, offsets[&branch.feature], count, &mut further);
    let mut branches: Vec<_> = forest.branches().iter().map(convert).collect();
    branches.extend(further);

    let nodes = branches
        .iter()
        .flat_map(|branch| branch.children)
        .chain(forest.roots().iter().copied());
    let slots = nodes
        .zip(0..)
        .map(|(node, position)| slot(&branches, node, position))
        .collect();
    let mut depths = vec![0; branches.len()];
    let tree = |(&root, position)| Tree {
        root: position,
        depth: depth(&branches, root, &mut depths),
        sweep: Sweep::of(&branches, root),
    };
    let trees: Vec<_> = forest
        .roots()
        .iter()
        .zip(2 * branches.len() as u32..)
        .map(tree)
        .collect();
    let leaves = leaves(forest);
    PackedForest {
        groups: groups(&trees, leaves.most_weights()),
        features,
        slots,
        trees,
        leaves,
        aggregate: forest.aggregate(),
    }
}

/// `further` are the branches from position `count` on.
fn as_range<F: Feature>(
    branch: &Branch,
    offset: u32,
    count: usize,
    further: &mut Vec<RangeBranch<F::Key>>,
) -> RangeBranch<F::Key> {
    let one = F::Key::from(1);
    let missing = F::Key::MIN;
    // No float has this key, or the greatest.
    let unused = missing.plus(one);
    let (bottom, top) = if branch.passes_missing {
        (missing, missing)
    } else {
        (unused, F::Key::MAX)
    };
    let keys_of = |values: &[f64]| {
        let exact = values
            .iter()
            .filter(|&&value| F::nearest(value).into() == value);
        exact
            .map(|&value| F::nearest(value).key())
            .collect::<Vec<_>>()
    };

    let [pass, fail] = branch.children;
    let (first, last) = match branch.test {
        BranchTest::AtMost(x)
        | BranchTest::Below(x)
        | BranchTest::AtLeast(x)
        | BranchTest::Above(x)
            if x.is_nan() =>
        {
            (bottom, unused)
        }
        BranchTest::AtMost(x) => (bottom, bounds::<F>(x).1),
        BranchTest::Below(x) => (bottom, bounds::<F>(x).0.minus(one)),
        BranchTest::AtLeast(x) => (bounds::<F>(x).0, top),
        BranchTest::Above(x) => (bounds::<F>(x).1.plus(one), top),
        BranchTest::Unequal(x) => {
            return search(&keys_of(&[x]), offset, [fail, pass], count, further);
        }
        BranchTest::Among(ref values) => {
            let mut keys = keys_of(values);
            keys.extend(branch.passes_missing.then_some(missing));
            keys.sort_unstable();
            keys.dedup();
            return search(&keys, offset, [pass, fail], count, further);
        }
        ref other => unreachable!("this crate is as new as the IR, which has {other:?}"),
    };
    RangeBranch {
        range: KeyRange::new(first, last),
        offset,
        children: branch.children,
    }
}

/// A binary search for sorted keys, which ends in the first child if it finds one.
fn search<K: Key>(
    keys: &[K],
    offset: u32,
    mut children: [TreeNode; 2],
    count: usize,
    further: &mut Vec<RangeBranch<K>>,
) -> RangeBranch<K> {
    let range = match *keys {
        [] => KeyRange::new(K::MAX, K::MAX),
        [only] => KeyRange::new(only, only),
        _ => {
            let (low, high) = keys.split_at(keys.len() / 2);
            children = [low, high].map(|half| {
                let branch = search(half, offset, children, count, further);
                further.push(branch);
                TreeNode::Branch(count + further.len() - 1)
            });
            KeyRange::new(K::MIN, low[low.len() - 1])
        }
    };
    RangeBranch {
        range,
        offset,
        children,
    }
}

fn slot<K: Key>(branches: &[RangeBranch<K>], node: TreeNode, position: u32) -> Slot<K> {
    match node {
        TreeNode::Branch(index) => Slot {
            range: branches[index].range,
            offset: branches[index].offset,
            next: 2 * index as u32,
        },
        TreeNode::Leaf(index) => Slot {
            range: KeyRange {
                shift: K::from(index as i32),
                limit: K::MAX,
            },
            offset: 0,
            next: position,
        },
    }
}

/// The most branches on a path from a node. `depths` has those that are known, and otherwise 0.
fn depth<K>(branches: &[RangeBranch<K>], root: TreeNode, depths: &mut [usize]) -> usize {
    let known = |node: TreeNode, depths: &[usize]| match node {
        TreeNode::Branch(index) if depths[index] == 0 => Err(index),
        TreeNode::Branch(index) => Ok(depths[index]),
        TreeNode::Leaf(_) => Ok(0),
    };
    let mut path = Vec::from_iter(known(root, depths).err());
    while let Some(&index) = path.last() {
        match branches[index].children.map(|child| known(child, depths)) {
            [Err(child), _] | [_, Err(child)] => path.push(child),
            [Ok(a), Ok(b)] => {
                depths[index] = 1 + a.max(b);
                path.pop();
            }
        }
    }
    known(root, depths).unwrap_or(0)
}

impl<K: Key> Sweep<K> {
    /// `None` if the tree has more paths than a key has bits.
    fn of(branches: &[RangeBranch<K>], root: TreeNode) -> Option<Self> {
        let mut sweep = Self {
            branches: Vec::new(),
            leaves: Vec::new(),
        };
        sweep.add(branches, root, K::BITS)?;
        Some(sweep)
    }

    fn add(
        &mut self,
        branches: &[RangeBranch<K>],
        node: TreeNode,
        depth_left: usize,
    ) -> Option<()> {
        let index = match node {
            TreeNode::Branch(index) => index,
            TreeNode::Leaf(index) => {
                self.leaves.push(index as u32);
                return (self.leaves.len() <= K::BITS).then_some(());
            }
        };
        let RangeBranch {
            range,
            offset,
            children,
        } = branches[index];
        let first = self.leaves.len();
        self.add(branches, children[0], depth_left.checked_sub(1)?)?;
        let inner_leaves = K::mask(first..self.leaves.len());
        self.branches.push(SweptBranch {
            range,
            offset,
            inner_leaves,
        });
        self.add(branches, children[1], depth_left - 1)
    }
}

fn leaves<F: Feature>(forest: &Forest) -> Leaves<F> {
    // Most leaves of a classifier's deep trees have one class that is not 0.
    let is_sum = forest.aggregate() == Aggregate::Sum;
    let mut weights = Vec::new();
    let mut starts = vec![0];
    for leaf in forest.leaves() {
        let counted = leaf.iter().filter(|&&(_, weight)| !is_sum || weight != 0.0);
        weights.extend(counted.map(|&(target, weight)| (target as u32, F::nearest(weight))));
        starts.push(weights.len());
    }
    if is_sum && starts.windows(2).all(|pair| pair[1] - pair[0] <= 1) {
        let only = |pair: &[usize]| {
            weights[pair[0]..pair[1]]
                .first()
                .copied()
                .unwrap_or_default()
        };
        return Leaves::Single(starts.windows(2).map(only).collect());
    }
    Leaves::Several { weights, starts }
}

impl<F> Leaves<F> {
    fn most_weights(&self) -> usize {
        match self {
            Self::Single(_) => 1,
            Self::Several { starts, .. } => starts
                .windows(2)
                .map(|pair| pair[1] - pair[0])
                .max()
                .unwrap_or(0),
        }
    }
}

/// Cuts the trees into runs, each with its cost in steps for one row.
fn groups<K>(trees: &[Tree<K>], most_weights: usize) -> Vec<(Range<usize>, usize)> {
    let mut groups: Vec<(Range<usize>, usize)> = Vec::new();
    for (index, tree) in trees.iter().enumerate() {
        let swept = tree
            .sweep
            .as_ref()
            .map(|sweep| sweep.branches.len() / SWEPT_PER_STEP);
        let steps = swept.unwrap_or(tree.depth) + most_weights + 1;
        match groups.last_mut() {
            Some((run, total)) if *total + steps <= STEPS_IN_GROUP => {
                run.end = index + 1;
                *total += steps;
            }
            _ => groups.push((index..index + 1, steps)),
        }
    }
    groups
}
