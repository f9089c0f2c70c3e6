//! Operators that hold graphs.

use std::collections::HashMap;

use super::sweep::{Sweep, Values};
use super::{Stage, rewrite_with};
use crate::graph::Copies;
use crate::{Dim, Graph, Op, Symbol, Type, ValueId};

/// Copies a node with its graphs rewritten. That comes before inlining, so that each is rewritten
/// once, even if inlining fails at every level.
pub fn copy(sweep: &mut Sweep<'_, '_>, op: &Op, operands: &[ValueId]) -> Option<Values> {
    let mut rewritten = op.clone();
    if sweep.stage == Stage::Simplify {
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

fn taken_branch(sweep: &mut Sweep<'_, '_>, op: &Op, operands: &[ValueId]) -> Option<Values> {
    let (Op::If { then, otherwise }, [condition, arguments @ ..]) = (op, operands) else {
        return None;
    };
    let branch = if sweep.fact(*condition).scalar()? == 0.0 {
        otherwise
    } else {
        then
    };
    // One branch's optional makes the other's result optional too, and an effect could not be taken
    // back on failure.
    let results = || {
        [then, otherwise]
            .into_iter()
            .flat_map(|body| body.signature().outputs())
    };
    if op.has_effect() || results().any(|port| matches!(port.ty(), Type::Optional(_))) {
        return None;
    }

    let mut copies = Copies::new(branch);
    let mut sizes: HashMap<Symbol, Dim> = HashMap::new();
    for (&input, &argument) in branch.inputs().iter().zip(arguments) {
        copies.set(input, argument);
        let [inner, outer] =
            [branch.fact(input), sweep.fact(argument)].map(|fact| fact.shape().unwrap_or_default());
        sizes.extend(
            inner
                .iter()
                .zip(outer)
                .filter_map(|(inner, outer)| Some((inner.as_symbol()?.clone(), outer.clone()))),
        );
    }
    let translate = |dim: &Dim| {
        dim.substitute(&|symbol| Some(sizes.get(symbol).cloned().unwrap_or(Dim::UNKNOWN)))
    };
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
