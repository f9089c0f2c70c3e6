//! Ensembles of decision trees.

use std::fmt;
use std::sync::Arc;

use super::checks::{ranked, required};
use super::properties::Schema;
use crate::error::{Result, ensure};
use crate::{DType, Dim, Fact, TensorType};

/// `(x)`: walks each row of `x[rows, features]` down every tree, and gives `[rows, targets]`.
///
/// Each leaf that a row reaches has weights for some targets. They are rounded to the type of `x`,
/// which is `f32` or `f64`, and combined in that type, in the order of the trees. A target that
/// gets no weight is 0.
#[derive(Clone, PartialEq)]
pub struct Forest(Arc<Trees>);

#[derive(PartialEq)]
struct Trees {
    roots: Vec<TreeNode>,
    branches: Vec<Branch>,
    leaves: Vec<Vec<(usize, f64)>>,
    targets: usize,
    aggregate: Aggregate,
    /// One more than the greatest feature that is tested.
    features: usize,
}

/// A position in a [`Forest`]'s list of branches or of leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TreeNode {
    /// It tests a feature.
    Branch(usize),
    /// It has weights.
    Leaf(usize),
}

/// A node that sends a row to one of two others.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Branch {
    /// The column that is tested.
    pub feature: usize,
    /// The test. It is exact, whatever the feature's type.
    pub test: BranchTest,
    /// Whether NaN passes, even where the test says otherwise.
    pub passes_missing: bool,
    /// Where a row goes if it passes, and where if it fails.
    pub children: [TreeNode; 2],
}

/// What a feature must be to pass a [`Branch`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum BranchTest {
    /// `x <= threshold`.
    AtMost(f64),
    /// `x < threshold`.
    Below(f64),
    /// `x >= threshold`.
    AtLeast(f64),
    /// `x > threshold`.
    Above(f64),
    /// `x != value`.
    Unequal(f64),
    /// `x` equals one of these.
    Among(Box<[f64]>),
}

/// How the weights that a target gets are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Aggregate {
    /// Their sum.
    Sum,
    /// The least.
    Min,
    /// The greatest.
    Max,
}

impl Branch {
    /// A branch at which NaN gets no special treatment.
    pub fn new(feature: usize, test: BranchTest, children: [TreeNode; 2]) -> Self {
        Self {
            feature,
            test,
            passes_missing: false,
            children,
        }
    }

    /// Where a row with this value of the feature goes.
    pub fn follow(&self, x: f64) -> TreeNode {
        let passes = match self.test {
            BranchTest::AtMost(threshold) => x <= threshold,
            BranchTest::Below(threshold) => x < threshold,
            BranchTest::AtLeast(threshold) => x >= threshold,
            BranchTest::Above(threshold) => x > threshold,
            BranchTest::Unequal(value) => x != value,
            BranchTest::Among(ref values) => values.contains(&x),
        };
        let passes = passes || (self.passes_missing && x.is_nan());
        self.children[usize::from(!passes)]
    }
}

impl Forest {
    pub(super) const SCHEMA: Schema<'static> = Schema::new("Forest", 1..=1);

    /// The most branches, leaves, targets and features.
    const LARGEST: usize = 1 << 28;

    /// Each leaf is a list of targets with their weights. Several branches of one tree may lead to
    /// the same node.
    ///
    /// # Errors
    /// If a node or a target does not exist, a tree has a cycle, or trees share a branch.
    pub fn new(
        roots: Vec<TreeNode>,
        branches: Vec<Branch>,
        leaves: Vec<Vec<(usize, f64)>>,
        targets: usize,
        aggregate: Aggregate,
    ) -> Result<Self> {
        let features = branches
            .iter()
            .map(|branch| branch.feature.saturating_add(1))
            .max()
            .unwrap_or(0);
        let counts = [roots.len(), branches.len(), leaves.len(), targets, features];
        ensure!(
            counts.iter().all(|&count| count <= Self::LARGEST),
            "the trees have over {} nodes, targets or features",
            Self::LARGEST
        );
        for &(target, _) in leaves.iter().flatten() {
            ensure!(
                target < targets,
                "a leaf has target {target}, but there are {targets}"
            );
        }
        for node in branches
            .iter()
            .flat_map(|branch| &branch.children)
            .chain(&roots)
        {
            let exists = match *node {
                TreeNode::Branch(index) => index < branches.len(),
                TreeNode::Leaf(index) => index < leaves.len(),
            };
            ensure!(exists, "a tree leads to {node:?}, which is missing");
        }
        check_no_cycle(&roots, &branches)?;
        Ok(Self(Arc::new(Trees {
            roots,
            branches,
            leaves,
            targets,
            aggregate,
            features,
        })))
    }

