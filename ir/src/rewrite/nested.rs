//! Operators that hold graphs.

use std::collections::HashMap;

use super::sweep::{Sweep, Values};
use super::{Phase, rewrite_with};
use crate::graph::Copies;
use crate::{Dim, Graph, Op, Symbol, Type, ValueId};

/// Copies a node with its graphs rewritten. That comes before inlining, so that each is rewritten
/// once, even if inlining fails at every level.
pub fn copy(sweep: &mut Sweep<'_, '_>, op: &Op, operands: &[ValueId]) -> Option<Values> {
    let mut rewritten = op.clone();
    if sweep.phase == Phase::Simplify {
        for body in rewritten.bodies_mut() {
            *body = rewrite_with(Graph::clone(body), sweep.folder).into();
        }
    }
    inline_or_add(sweep, &rewritten, operands).or_else(|| sweep.add_all(op, operands))
}

fn inline_or_add(sweep: &mut Sweep<'_, '_>, op: &Op, operands: &[ValueId]) -> Option<Values> {
    sweep
        .deeper(|sweep| taken_branch(sweep, op, operands))
        .or_else(|| sweep.add_all(op, operands))
}

/// Inlines the branch that an `If` with a constant condition takes.
fn taken_branch(sweep: &mut Sweep<'_, '_>, op: &Op, operands: &[ValueId]) -> Option<Values> {
    let (Op::If { then, otherwise }, [condition, arguments @ ..]) = (op, operands) else {
        return None;
    };
    let branch = if sweep.fact(*condition).scalar()? == 0.0 {
        otherwise
    } else {
        then
    };
    // If either branch gives an optional, so does the `If`, and inlining could change the type. And
    // a node with an effect would stay in the graph if inlining failed halfway.
    let results = || {
        [then, otherwise]
            .into_iter()
            .flat_map(|body| body.signature().outputs())
    };
    if op.has_effect() || results().any(|port| matches!(port.ty(), Type::Optional(_))) {
        return None;
    }

    // The branch has symbols of its own for its arguments' sizes. Map them to the sizes out here.
    let mut copies = Copies::new(branch);
    let mut sizes: HashMap<Symbol, Dim> = HashMap::new();
    for (&input, &argument) in branch.inputs().iter().zip(arguments) {
        copies.set(input, argument);
        let inner_shape = branch.fact(input).shape().unwrap_or_default();
        let outer_shape = sweep.fact(argument).shape().unwrap_or_default();
        for (inner, outer) in inner_shape.iter().zip(outer_shape) {
            if let Some(symbol) = inner.as_symbol() {
                sizes.insert(symbol.clone(), outer.clone());
            }
        }
    }
    let translate = |dim: &Dim| {
        dim.substitute(&|symbol| Some(sizes.get(symbol).cloned().unwrap_or(Dim::UNKNOWN)))
    };
    if !sweep.inherit_assumptions(branch, &translate) {
        return None;
    }
    sweep.copy_nodes(
        branch,
        &mut copies,
        |sweep, branch, node, operands| match branch.op(node) {
            Op::Dims(dims) => sweep.add_all(&Op::Dims(dims.map(translate)), &[]),
            op => inline_or_add(sweep, op, operands),
        },
    )?;
    Some(copies.of(branch.outputs()).into_iter().collect())
}
