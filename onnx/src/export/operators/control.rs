//! `If` and `Loop`. The IR's nested graphs are closed; ONNX's read the values around them by name.

use tindra_ir::{Graph, Port, Type};

use super::Site;
use super::containers::{conversion, converted};
use crate::error::{Result, unexportable};
use crate::export::draft::Draft;
use crate::export::scope::{Scope, opset_for_passing};
use crate::export::types::declare_nested;
use crate::export::writer::Wire;
use crate::limits::DEEPEST_NESTING;
use crate::proto::{GraphProto, ValueInfo};

pub fn branch<'a>(n: &Site<'a>, then: &Graph, otherwise: &Graph) -> Result<Draft<'a>> {
    let results = result_types(n)?;
    let mut draft = n.node("If", &[n.operand(0)]);
    for (name, body) in [("then_branch", then), ("else_branch", otherwise)] {
        let arguments = arguments(n, 1, body.signature().inputs());
        let types: Vec<_> = body
            .signature()
            .outputs()
            .iter()
            .zip(&results)
            .map(|(own, ty)| as_kind(own, ty))
            .collect();
        draft = draft.graph(name, nest(n, name, body, &arguments, &types)?);
    }
    Ok(draft)
}

pub fn repeat<'a>(n: &Site<'a>, body: &Graph, carried: usize) -> Result<Draft<'a>> {
    let (results, signature) = (result_types(n)?, body.signature());
    let (taken, captured) = signature.inputs().split_at(2 + carried);
    let (mut inputs, mut types) = (vec![n.scalar(0), n.scalar(1)], Vec::new());
    let mut ports: Vec<Type> = taken.iter().map(|port| port.ty().clone()).collect();
    for (index, given) in signature.outputs().iter().enumerate() {
        // A carried value is an optional everywhere or nowhere.
        if let Some(kind) = index
            .checked_sub(1)
            .filter(|&k| k < carried)
            .map(|k| results[k])
        {
            inputs.push(converted(n, index + 1, kind));
            ports[index + 1] = as_kind(&taken[index + 1], kind);
            types.push(as_kind(given, kind));
        } else {
            types.push(given.ty().clone());
        }
    }
    let parameters: Vec<Wire> = taken
        .iter()
        .map(|port| n.fresh_wire(port.name(), port.ty().dtype()))
        .collect();
    let captured = arguments(n, taken.len(), captured);
    let (mut nodes, mut arguments) = n.collect(|| {
        let convert = |((&wire, ty), port): ((&Wire, &Type), &Port)| match ty == port.ty() {
            true => wire,
            false => conversion(n, wire, ty, port.ty()).add(),
        };
        parameters
            .iter()
            .zip(&ports)
            .zip(taken)
            .map(convert)
            .collect::<Vec<_>>()
    });
    arguments.extend(captured);
    let mut graph = nest(n, "body", body, &arguments, &types)?;
    nodes.append(&mut graph.node);
    graph.node = nodes;
    graph.input = parameters
        .iter()
        .zip(&ports)
        .map(|(&wire, ty)| port(n, wire, ty))
        .collect();
    Ok(n.node("Loop", &inputs).graph("body", graph))
}

fn result_types<'a>(n: &Site<'a>) -> Result<Vec<&'a Type>> {
    let graph = n.scope.graph;
    match graph.results(n.id) {
        [] => Err(unexportable!(
            "it has only an effect, and in ONNX it must have a result"
        )),
        results => Ok(results
            .iter()
            .map(|&result| graph.fact(result).ty())
            .collect()),
    }
}

/// The port's type, or that of `kind` if only one of the two is an optional.
fn as_kind(port: &Port, kind: &Type) -> Type {
    if std::mem::discriminant(port.ty()) == std::mem::discriminant(kind) {
        port.ty()
    } else {
        kind
    }
    .clone()
}

/// The operands from `first` on, as these ports take them.
fn arguments(n: &Site<'_>, first: usize, ports: &[Port]) -> Vec<Wire> {
    ports
        .iter()
        .zip(first..)
        .map(|(port, index)| converted(n, index, port.ty()))
        .collect()
}

fn port(n: &Site<'_>, wire: Wire, ty: &Type) -> ValueInfo {
    n.need(opset_for_passing(ty));
    ValueInfo {
        name: n.name(wire),
        ty: Some(declare_nested(ty)),
    }
}

/// A graph without inputs, whose outputs have these types.
fn nest(
    n: &Site<'_>,
    name: &str,
    body: &Graph,
    arguments: &[Wire],
    types: &[Type],
) -> Result<GraphProto> {
    if n.scope.depth == DEEPEST_NESTING {
        return Err(unexportable!(
            "graphs are nested more than {DEEPEST_NESTING} deep, which readers cannot follow"
        ));
    }
    let (node, output) = n.collect(|| {
        let mut scope = Scope::new(n, body, arguments, n.scope.depth + 1);
        scope.write_nodes()?;
        // Each output must be the result of a node inside, and no other output's.
        let give = |((own, value), ty): ((&Port, _), _)| {
            port(n, conversion(n, scope.wire(value), own.ty(), ty).add(), ty)
        };
        Ok::<_, crate::Error>(body.named_outputs().zip(types).map(give).collect())
    });
    Ok(GraphProto {
        name: name.into(),
        node,
        output: output?,
        ..GraphProto::default()
    })
}
