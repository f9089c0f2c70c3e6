//! Trees, strings and maps, compared with the interpreter. A backend need not have them.

use tindra_ir::op::{
    Aggregate, BinaryOp, Branch, BranchTest, FeatureOp, Forest, Lookup, MapOp, Ngrams, Pattern,
    TextOp, TokenRule, Tokenizer, TreeNode,
};
use tindra_ir::{Builder, DType, Dim, Map, Op, Tensor, TensorType, Type, Value};
use tindra_runtime::{Context, LoadOptions};

use super::operators::expect_as_interpreted;
use crate::cases::{Checked, Subject};
use crate::random::Random;

cases! { "classical": trees, strings, long_strings, features, maps }

/// Runs each operator on as many of the inputs as it says, from the first on.
fn expect(
    subject: &Subject,
    inputs: &[Value],
    ops: impl IntoIterator<Item = (Op, usize)>,
) -> Checked {
    let mut builder = Builder::new();
    let mut context = Context::new();
    let mut operands = Vec::new();
    for (index, input) in inputs.iter().enumerate() {
        let ty: Type = match input {
            Value::Map(map) => map.ty(),
            _ => TensorType::from(input.tensor()?).into(),
        };
        let name = format!("x{index}");
        let ty = ty.map_dims(|axis, size| {
            if axis == 0 {
                Dim::symbol(&name)
            } else {
                size.clone()
            }
        });
        operands.push(builder.input(&name, ty)?);
        context.set_input(&name, input.clone());
    }
    for (index, (op, count)) in ops.into_iter().enumerate() {
        let node = builder.node(op, &operands[..count])?;
        for (position, result) in builder
            .graph()
            .results(node)
            .to_vec()
            .into_iter()
            .enumerate()
        {
            builder.output(&format!("y{index}_{position}"), result)?;
        }
    }
    let graph = builder.finish()?;
    if !subject.supports(&graph) {
        return Ok(());
    }
    let rig = subject.rig(1)?;
    let network = rig.host.add("main", graph.clone(), &LoadOptions::new())?;
    expect_as_interpreted(subject, &network, &graph, &mut context)
}

fn trees(subject: &Subject) -> Checked {
    use TreeNode::Leaf;
    let mut missing = Branch::new(1, BranchTest::Among([0.5, 2.0].into()), [Leaf(1), Leaf(2)]);
    missing.passes_missing = true;
    let first = Branch::new(0, BranchTest::AtMost(0.1), [Leaf(0), TreeNode::Branch(1)]);
    let roots = vec![TreeNode::Branch(0), Leaf(2)];
    let leaves = vec![vec![(0, 1.0)], vec![(0, 2.0), (1, 4.0)], vec![(1, -8.0)]];
    let forest = |aggregate| {
        Forest::new(
            roots.clone(),
            vec![first.clone(), missing.clone()],
            leaves.clone(),
            3,
            aggregate,
        )
    };
    let ops =
        [forest(Aggregate::Sum)?, forest(Aggregate::Max)?].map(|forest| (Op::Forest(forest), 1));
    let x = [0.0, 0.0, 0.1, 0.5, 1.0, f64::NAN, f64::NAN, 3.0];
    expect(
        subject,
        &[Tensor::from_vec(&[4, 2], x.to_vec())?.into()],
        ops.clone(),
    )?;
    expect(
        subject,
        &[Tensor::from_vec(&[4, 2], x.map(|x| x as f32).to_vec())?.into()],
        ops,
    )
}

fn strings(subject: &Subject) -> Checked {
    let texts = Tensor::from_strings(&[2, 2], ["Zürich am See", "", "東京", "a,b,,c"])?;
    let others = Tensor::from_strings(&[2], ["東京", "!"])?;
    let mut marking = Tokenizer::new(TokenRule::Between(vec![Pattern::new("[ ,]")?]));
    marking.marks_ends = true;
    let of_one = [
        TextOp::Lowercase,
        TextOp::Uppercase,
        TextOp::Matches(Pattern::new("[a-c,]*")?),
        TextOp::Split {
            delimiter: ",".to_owned(),
            max_splits: 2,
        },
        TextOp::Tokenize(marking),
        TextOp::Tokenize(Tokenizer::new(TokenRule::Matching(Pattern::new(".")?))),
    ];
    let others_too = [
        (Op::Text(TextOp::Concat), 2),
        (Op::Binary(BinaryOp::Equal), 2),
        (Op::Transpose(vec![1, 0]), 1),
        (
            Op::Unique {
                axis: 0,
                sorted: true,
            },
            1,
        ),
        (
            Op::Feature(FeatureOp::Lookup(Lookup::new(others.clone())?)),
            1,
        ),
        (Op::Feature(FeatureOp::Hash { seed: 7 }), 1),
    ];
    let ops = of_one
        .map(|op| (Op::Text(op), 1))
        .into_iter()
        .chain(others_too);
    expect(subject, &[texts.into(), others.into()], ops)
}

/// They are more than one of a worker's messages holds.
fn long_strings(subject: &Subject) -> Checked {
    let texts = Tensor::from_strings(&[3], ["é".repeat(100_000), String::new(), "x".to_owned()])?;
    expect(subject, &[texts.into()], [(Op::Text(TextOp::Uppercase), 1)])
}

fn features(subject: &Subject) -> Checked {
    let ids = Tensor::from_vec(&[2, 4], vec![1i64, 2, 1, 2, 3, 1, 3, 2])?;
    let ngrams = Ngrams::new(vec![(vec![1, 2], 0), (vec![3], 2)], 4, 1)?;
    let lookup = Lookup::new(Tensor::vector(vec![3i64, 1]))?;
    let ops = [FeatureOp::CountNgrams(ngrams), FeatureOp::Lookup(lookup)];
    expect(subject, &[ids.into()], ops.map(|op| (Op::Feature(op), 1)))?;
    let pairs = Random::new(20).floats(&[5, 3, 3], 0.1, 0.9)?;
    expect(
        subject,
        &[pairs.into()],
        [(Op::Feature(FeatureOp::Couple), 1)],
    )
}

fn maps(subject: &Subject) -> Checked {
    let keys = Tensor::from_strings(&[2], ["yes", "no"])?;
    let values = Tensor::from_vec(&[2, 2], vec![0.25f32, 0.75, 1.0, 0.0])?;
    expect(
        subject,
        &[values.into()],
        [(Op::Map(MapOp::Zip(keys.clone())), 1)],
    )?;
    let map = Map::new(keys, Tensor::zeros(DType::I64, &[2])?)?;
    expect(subject, &[map.into()], [(Op::Map(MapOp::Entries), 1)])
}