    /// Where each tree starts.
    pub fn roots(&self) -> &[TreeNode] {
        &self.0.roots
    }

    /// The branches of all trees.
    pub fn branches(&self) -> &[Branch] {
        &self.0.branches
    }

    /// The leaves of all trees.
    pub fn leaves(&self) -> &[Vec<(usize, f64)>] {
        &self.0.leaves
    }

    /// The size of the result's last axis.
    pub fn targets(&self) -> usize {
        self.0.targets
    }

    /// How weights are combined.
    pub fn aggregate(&self) -> Aggregate {
        self.0.aggregate
    }

    /// The fewest features that a row must have.
    pub fn features(&self) -> usize {
        self.0.features
    }

    pub(super) fn infer(&self, operands: &[&Fact]) -> Result<Fact> {
        let [x] = required(operands);
        let dtype = x.dtype();
        ensure!(
            matches!(dtype, DType::F32 | DType::F64),
            "trees take f32 or f64, not {dtype}"
        );
        let shape = ranked("the features", x, 2)?;
        let (given, needed) = (&shape[1], self.features());
        ensure!(
            !given.is_below(&needed.into()),
            "the trees read {needed} features, but there are {given}"
        );
        Ok(TensorType::new(dtype, [shape[0].clone(), Dim::from(self.targets())]).into())
    }
}

/// A depth-first search, with a stack of its own since a tree may be very deep.
fn check_no_cycle(roots: &[TreeNode], branches: &[Branch]) -> Result<()> {
    #[derive(Clone, Copy)]
    enum Mark {
        Unseen,
        OnPath,
        InTree(usize),
    }
    let mut marks = vec![Mark::Unseen; branches.len()];
    for (tree, &root) in roots.iter().enumerate() {
        // Each entry says whether the search is leaving its node.
        let mut stack = vec![(root, false)];
        while let Some((node, is_leaving)) = stack.pop() {
            let TreeNode::Branch(index) = node else {
                continue;
            };
            match marks[index] {
                Mark::OnPath => {
                    ensure!(is_leaving, "tree {tree} has a cycle");
                    marks[index] = Mark::InTree(tree);
                }
                Mark::InTree(other) => {
                    ensure!(other == tree, "trees {other} and {tree} share a branch");
                }
                Mark::Unseen => {
                    marks[index] = Mark::OnPath;
                    stack.push((node, true));
                    stack.extend(branches[index].children.map(|child| (child, false)));
                }
            }
        }
    }
    Ok(())
}

impl fmt::Debug for Forest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Forest")
            .field("trees", &self.roots().len())
            .field("branches", &self.branches().len())
            .field("aggregate", &self.aggregate())
            .finish_non_exhaustive()
    }
}

#[test]
fn a_cycle_or_a_missing_node_is_refused() {
    use TreeNode::Leaf;
    let at = TreeNode::Branch;
    for (roots, children, target, problem) in [
        (
            vec![at(0)],
            [[at(1), Leaf(0)], [Leaf(0), at(0)]],
            0,
            "cycle",
        ),
        (vec![at(0)], [[at(1), at(1)], [at(1), Leaf(0)]], 0, "cycle"),
        (vec![at(0)], [[at(2), Leaf(0)], [Leaf(0); 2]], 0, "missing"),
        (vec![Leaf(1)], [[Leaf(0); 2]; 2], 0, "missing"),
        (
            vec![at(0), at(1)],
            [[at(1), Leaf(0)], [Leaf(0); 2]],
            0,
            "share",
        ),
        (vec![at(0)], [[Leaf(0); 2]; 2], 1, "target"),
    ] {
        let branches = children.map(|children| Branch::new(0, BranchTest::Below(0.0), children));
        let forest = Forest::new(
            roots,
            branches.into(),
            vec![vec![(target, 1.0)]],
            1,
            Aggregate::Sum,
        );
        assert!(forest.unwrap_err().to_string().contains(problem));
    }
}
