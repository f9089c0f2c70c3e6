//! Cases that take more than one node: ranges of a symbol, nested graphs, containers and
//! user-defined operators.

use std::sync::Arc;

use tindra_ir::DType::{self, Bool, F32, I32, I64};
use tindra_ir::op::{Attribute, Attributes, BinaryOp, Body, Custom, CustomOperator, Dims};
use tindra_ir::op::{OptionalOp, SequenceOp, UnaryOp};
use tindra_ir::{Builder, Dim, Fact, Op, Result, Tensor, TensorType, Type, Value, ValueId};

use super::catalogue::{Catalogue, WIDTHS};
use super::recipe::Numbers::Whole;
use super::recipe::{all_results, fixed, input, ints, sizes, weights};

pub(super) fn add_to(all: &mut Catalogue) {
    for part in [ranges, branches, loops, sequences, optionals, custom] {
        part(all);
    }
}

fn scalar(value: i64) -> Tensor {
    Tensor::scalar(value)
}

/// A graph that takes values of these types.
fn body(
    types: Vec<Type>,
    build: impl FnOnce(&mut Builder, &[ValueId]) -> Result<Vec<ValueId>>,
) -> Result<Body> {
    let mut builder = Builder::new();
    let inputs = types
        .into_iter()
        .enumerate()
        .map(|(index, ty)| builder.input(&format!("a{index}"), ty));
    let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
    for (index, result) in build(&mut builder, &inputs)?.into_iter().enumerate() {
        builder.output(&format!("r{index}"), result)?;
    }
    Ok(builder.finish()?.into())
}

fn rows(dtype: DType) -> Type {
    TensorType::new(dtype, [Dim::symbol("rows"), 3.into()]).into()
}

fn ranges(all: &mut Catalogue) {
    let operands = [
        input("").with(Whole(8, 12)),
        weights("").with(Whole(-9, 0)),
        weights("").with(Whole(-3, -1)),
    ];
    all.add(Op::Range, "by_data", &[F32, I64, I32], operands);
    all.add_graph(
        "Range",
        "by_size",
        &[I64],
        [input("n"), fixed(scalar(0)), fixed(scalar(2))],
        |builder, given| {
            let limit = builder.add(Op::Dims(Dims::scalar(Dim::symbol("n"))), &[])?;
            all_results(builder, Op::Range, &[given[1], limit, given[2]])
        },
    );
}

/// Takes both branches, whatever the condition is.
fn both_ways(
    builder: &mut Builder,
    given: &[ValueId],
    then: Body,
    otherwise: Body,
) -> Result<Vec<ValueId>> {
    let op = Op::If { then, otherwise };
    let condition = given[0];
    let x = given[1];
    let opposite = builder.unary(UnaryOp::Not, condition)?;
    Ok(vec![
        builder.add(op.clone(), &[condition, x])?,
        builder.add(op, &[opposite, x])?,
    ])
}

fn branches(all: &mut Catalogue) {
    let operands = || [input("").of(Bool), input("n 3")];
    all.add_graph("If", "plain", &[F32, I64], operands(), |builder, given| {
        let ty = rows(builder.fact(given[1]).dtype());
        let then = body(vec![ty.clone()], |builder, x| {
            Ok(vec![builder.binary(BinaryOp::Add, x[0], x[0])?])
        })?;
        both_ways(builder, given, then, body(vec![ty], |_, x| Ok(x.to_vec()))?)
    });
    all.add_graph("If", "by_data", &[F32], operands(), |builder, given| {
        let then = body(vec![rows(F32)], |builder, x| {
            Ok(vec![builder.unsqueeze(x[0], &[1])?])
        })?;
        let otherwise = body(vec![rows(F32)], |builder, x| {
            Ok(vec![builder.unary(UnaryOp::Neg, x[0])?])
        })?;
        both_ways(builder, given, then, otherwise)
    });
}

/// Adds the captured value to the carried one, stacks each sum, and stops after the iteration with
/// index `last`.
fn accumulate(builder: &mut Builder, given: &[ValueId], last: Option<i64>) -> Result<Vec<ValueId>> {
    let ty = rows(builder.fact(given[2]).dtype());
    let types = vec![
        TensorType::scalar(I64).into(),
        TensorType::scalar(Bool).into(),
        ty.clone(),
        ty,
    ];
    let body = body(types, |builder, arguments| {
        let &[iteration, condition, carried, captured] = arguments else {
            unreachable!("the body has four inputs");
        };
        let sum = builder.binary(BinaryOp::Add, carried, captured)?;
        let keep_going = match last {
            Some(last) => {
                let last = builder.constant(scalar(last))?;
                builder.binary(BinaryOp::Less, iteration, last)?
            }
            None => condition,
        };
        Ok(vec![keep_going, sum, sum])
    })?;
    all_results(builder, Op::Loop { body, carried: 1 }, given)
}

