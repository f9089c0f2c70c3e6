//! `If` and `Loop`. The IR's nested graphs are closed; ONNX's read the values around them by name.

use tindra_ir::op::family::Control;
use tindra_ir::{Graph, Port, Type};

use super::IrNode;
use super::containers::{conversion, converted};
use crate::error::{Result, unexportable};
use crate::export::draft::Draft;
use crate::export::scope::{Scope, opset_for_passing};
use crate::export::types::declare_nested;
use crate::export::writer::Wire;
use crate::limits::DEEPEST_NESTING;
use crate::proto::{GraphProto, ValueInfo};

pub fn spell<'a>(n: &IrNode<'a>, op: Control<'_>) -> Result<Draft<'a>> {
    match op {
        Control::If { then, otherwise } => branch(n, then, otherwise),
        Control::Loop { body, carried } => repeat(n, body, carried),
    }
}

fn branch<'a>(n: &IrNode<'a>, then: &Graph, otherwise: &Graph) -> Result<Draft<'a>> {
    let [condition, first_argument] = n.positions();
    let results = result_types(n)?;
    let mut draft = n.node("If", &[n.operand(condition)]);
    for (name, body) in [("then_branch", then), ("else_branch", otherwise)] {
        let arguments = arguments(n, first_argument, body.signature().inputs());
        let outputs = body.signature().outputs().iter().zip(&results);
        let types: Vec<_> = outputs.map(|(own, ty)| as_kind(own, ty)).collect();
        draft = draft.graph(name, nest(n, name, body, &arguments, &types)?);
    }
    Ok(draft)
}

fn repeat<'a>(n: &IrNode<'a>, body: &Graph, carried: usize) -> Result<Draft<'a>> {
    let [count, condition, first_carried] = n.positions();
    let results = result_types(n)?;
    // ONNX passes the body its index, its condition and the carried values. It reads the captured
    // ones by name.
    let (passed, captured) = body.signature().inputs().split_at(first_carried + carried);
    let outputs = body.signature().outputs();

    // In ONNX a carried value is an optional everywhere or nowhere, so the loop's result decides.
    let mut inputs = vec![n.scalar(count), n.scalar(condition)];
    let mut input_types: Vec<Type> = passed.iter().map(|port| port.ty().clone()).collect();
    let mut output_types: Vec<Type> = outputs.iter().map(|port| port.ty().clone()).collect();
    for (k, kind) in results[..carried].iter().enumerate() {
        let position = first_carried + k;
        inputs.push(converted(n, position, kind));
        input_types[position] = as_kind(&passed[position], kind);
        // The body's first output is the condition.
        output_types[1 + k] = as_kind(&outputs[1 + k], kind);
    }

    // The body starts by converting its parameters to the types that the IR's body takes.
    let parameter = |port: &Port| n.fresh_wire(port.name(), port.ty().dtype());
    let parameters: Vec<Wire> = passed.iter().map(parameter).collect();
    let captured = arguments(n, passed.len(), captured);
    let (conversions, mut arguments) = n.collect(|| {
        let mut arguments = parameters.clone();
        for ((argument, ty), port) in arguments.iter_mut().zip(&input_types).zip(passed) {
            if ty != port.ty() {
                *argument = conversion(n, *argument, ty, port.ty()).add();
            }
        }
        arguments
    });
    arguments.extend(captured);

    let mut graph = nest(n, "body", body, &arguments, &output_types)?;
    graph.node.splice(..0, conversions);
    for (&wire, ty) in parameters.iter().zip(&input_types) {
        graph.input.push(port(n, wire, ty));
    }
    Ok(n.node("Loop", &inputs).graph("body", graph))
}

fn result_types<'a>(n: &IrNode<'a>) -> Result<Vec<&'a Type>> {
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
    let is_same_kind = std::mem::discriminant(port.ty()) == std::mem::discriminant(kind);
    if is_same_kind {
        port.ty().clone()
    } else {
        kind.clone()
    }
}

/// The operands from `first` on, as these ports take them.
fn arguments(n: &IrNode<'_>, first: usize, ports: &[Port]) -> Vec<Wire> {
    ports
        .iter()
        .zip(first..)
        .map(|(port, index)| converted(n, index, port.ty()))
        .collect()
}

fn port(n: &IrNode<'_>, wire: Wire, ty: &Type) -> ValueInfo {
    n.need(opset_for_passing(ty));
    ValueInfo {
        name: n.name(wire),
        ty: Some(declare_nested(ty)),
    }
}

/// A graph without inputs, whose outputs have these types.
fn nest(
    n: &IrNode<'_>,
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
    // A worker's client checks the main graph's sizes itself, but cannot see into a nested one.
    let guarded = body.with_assumptions_as_nodes()?;
    let body = guarded.as_ref().unwrap_or(body);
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
