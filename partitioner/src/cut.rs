//! Turns sets of nodes into closed graphs.
//!
//! What is known before the graph runs is never sent: a constant, or a small tensor of sizes, is
//! made again wherever it is read. That also keeps the shapes that follow from it known on the far
//! side of the cut.

use std::collections::{BTreeSet, HashMap, HashSet};

use tindra_ir::op::Dims;
use tindra_ir::{Builder, DType, Dim, Graph, NodeId, Op, Symbol, TensorType, ValueId};

use crate::{Result, Source};

/// Whether the node belongs to no partition, but is copied into each that reads it.
pub(crate) fn is_copied(graph: &Graph, node: NodeId) -> bool {
    matches!(graph.op(node), Op::Constant(_) | Op::Dims(_))
}

/// Every dimension of every input.
pub(crate) fn input_dims(graph: &Graph) -> impl Iterator<Item = &Dim> {
    let inputs = graph.inputs().iter();
    inputs
        .filter_map(|&input| graph.fact(input).shape())
        .flatten()
}

/// An operator without operands that gives the value, if there is one.
fn recipe(graph: &Graph, value: ValueId) -> Option<Op> {
    let producer = graph.producer(value)?;
    let fact = graph.fact(value);
    if is_copied(graph, producer) {
        return Some(graph.op(producer).clone());
    }
    if let Some(tensor) = fact.tensor() {
        return Some(Op::Constant(tensor.clone().into()));
    }
    // A tensor of sizes can be computed from the inputs' shapes.
    let elements = fact.elements()?;
    if !elements.iter().all(Dim::follows_from_inputs) {
        return None;
    }
    match (fact.dtype(), fact.rank()?) {
        (DType::I64, 0) => Some(Op::Dims(Dims::scalar(elements.first()?.clone()))),
        (DType::I64, 1) => Some(Op::Dims(Dims::vector(&elements))),
        _ => None,
    }
}

/// Whether a partition that reads the value gets it from the partition that computes it.
pub(crate) fn is_sent(graph: &Graph, value: ValueId) -> bool {
    graph.producer(value).is_some() && recipe(graph, value).is_none()
}

/// Some of a graph's nodes, as a graph of their own.
pub(crate) struct ExtractedGraph {
    pub graph: Graph,
    /// The original value of each input that is a tensor of the source graph. These come first.
    inputs: Vec<ValueId>,
    /// For each further input: the symbol whose size it carries, as a [`Source::Size`].
    symbols: Vec<Symbol>,
    /// The original value of each output. Those that are outputs of the network come first.
    outputs: Vec<ValueId>,
    /// For each of those first outputs: its index among the network's outputs.
    network_outputs: Vec<usize>,
}

/// A subgraph while it is being built.
struct Extraction<'a> {
    source: &'a Graph,
    builder: Builder,
    /// For each value of the source so far: its copy in the builder.
    copies: HashMap<ValueId, ValueId>,
    inputs: Vec<ValueId>,
    port_names: PortNames<'a>,
}

/// Unique names for the ports that a cut adds.
struct PortNames<'a> {
    source: &'a Graph,
    taken: HashSet<String>,
}

impl PortNames<'_> {
    /// Takes `name`, with as many primes added as make it unique.
    fn fresh(&mut self, mut name: String) -> String {
        while !self.taken.insert(name.clone()) {
            name.push('\'');
        }
        name
    }

    /// Takes a name for the port that carries `value`: its own if that is free, or else its number.
    fn of(&mut self, value: ValueId) -> String {
        match self.source.value_name(value) {
            Some(name) if !self.taken.contains(name) => self.fresh(name.to_owned()),
            _ => self.fresh(format!("%{}", value.index())),
        }
    }
}

impl Extraction<'_> {
    /// Copies a node of the source, whose producers in this subgraph have been copied already.
    fn copy_node(&mut self, node: NodeId) -> Result<()> {
        let source = self.source;
        let mut operands = Vec::new();
        for &operand in source.operands(node) {
            operands.push(self.import(operand)?);
        }
        let copy = self.builder.copy_node(source, node, &operands)?;
        let copied_results = self.builder.graph().results(copy);
        for (&result, &copied) in source.results(node).iter().zip(copied_results) {
            self.copies.insert(result, copied);
        }
        Ok(())
    }

    /// The copy of `value`. One that this subgraph does not compute is made again if it is known
    /// beforehand, and otherwise becomes an input.
    fn import(&mut self, value: ValueId) -> Result<ValueId> {
        if let Some(&copy) = self.copies.get(&value) {
            return Ok(copy);
        }
        let source = self.source;
        let producer = source.producer(value);
        let copy = if let Some(node) = producer
            && is_copied(source, node)
        {
            let copy = self.builder.copy_node(source, node, &[])?;
            self.builder.graph().results(copy)[0]
        } else if let Some(op) = recipe(source, value) {
            self.builder.add(op, &[])?
        } else {
            // An input of the network keeps its name.
            let name = match source.value_name(value) {
                Some(name) if producer.is_none() => name.to_owned(),
                _ => self.port_names.of(value),
            };
            self.inputs.push(value);
            self.builder.input(&name, source.fact(value).ty().clone())?
        };
        self.copies.insert(value, copy);
        Ok(copy)
    }

    /// The symbols that are used, but are no input's size.
    fn missing_symbols(&self) -> Vec<Symbol> {
        let graph = self.builder.graph();

        let listed = graph.nodes().flat_map(|node| match graph.op(node) {
            Op::Dims(dims) => dims.elements(),
            _ => &[],
        });
        let mut missing = BTreeSet::new();
        for dim in input_dims(graph).chain(listed) {
            dim.visit_symbols(&mut |symbol| missing.extend([symbol.clone()]));
        }
        for symbol in input_dims(graph).filter_map(Dim::as_symbol) {
            missing.remove(symbol);
        }
        missing.into_iter().collect()
    }
}