fn loops(all: &mut Catalogue) {
    let operands = |count| {
        [
            fixed(scalar(count)),
            fixed(Tensor::scalar(true)),
            input("n 3"),
            input("n 3"),
        ]
    };
    all.add_graph(
        "Loop",
        "counted",
        &[F32, I64],
        operands(4),
        |builder, given| accumulate(builder, given, None),
    );
    all.add_graph("Loop", "never", &[F32], operands(0), |builder, given| {
        accumulate(builder, given, None)
    });
    all.add_graph(
        "Loop",
        "by_data",
        &[F32],
        operands(100),
        |builder, given| accumulate(builder, given, Some(2)),
    );
}

fn sequences(all: &mut Catalogue) {
    // The first two operands make the sequence. Each case lists which of the others it also takes:
    // 2 is a new element, and 3 is a position.
    let cases: [(_, _, &[usize]); 7] = [
        (SequenceOp::Insert, "last", &[2]),
        (SequenceOp::Insert, "placed", &[2, 3]),
        (SequenceOp::Erase, "last", &[]),
        (SequenceOp::Erase, "placed", &[3]),
        (SequenceOp::At, "plain", &[3]),
        (SequenceOp::Length, "plain", &[]),
        (
            SequenceOp::Concat {
                axis: 1,
                stack: false,
            },
            "plain",
            &[],
        ),
    ];
    for (op, variant, further) in cases {
        let operands = [input("n 3"), input("n 2"), input("4"), fixed(scalar(-2))];
        all.add_graph(
            op.name(),
            variant,
            &[F32, I64],
            operands,
            move |builder, given| {
                let construct = Op::Sequence(SequenceOp::Construct(builder.fact(given[0]).dtype()));
                let mut operands = vec![builder.add(construct, &given[..2])?];
                operands.extend(further.iter().map(|&operand| given[operand]));
                all_results(builder, Op::Sequence(op), &operands)
            },
        );
    }
    let op = Op::Sequence(SequenceOp::Construct(F32));
    all.add(op, "plain", &[F32], [input("n 3"), weights("2")]);
    let op = Op::Sequence(SequenceOp::Split { axis: 0 });
    all.add(op, "slices", WIDTHS, [input("n 3")]);
    let op = Op::Sequence(SequenceOp::Split { axis: 1 });
    all.add(op, "listed", &[F32], [input("n 7"), ints(&[2, 0, 5])]);
    let op = Op::Sequence(SequenceOp::Split { axis: 0 });
    all.add(op, "whole", &[F32], [input("n 3"), sizes("n")]);
}

fn optionals(all: &mut Catalogue) {
    for op in [
        None,
        Some(OptionalOp::HasElement),
        Some(OptionalOp::GetElement),
    ] {
        let name = op.as_ref().map_or("Optional", OptionalOp::name);
        all.add_graph(
            name,
            "plain",
            &[F32],
            [input("n 3")],
            move |builder, given| {
                let full = builder.add(Op::Optional(OptionalOp::Wrap), given)?;
                let empty = builder.add(
                    Op::Optional(OptionalOp::Empty(TensorType::unranked(F32).into())),
                    &[],
                )?;
                match &op {
                    None => Ok(vec![full, empty]),
                    Some(op @ OptionalOp::GetElement) => {
                        Ok(vec![builder.add(Op::Optional(op.clone()), &[full])?])
                    }
                    Some(op) => [full, empty]
                        .into_iter()
                        .map(|x| builder.add(Op::Optional(op.clone()), &[x]))
                        .collect(),
                }
            },
        );
    }
}

/// Gives its operand times an attribute, and then the operand itself.
struct Scale;

impl CustomOperator for Scale {
    fn infer(&self, _: &Attributes, operands: &[&Fact]) -> Result<Vec<Fact>> {
        Ok(vec![operands[0].ty().clone().into(); 2])
    }

    fn run(&self, attributes: &Attributes, operands: &[Value]) -> Result<Vec<Value>> {
        let Some(&Attribute::Float(factor)) = attributes.get("factor") else {
            return Err(tindra_ir::Error::Invalid("the attribute was lost".into()));
        };
        let x = operands[0].tensor()?;
        let scaled = Tensor::from_vec(
            x.shape(),
            x.as_slice::<f32>()?.iter().map(|x| x * factor).collect(),
        )?;
        Ok(vec![scaled.into(), operands[0].clone()])
    }
}

fn custom(all: &mut Catalogue) {
    let attributes = Attributes::from([("factor".to_owned(), Attribute::Float(1.5))]);
    let op = Op::Custom(Custom::new(
        "testsuite",
        "Custom",
        attributes,
        Arc::new(Scale),
    ));
    all.add(op, "plain", &[F32], [input("n 7")]);
}
