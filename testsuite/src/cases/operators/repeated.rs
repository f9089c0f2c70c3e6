//! Operator cases that run one network several times: random draws, and inputs that are containers.

use std::sync::Arc;

use tindra_ir::op::{Distribution, OptionalOp, Random, SequenceOp};
use tindra_ir::{Builder, DType, Op, Tensor, TensorType, Type, Value};
use tindra_runtime::{Context, LoadOptions, RunOptions};

use super::{expect_as_interpreted, host, load};
use crate::cases::{Case, Checked, Subject};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("operators::SequenceLength::f32::input", sequence_input),
        Case::new("operators::OptionalHasElement::f32::input", optional_input),
    ];
    for dtype in [DType::F32, DType::F64] {
        for (distribution, variant) in [
            (Distribution::Uniform, "uniform"),
            (Distribution::Normal, "normal"),
        ] {
            let name = format!("operators::Random::{dtype}::{variant}");
            cases.push(Case::new(name, move |subject| {
                random(subject, distribution, dtype)
            }));
        }
    }
    cases
}

/// A backend may have a generator of its own, so only what holds of any is checked.
fn random(subject: &Subject, distribution: Distribution, dtype: DType) -> Checked {
    const COUNT: usize = 10_000;
    let host = host(subject)?;
    let two_draws = |seed: f32| -> Checked<Vec<Vec<f64>>> {
        let mut builder = Builder::new();
        let shape = builder.ints(&[COUNT as i64])?;
        let y = builder.add(
            Op::Random(Random::new(distribution, dtype, Some(seed))),
            &[shape],
        )?;
        builder.output("y", y)?;
        let network = load(subject, &host, &builder.finish()?, LoadOptions::new())?;
        let mut context = Context::new();
        let draw = |_| {
            network.run(&mut context, &RunOptions::new())?;
            let y = context.output("y")?.tensor()?;
            assert_eq!((y.dtype(), y.shape()), (dtype, &[COUNT][..]));
            Ok(y.to_floats()?)
        };
        (0..2).map(draw).collect()
    };
    let draws = two_draws(1.0)?;
    assert!(draws[0] != draws[1], "two runs drew the same numbers");
    assert!(
        draws == two_draws(1.0)? && draws != two_draws(2.0)?,
        "the stream does not follow from the seed"
    );

    let is_uniform = distribution == Distribution::Uniform;
    let (mean, variance): (f64, f64) = if is_uniform {
        (0.5, 1.0 / 12.0)
    } else {
        (0.0, 1.0)
    };
    for draw in draws {
        assert!(
            !is_uniform || draw.iter().all(|x| (0.0..1.0).contains(x)),
            "a number is out of range"
        );
        let moment = |power| {
            draw.iter()
                .map(|x| ((x - mean) / variance.sqrt()).powi(power))
                .sum::<f64>()
                / COUNT as f64
        };
        // Five standard errors of the normal distribution's moments, which are the wider.
        let first = moment(1);
        let second = moment(2);
        assert!(
            first.abs() < 0.05 && (second - 1.0).abs() < 0.071,
            "the standardised moments are {first} and {second}"
        );
    }
    Ok(())
}

/// Gives `op(x)` and `x` itself, for each value in turn.
fn feed(subject: &Subject, ty: Type, op: Op, values: [Value; 3]) -> Checked {
    let mut builder = Builder::new();
    let x = builder.input("x", ty)?;
    let y = builder.add(op, &[x])?;
    let same = builder.add(Op::Identity, &[x])?;
    builder.output("y", y)?;
    builder.output("same", same)?;
    let graph = builder.finish()?;
    let mut context = Context::new();
    let network = load(subject, &host(subject)?, &graph, LoadOptions::new())?;
    for value in values {
        context.set_input("x", value);
        expect_as_interpreted(subject, &network, &graph, &mut context)?;
    }
    Ok(())
}

fn floats(length: usize) -> Tensor {
    Tensor::vector((0..length).map(|index| index as f32).collect())
}

fn sequence_input(subject: &Subject) -> Checked {
    let values = [3, 0, 1]
        .map(|count| Value::Sequence(DType::F32, Arc::new((0..count).map(floats).collect())));
    feed(
        subject,
        Type::Sequence(DType::F32),
        Op::Sequence(SequenceOp::Length),
        values,
    )
}

fn optional_input(subject: &Subject) -> Checked {
    let ty = Type::Optional(Box::new(TensorType::unranked(DType::F32).into()));
    feed(
        subject,
        ty,
        Op::Optional(OptionalOp::HasElement),
        [floats(3).into(), Value::None, floats(0).into()],
    )
}