/// Extracts `nodes`, which are in topological order. With `takes_leftovers`, the subgraph also
/// gives the network's outputs that no partition computes: inputs and constants.
pub(crate) fn extract(
    source: &Graph,
    nodes: &[NodeId],
    takes_leftovers: bool,
) -> Result<ExtractedGraph> {
    let signature = source.signature();
    let ports = signature.inputs().iter().chain(signature.outputs());
    let port_names = PortNames {
        source,
        taken: ports.map(|port| port.name().to_owned()).collect(),
    };
    let mut extraction = Extraction {
        source,
        builder: Builder::new(),
        copies: HashMap::new(),
        inputs: Vec::new(),
        port_names,
    };
    for &node in nodes {
        extraction.copy_node(node)?;
    }

    // First come the network's outputs that this subgraph gives.
    let members: HashSet<NodeId> = nodes.iter().copied().collect();
    let mut outputs = Vec::new();
    let mut network_outputs = Vec::new();
    for (index, (port, value)) in source.named_outputs().enumerate() {
        let is_given_here = match source.producer(value) {
            Some(node) if !is_copied(source, node) => members.contains(&node),
            _ => takes_leftovers,
        };
        if is_given_here {
            let copy = extraction.import(value)?;
            extraction.builder.output(port.name(), copy)?;
            outputs.push(value);
            network_outputs.push(index);
        }
    }

    // Then come the values that it sends to other partitions.
    for &value in nodes.iter().flat_map(|&node| source.results(node)) {
        let readers = source.readers(value);
        let read_elsewhere = readers.iter().any(|reader| !members.contains(reader));
        if read_elsewhere && !source.is_output(value) && is_sent(source, value) {
            let name = extraction.port_names.of(value);
            extraction
                .builder
                .output(&name, extraction.copies[&value])?;
            outputs.push(value);
        }
    }

    // A size that no input has arrives as the shape of an empty tensor.
    let symbols = extraction.missing_symbols();
    for symbol in &symbols {
        let name = extraction.port_names.fresh(format!("size of {symbol}"));
        let ty = TensorType::new(DType::F32, [Dim::from(0), symbol.clone().into()]);
        extraction.builder.input(&name, ty)?;
    }
    Ok(ExtractedGraph {
        graph: extraction.builder.finish()?,
        inputs: extraction.inputs,
        symbols,
        outputs,
        network_outputs,
    })
}

/// Graphs, and how they connect.
pub(crate) struct Cut {
    /// Each with the sources of its inputs.
    pub graphs: Vec<(Graph, Vec<Source>)>,
    /// The source of each of the network's outputs.
    pub outputs: Vec<Source>,
}

impl Cut {
    /// The graph as its only partition.
    pub fn whole(graph: Graph) -> Self {
        let inputs = (0..graph.inputs().len()).map(Source::Input).collect();
        let outputs = (0..graph.outputs().len())
            .map(|output| Source::Output {
                partition: 0,
                output,
            })
            .collect();
        Self {
            graphs: vec![(graph, inputs)],
            outputs,
        }
    }

    /// `sets` hold every node that is not copied, once. The last set takes the leftover outputs.
    pub fn new(source: &Graph, sets: &[&[NodeId]]) -> Result<Self> {
        let mut subgraphs = Vec::with_capacity(sets.len());
        for (index, nodes) in sets.iter().enumerate() {
            let is_last = index + 1 == sets.len();
            subgraphs.push(extract(source, nodes, is_last)?);
        }

        // Find where each value that crosses the cut comes from.
        let mut sources: HashMap<ValueId, Source> = HashMap::new();
        let mut outputs = vec![Source::Input(0); source.outputs().len()];
        for (partition, subgraph) in subgraphs.iter().enumerate() {
            for (output, &value) in subgraph.outputs.iter().enumerate() {
                sources.insert(value, Source::Output { partition, output });
            }
            for (output, &index) in subgraph.network_outputs.iter().enumerate() {
                outputs[index] = Source::Output { partition, output };
            }
        }
        // An input of the network is read directly, even if it is also an output.
        for (index, &input) in source.inputs().iter().enumerate() {
            sources.insert(input, Source::Input(index));
        }

        let mut graphs = Vec::with_capacity(subgraphs.len());
        for subgraph in subgraphs {
            let values = subgraph.inputs.iter().map(|value| sources[value].clone());
            let sizes = subgraph.symbols.into_iter().map(Source::Size);
            graphs.push((subgraph.graph, values.chain(sizes).collect()));
        }
        Ok(Self { graphs, outputs })
    }
}
