//! Random ensembles against the interpreter's plain walk. The results must be the same exactly.

use tindra_ir::op::{Aggregate, Branch, BranchTest, FeatureOp, Forest, Lookup, TreeNode};
use tindra_ir::{DType, Op, Tensor};

use super::harness::{Case, check};

/// Some are no `f32`, or lie beyond all of them.
const NUMBERS: [f64; 14] = [
    f64::NAN,
    f64::NEG_INFINITY,
    f64::INFINITY,
    -1e300,
    1e300,
    -1e-60,
    1e-60,
    -0.0,
    0.0,
    -0.1,
    0.1,
    0.5,
    1.0,
    -1.0,
];

#[derive(Default)]
struct Nodes {
    branches: Vec<Branch>,
    leaves: Vec<Vec<(usize, f64)>>,
    features: usize,
    targets: usize,
    most_weights: usize,
}

impl Nodes {
    fn grow(&mut self, case: &mut Case, depth: usize) -> TreeNode {
        if depth == 0 || case.rng.usize(..6) == 0 {
            let count = case.rng.usize(..=self.most_weights);
            let weight = |_| {
                (
                    case.rng.usize(..self.targets),
                    (case.rng.f64() - 0.5) * f64::from(case.rng.u8(..3)),
                )
            };
            self.leaves.push((0..count).map(weight).collect());
            return TreeNode::Leaf(self.leaves.len() - 1);
        }
        let number = case.pick(&NUMBERS);
        let test = match case.rng.usize(..6) {
            0 => BranchTest::AtMost(number),
            1 => BranchTest::Below(number),
            2 => BranchTest::AtLeast(number),
            3 => BranchTest::Above(number),
            4 => BranchTest::Unequal(number),
            _ => BranchTest::Among(
                (0..case.rng.usize(..6))
                    .map(|_| case.pick(&NUMBERS))
                    .collect(),
            ),
        };
        let first = self.grow(case, depth - 1);
        let second = if case.rng.usize(..20) == 0 {
            first
        } else {
            self.grow(case, depth - 1)
        };
        let mut branch = Branch::new(case.rng.usize(..self.features), test, [first, second]);
        branch.passes_missing = case.rng.bool();
        self.branches.push(branch);
        TreeNode::Branch(self.branches.len() - 1)
    }
}

#[test]
fn ensembles_agree_with_a_plain_walk() {
    check(300, |case| {
        let mut nodes = Nodes {
            features: case.size(9),
            targets: case.pick(&[1, 3]),
            most_weights: case.pick(&[1, 1, 4]),
            ..Nodes::default()
        };
        let (trees, depth) = case.pick(&[(1, 0), (3, 9), (11, 4), (20, 6), (900, 1)]);
        let roots = (0..trees).map(|_| nodes.grow(case, depth)).collect();
        let aggregate = case.pick(&[
            Aggregate::Sum,
            Aggregate::Sum,
            Aggregate::Min,
            Aggregate::Max,
        ]);
        let forest = Forest::new(
            roots,
            nodes.branches,
            nodes.leaves,
            nodes.targets,
            aggregate,
        )
        .unwrap();

        let shape = [
            case.size(if trees > 100 { 70 } else { 200 }),
            nodes.features,
        ];
        // Each lies on a threshold, or right beside it.
        let x = if case.rng.bool() {
            case.input_of(&shape, |rng| {
                let x = NUMBERS[rng.usize(..NUMBERS.len())];
                [x, x, x.next_up(), x.next_down()][rng.usize(..4)]
            })
        } else {
            case.input_of(&shape, |rng| {
                let x = NUMBERS[rng.usize(..NUMBERS.len())] as f32;
                [x, x, x.next_up(), x.next_down()][rng.usize(..4)]
            })
        };
        let y = case.add(Op::Forest(forest), &[x]);
        case.output(y);
        case.tolerance = 0.0;
    });
}

#[test]
fn numbers_are_found_among_keys() {
    check(20, |case| {
        let (dtype, keys) = case.pick(&[
            (DType::I64, Tensor::vector(vec![2i64, -1, 0, 2])),
            (DType::F32, Tensor::vector(vec![1f32, -0.0])),
            (DType::F64, Tensor::vector(vec![f64::NAN, -2.0])),
        ]);
        let shape = case.any_shape();
        let x = case.whole_input(&shape, dtype, 3.0);
        let y = case.add(
            Op::Feature(FeatureOp::Lookup(Lookup::new(keys).unwrap())),
            &[x],
        );
        case.output(y);
    });
}
