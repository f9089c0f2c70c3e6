//! Control flow: the operators that run nested graphs.

use std::collections::HashMap;
use std::{fmt, ops::Deref, sync::Arc};

use super::checks::{expect_single, required, tensor_type};
use super::containers::optional_of;
use super::properties::Schema;
use crate::error::{Result, ensure, invalid};
use crate::{DType, Dim, Fact, Graph, Port, Symbol, TensorType, Type};

/// A graph nested in an operator. Like any graph it is closed: what it needs from outside is passed
/// as an argument, and its symbols are its own.
#[derive(Clone)]
pub struct Body {
    graph: Arc<Graph>,
    has_effect: bool,
}

impl Body {
    pub(crate) fn has_effect(&self) -> bool {
        self.has_effect
    }
}

impl From<Graph> for Body {
    fn from(graph: Graph) -> Self {
        Self {
            has_effect: graph.nodes().any(|node| graph.op(node).has_effect()),
            graph: Arc::new(graph),
        }
    }
}

impl Deref for Body {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

/// Bodies are equal only if one is a clone of the other.
impl PartialEq for Body {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.graph, &other.graph)
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} nodes>", self.graph.nodes().len())
    }
}

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Control<'a> {
    If { then: &'a Body, otherwise: &'a Body },
    Loop { body: &'a Body, carried: usize },
}

impl Control<'_> {
    pub(super) fn schema(self) -> Schema<'static> {
        let schema = match self {
            Self::If { .. } => Schema::new("If", 1..=usize::MAX),
            Self::Loop { carried, .. } => {
                Schema::new("Loop", carried.saturating_add(2)..=usize::MAX)
            }
        };
        schema.taking_any_value()
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        match self {
            Self::If { then, otherwise } => branch(then, otherwise, operands),
            Self::Loop { body, carried } => repeat(body, carried, operands),
        }
    }
}

fn branch(then: &Graph, otherwise: &Graph, operands: &[&Fact]) -> Result<Vec<Fact>> {
    let [condition] = required(operands);
    let arguments = &operands[1..];
    expect_condition(condition.ty())?;
    let if_true = result_types(then, arguments, &|_, _| true)?;
    let if_false = result_types(otherwise, arguments, &|_, _| true)?;
    ensure!(
        if_true.len() == if_false.len(),
        "the branches have {} and {} results",
        if_true.len(),
        if_false.len()
    );
    if_true
        .iter()
        .zip(&if_false)
        .map(|(a, b)| join(a, b).map(Fact::from))
        .collect()
}

fn repeat(body: &Graph, carried: usize, operands: &[&Fact]) -> Result<Vec<Fact>> {
    let [count, condition] = required(operands);
    ensure!(
        count.ty().tensor()?.dtype() == DType::I64,
        "the count must be i64, not {}",
        count.ty()
    );
    expect_single("the count", count)?;
    expect_condition(condition.ty())?;
    let inputs = body.signature().inputs();
    let outputs = body.signature().outputs();
    ensure!(
        outputs.len() > carried,
        "the body must give a condition and {carried} carried values"
    );
    expect_condition(outputs[0].ty())?;

    // Type one iteration, whose first two arguments are its index and its condition.
    let scalars = [DType::I64, DType::Bool].map(|dtype| Fact::from(TensorType::scalar(dtype)));
    let mut arguments: Vec<&Fact> = scalars.iter().collect();
    arguments.extend(&operands[2..]);
    // A carried size is the caller's in every iteration only if the body hands it on unchanged.
    let is_invariant = |argument: usize, axis: usize| {
        let size = |port: &Port| port.ty().shape()?.get(axis).cloned();
        let is_carried = (2..2 + carried).contains(&argument);
        !is_carried || size(&inputs[argument]) == size(&outputs[argument - 1])
    };
    let body_results = result_types(body, &arguments, &is_invariant)?;
    let (carried_types, stacked_types) = body_results[1..].split_at(carried);

    // The count is the number of iterations only if the condition never ends the loop.
    let is_true = |fact: &Fact| fact.ints() == Some(vec![1]);
    let next_condition = body.outputs()[0];
    let stays_true = next_condition == body.inputs()[1] || is_true(body.fact(next_condition));
    let iterations = match count.elements() {
        Some(count) if stays_true && is_true(condition) => count[0].greater(&0.into()),
        _ => Dim::UNKNOWN,
    };

    let mut results = Vec::new();
    // A loop of no iterations gives its initial values.
    for (initial, last) in operands[2..].iter().zip(carried_types) {
        results.push(join(initial.ty(), last)?.into());
    }
    for ty in stacked_types {
        let slice_shape = ty.tensor()?.shape();
        let shape = slice_shape.map(|shape| [std::slice::from_ref(&iterations), shape].concat());
        results.push(tensor_type(ty.dtype(), shape).into());
    }
    Ok(results)
}

