//! The walk over one graph: its ports, and which value of the model stands for each of its own.

use std::cell::RefCell;

use tindra_ir::{Dim, Graph, NodeId, Op, TensorType, Type, ValueId};

use super::draft::Draft;
use super::operators::{self, IrNode};
use super::sizes::Sizes;
use super::types;
use super::writer::{Wire, Writer};
use crate::Metadata;
use crate::error::{Result, unexportable};
use crate::proto::{GraphProto, ValueInfo};

/// The state of writing one graph, which is the main one or a nested one.
pub struct Scope<'a> {
    pub writer: &'a Writer,
    pub graph: &'a Graph,
    pub sizes: RefCell<Sizes>,
    /// How many graphs lie around this one.
    pub depth: usize,
    /// For each value of the graph, that of the model, once it has a name.
    wires: Vec<Option<Wire>>,
}

pub fn main_graph(writer: &Writer, graph: &Graph, metadata: &Metadata) -> Result<GraphProto> {
    let port = |name: &str, ty: &Type| {
        writer.need(opset_for_passing(ty));
        ValueInfo {
            name: name.to_owned(),
            ty: Some(types::declare(ty)),
        }
    };
    let claim = |name: &str, value: ValueId| {
        if name.is_empty() || writer.value_names.borrow_mut().own(name) != name {
            return Err(unexportable!(
                "the name {name:?} is empty, or that of an input and of a different output"
            ));
        }
        Ok(writer.wire(name.to_owned(), graph.fact(value).dtype()))
    };
    let mut proto = GraphProto {
        name: metadata.name().into(),
        ..GraphProto::default()
    };
    if proto.name.is_empty() {
        proto.name = "main".into();
    }
    let mut inputs = Vec::new();
    for (input, &value) in graph.signature().inputs().iter().zip(graph.inputs()) {
        inputs.push(claim(input.name(), value)?);
        proto.input.push(port(input.name(), input.ty()));
    }

    let mut scope = Scope::new(writer, graph, &inputs, 0);
    // A value has one name in ONNX. An output that is a constant, or already has another name, is
    // written as a copy.
    let mut copies = Vec::new();
    for (output, value) in graph.named_outputs() {
        let name = output.name();
        let ty = match (output.ty(), metadata.output_shape(name)) {
            (Type::Tensor(ty), Some(declared)) if ty.shape().is_none() => {
                TensorType::new(ty.dtype(), vec![Dim::UNKNOWN; declared.len()]).into()
            }
            (ty, _) => ty.clone(),
        };
        proto.output.push(port(name, &ty));
        let wire = &mut scope.wires[value.index()];
        match *wire {
            Some(input) if writer.name(input) == name => {}
            None if graph.constant(value).is_none() => *wire = Some(claim(name, value)?),
            _ => copies.push((value, claim(name, value)?)),
        }
    }

    let (nodes, outcome) = writer.collect(|| {
        scope.write_nodes()?;
        for (value, output) in copies {
            identity(writer, scope.wire(value), graph.fact(value).ty())
                .add_as(String::new(), &[output]);
        }
        Ok(())
    });
    outcome.map(|()| GraphProto {
        node: nodes,
        ..proto
    })
}

/// The first opset in which `Identity`, `If` and `Loop` take this kind of value.
pub fn opset_for_passing(ty: &Type) -> i64 {
    match ty {
        Type::Tensor(_) => 13,
        Type::Sequence(_) => 14,
        _ => 16,
    }
}

pub fn identity<'w>(writer: &'w Writer, x: Wire, ty: &Type) -> Draft<'w> {
    writer.node("Identity", &[x]).since(opset_for_passing(ty))
}

impl<'a> Scope<'a> {
    pub fn new(writer: &'a Writer, graph: &'a Graph, inputs: &[Wire], depth: usize) -> Self {
        let mut wires = vec![None; graph.values().len()];
        for (value, &wire) in graph.inputs().iter().zip(inputs) {
            wires[value.index()] = Some(wire);
        }
        Self {
            writer,
            graph,
            sizes: Sizes::new(graph, inputs).into(),
            depth,
            wires,
        }
    }

    /// A constant becomes an initializer when it is first read, so that one which turns into an
    /// attribute does not.
    pub fn wire(&self, value: ValueId) -> Wire {
        match self.graph.constant(value) {
            Some(constant) => self.writer.constant(constant, || self.new_wire(value)),
            None => {
                self.wires[value.index()].expect("a node comes after those whose results it reads")
            }
        }
    }

    fn new_wire(&self, value: ValueId) -> Wire {
        let graph = self.graph;
        let mut names = self.writer.value_names.borrow_mut();
        let name = match graph.value_name(value).filter(|name| !name.is_empty()) {
            Some(name) if self.depth > 0 => names.fresh(name),
            Some(name) => names.own(name),
            None => names.fresh(graph.definition(value).map_or("value", |(op, _)| op.name())),
        };
        self.writer.wire(name, graph.fact(value).dtype())
    }

    pub fn write_nodes(&mut self) -> Result<()> {
        let graph = self.graph;
        for node in graph.nodes() {
            let is_idle = graph.results(node).is_empty() && !graph.op(node).has_effect();
            let is_initializer = matches!(graph.op(node), Op::Constant(_));
            if is_idle || is_initializer || operators::is_part_of_gemm(graph, node) {
                continue;
            }
            self.write_node(node)
                .map_err(|error| error.at(graph.describe(node)))?;
        }
        Ok(())
    }

    fn write_node(&mut self, node: NodeId) -> Result<()> {
        let mut outputs = Vec::new();
        for &result in self.graph.results(node) {
            let wire = self.wires[result.index()].unwrap_or_else(|| self.new_wire(result));
            self.wires[result.index()] = Some(wire);
            outputs.push(wire);
        }
        let name = match self.graph.node_name(node).filter(|name| !name.is_empty()) {
            Some(name) if self.depth > 0 => self.writer.node_names.borrow_mut().fresh(name),
            Some(name) => self.writer.node_names.borrow_mut().own(name),
            None => String::new(),
        };
        let node = IrNode {
            scope: self,
            id: node,
        };
        operators::spell(&node)?.add_as(name, &outputs);
        Ok(())
    }
}
