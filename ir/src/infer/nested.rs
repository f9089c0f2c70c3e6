use std::collections::HashMap;

use super::containers::optional_of;
use super::{expect_single, tensor_type};
use crate::error::{Result, ensure, invalid};
use crate::{DType, Dim, Fact, Graph, Port, Symbol, TensorType, Type};

pub fn branch(then: &Graph, otherwise: &Graph, operands: &[&Fact]) -> Result<Vec<Fact>> {
    let (condition, arguments) = (operands[0], &operands[1..]);
    expect_condition(condition.ty())?;
    let (a, b) = (
        call(then, arguments, &|_, _| true)?,
        call(otherwise, arguments, &|_, _| true)?,
    );
    ensure!(
        a.len() == b.len(),
        "the branches have {} and {} results",
        a.len(),
        b.len()
    );
    a.iter()
        .zip(&b)
        .map(|(a, b)| join(a, b).map(Fact::from))
        .collect()
}

pub fn repeat(body: &Graph, carried: usize, operands: &[&Fact]) -> Result<Vec<Fact>> {
    let (count, condition) = (operands[0], operands[1]);
    ensure!(
        count.ty().tensor()?.dtype() == DType::I64,
        "the count must be i64, not {}",
        count.ty()
    );
    expect_single("the count", count).and(expect_condition(condition.ty()))?;
    let (inputs, outputs) = (body.signature().inputs(), body.signature().outputs());
    ensure!(
        outputs.len() > carried,
        "the body must give a condition and {carried} carried values"
    );
    expect_condition(outputs[0].ty())?;
    let scalars = [DType::I64, DType::Bool].map(|dtype| Fact::from(TensorType::scalar(dtype)));
    let arguments: Vec<&Fact> = scalars
        .iter()
        .chain(operands[2..].iter().copied())
        .collect();
    // A carried size is the caller's in every iteration only if the body hands it on unchanged.
    let stays = |argument: usize, axis: usize| {
        let size = |port: &Port| port.ty().shape()?.get(axis).cloned();
        !(2..2 + carried).contains(&argument)
            || size(&inputs[argument]) == size(&outputs[argument - 1])
    };
    let results = call(body, &arguments, &stays)?;

    let is_true = |fact: &Fact| fact.ints() == Some(vec![1]);
    let goes_on = body.outputs()[0] == body.inputs()[1] || is_true(body.fact(body.outputs()[0]));
    let count = count.elements().filter(|_| goes_on && is_true(condition));
    let iterations = count.map_or(Dim::UNKNOWN, |count| count[0].greater(&0.into()));
    let finals = operands[2..2 + carried]
        .iter()
        .zip(&results[1..])
        .map(|(first, last)| join(first.ty(), last));
    let stacked = results[1 + carried..].iter().map(|ty| {
        let shape = ty
            .tensor()?
            .shape()
            .map(|shape| [std::slice::from_ref(&iterations), shape].concat());
        Ok(tensor_type(ty.dtype(), shape).into())
    });
    finals.chain(stacked).map(|ty| ty.map(Fact::from)).collect()
}

fn expect_condition(ty: &Type) -> Result<()> {
    ensure!(
        ty.tensor()?.dtype() == DType::Bool,
        "the condition must be one bool, not {ty}"
    );
    expect_single("the condition", &ty.clone().into())
}

/// The types of a body's results, in the caller's symbols. Only the arguments' axes that `holds`
/// picks say what those are.
fn call(
    body: &Graph,
    arguments: &[&Fact],
    holds: &dyn Fn(usize, usize) -> bool,
) -> Result<Vec<Type>> {
    let signature = body.signature();
    let taken = signature.inputs().len();
    ensure!(
        taken == arguments.len(),
        "a nested graph takes {taken} arguments, but is given {}",
        arguments.len()
    );
    let mut outer: HashMap<&Symbol, &Dim> = HashMap::new();
    for (index, (port, argument)) in signature.inputs().iter().zip(arguments).enumerate() {
        join(port.ty(), argument.ty())
            .map_err(|error| error.at(format_args!("argument {:?}", port.name())))?;
        let pairs = port
            .ty()
            .shape()
            .unwrap_or_default()
            .iter()
            .zip(argument.shape().unwrap_or_default());
        let pairs = pairs.enumerate().filter(|(axis, _)| holds(index, *axis));
        outer.extend(pairs.filter_map(|(_, (inner, size))| Some((inner.as_symbol()?, size))));
    }
    let translate =
        |symbol: &Symbol| Some(outer.get(symbol).map_or(Dim::UNKNOWN, |&size| size.clone()));
    Ok(signature
        .outputs()
        .iter()
        .map(|port| {
            port.ty()
                .clone()
                .map_dims(|_, dim| dim.substitute(&translate))
        })
        .collect())
}

/// The most definite type that holds the values of both.
fn join(a: &Type, b: &Type) -> Result<Type> {
    match (a, b) {
        (Type::Tensor(x), Type::Tensor(y)) if x.dtype() == y.dtype() => {
            let shapes = x.shape().zip(y.shape()).filter(|(x, y)| x.len() == y.len());
            let common = |(x, y): (&Dim, &Dim)| if x == y { x.clone() } else { Dim::UNKNOWN };
            Ok(tensor_type(x.dtype(), shapes.map(|(x, y)| x.iter().zip(y).map(common))).into())
        }
        (Type::Sequence(x), Type::Sequence(y)) if x == y => Ok(a.clone()),
        (Type::Optional(x), Type::Optional(y)) => Ok(Type::Optional(Box::new(join(x, y)?))),
        (Type::Optional(inner), other) | (other, Type::Optional(inner)) => {
            Ok(optional_of(&join(inner, other)?))
        }
        _ => Err(invalid!("types {a} and {b} differ")),
    }
}