fn expect_condition(ty: &Type) -> Result<()> {
    ensure!(
        ty.tensor()?.dtype() == DType::Bool,
        "the condition must be one bool, not {ty}"
    );
    expect_single("the condition", &ty.clone().into())
}

/// The types of a body's results, in the caller's symbols. An argument's size binds a symbol of
/// the body only where `is_invariant(argument, axis)`.
fn result_types(
    body: &Graph,
    arguments: &[&Fact],
    is_invariant: &dyn Fn(usize, usize) -> bool,
) -> Result<Vec<Type>> {
    let signature = body.signature();
    let taken = signature.inputs().len();
    ensure!(
        taken == arguments.len(),
        "a nested graph takes {taken} arguments, but is given {}",
        arguments.len()
    );
    let mut outer_sizes: HashMap<&Symbol, &Dim> = HashMap::new();
    for (index, (port, argument)) in signature.inputs().iter().zip(arguments).enumerate() {
        join(port.ty(), argument.ty())
            .map_err(|error| error.at(format_args!("argument {:?}", port.name())))?;
        let inner_shape = port.ty().shape().unwrap_or_default();
        let outer_shape = argument.shape().unwrap_or_default();
        for (axis, (inner, outer)) in inner_shape.iter().zip(outer_shape).enumerate() {
            if is_invariant(index, axis)
                && let Some(symbol) = inner.as_symbol()
            {
                outer_sizes.insert(symbol, outer);
            }
        }
    }
    let outer_size = |symbol: &Symbol| match outer_sizes.get(symbol) {
        Some(&size) => Some(size.clone()),
        None => Some(Dim::UNKNOWN),
    };
    let outer_type = |port: &Port| {
        port.ty()
            .clone()
            .map_dims(|_, dim| dim.substitute(&outer_size))
    };
    Ok(signature.outputs().iter().map(outer_type).collect())
}

/// The most definite type that holds the values of both.
fn join(a: &Type, b: &Type) -> Result<Type> {
    match (a, b) {
        (Type::Tensor(x), Type::Tensor(y)) if x.dtype() == y.dtype() => {
            let common = |(x, y): (&Dim, &Dim)| if x == y { x.clone() } else { Dim::UNKNOWN };
            let shape = match (x.shape(), y.shape()) {
                (Some(x), Some(y)) if x.len() == y.len() => Some(x.iter().zip(y).map(common)),
                _ => None,
            };
            Ok(tensor_type(x.dtype(), shape).into())
        }
        (Type::Sequence(x), Type::Sequence(y)) if x == y => Ok(a.clone()),
        (Type::Optional(x), Type::Optional(y)) => Ok(Type::Optional(Box::new(join(x, y)?))),
        (Type::Optional(inner), other) | (other, Type::Optional(inner)) => {
            Ok(optional_of(&join(inner, other)?))
        }
        _ => Err(invalid!("types {a} and {b} differ")),
    }
}
