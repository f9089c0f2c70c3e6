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

/// An operator without operands that gives the value, if there is one.
fn recipe(graph: &Graph, value: ValueId) -> Option<Op> {
    let (producer, fact) = (graph.producer(value)?, graph.fact(value));
    if is_copied(graph, producer) {
        return Some(graph.op(producer).clone());
    }
    if let Some(tensor) = fact.tensor() {
        return Some(Op::Constant(tensor.clone().into()));
    }
    let elements = fact
        .elements()
        .filter(|elements| elements.iter().all(Dim::follows_from_inputs))?;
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
pub(crate) struct Piece {
    pub graph: Graph,
    /// The original value of each of its first inputs, and the symbol of each of the rest.
    inputs: Vec<ValueId>,
    symbols: Vec<Symbol>,
    /// The original value of each output. The network's own come first.
    outputs: Vec<ValueId>,
    /// For each of the network's own: its index among the network's outputs.
    finals: Vec<usize>,
}

struct Extraction<'a> {
    source: &'a Graph,
    builder: Builder,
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
    fn fresh(&mut self, mut name: String) -> String {
        while !self.taken.insert(name.clone()) {
            name.push('\'');
        }
        name
    }

    fn of(&mut self, value: ValueId) -> String {
        match self
            .source
            .value_name(value)
            .filter(|name| !self.taken.contains(*name))
        {
            Some(name) => self.fresh(name.to_owned()),
            None => self.fresh(format!("%{}", value.index())),
        }
    }
}

impl Extraction<'_> {
    fn import(&mut self, value: ValueId) -> Result<ValueId> {
        if let Some(&copy) = self.copies.get(&value) {
            return Ok(copy);
        }
        let source = self.source;
        let copy = match (source.producer(value), recipe(source, value)) {
            (Some(node), _) if is_copied(source, node) => {
                let copy = self.builder.copy_node(source, node, &[])?;
                self.builder.graph().results(copy)[0]
            }
            (_, Some(op)) => self.builder.add(op, &[])?,
            (producer, None) => {
                let name = match (producer, source.value_name(value)) {
                    (None, Some(name)) => name.to_owned(),
                    _ => self.port_names.of(value),
                };
                self.inputs.push(value);
                self.builder.input(&name, source.fact(value).ty().clone())?
            }
        };
        self.copies.insert(value, copy);
        Ok(copy)
    }

    /// The symbols that are used, but are no input's size.
    fn missing_symbols(&self) -> Vec<Symbol> {
        let graph = self.builder.graph();
        let input_dims = || {
            graph
                .inputs()
                .iter()
                .filter_map(|&input| graph.fact(input).shape())
                .flatten()
        };
        let listed = graph.nodes().flat_map(|node| match graph.op(node) {
            Op::Dims(dims) => dims.elements(),
            _ => &[],
        });
        let mut missing = BTreeSet::new();
        for dim in input_dims().chain(listed) {
            dim.visit_symbols(&mut |symbol| missing.extend([symbol.clone()]));
        }
        for symbol in input_dims().filter_map(Dim::as_symbol) {
            missing.remove(symbol);
        }
        missing.into_iter().collect()
    }
}

/// Extracts `nodes`, which are in topological order. With `takes_leftovers`, the piece also gives
/// the network's outputs that no partition computes: inputs and constants.
pub(crate) fn extract(source: &Graph, nodes: &[NodeId], takes_leftovers: bool) -> Result<Piece> {
    let ports = source
        .signature()
        .inputs()
        .iter()
        .chain(source.signature().outputs());
    let port_names = PortNames {
        source,
        taken: ports.map(|port| port.name().to_owned()).collect(),
    };
    let mut piece = Extraction {
        source,
        builder: Builder::new(),
        copies: HashMap::new(),
        inputs: Vec::new(),
        port_names,
    };
    for &node in nodes {
        let operands = source
            .operands(node)
            .iter()
            .map(|&operand| piece.import(operand));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let copy = piece.builder.copy_node(source, node, &operands)?;
        let results = piece.builder.graph().results(copy);
        piece.copies.extend(
            source
                .results(node)
                .iter()
                .copied()
                .zip(results.iter().copied()),
        );
    }

    let members: HashSet<NodeId> = nodes.iter().copied().collect();
    let (mut outputs, mut finals) = (Vec::new(), Vec::new());
    for (index, (port, value)) in source.named_outputs().enumerate() {
        let producer = source
            .producer(value)
            .filter(|&node| !is_copied(source, node));
        if producer.map_or(takes_leftovers, |node| members.contains(&node)) {
            let copy = piece.import(value)?;
            piece.builder.output(port.name(), copy)?;
            outputs.push(value);
            finals.push(index);
        }
    }
    for &value in nodes.iter().flat_map(|&node| source.results(node)) {
        let read_elsewhere = source
            .readers(value)
            .iter()
            .any(|reader| !members.contains(reader));
        if read_elsewhere && !source.is_output(value) && is_sent(source, value) {
            piece
                .builder
                .output(&piece.port_names.of(value), piece.copies[&value])?;
            outputs.push(value);
        }
    }
    let symbols = piece.missing_symbols();
    for symbol in &symbols {
        let name = piece.port_names.fresh(format!("size of {symbol}"));
        piece.builder.input(
            &name,
            TensorType::new(DType::F32, [Dim::from(0), symbol.clone().into()]),
        )?;
    }
    Ok(Piece {
        graph: piece.builder.finish()?,
        inputs: piece.inputs,
        symbols,
        outputs,
        finals,
    })
}

/// Graphs, and how they connect.
pub(crate) struct Cut {
    /// Each with the sources of its inputs.
    pub graphs: Vec<(Graph, Vec<Source>)>,
    pub outputs: Vec<Source>,
}

impl Cut {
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
        let pieces = sets
            .iter()
            .enumerate()
            .map(|(index, nodes)| extract(source, nodes, index + 1 == sets.len()));
        let pieces = pieces.collect::<Result<Vec<_>>>()?;
        let mut sources: HashMap<ValueId, Source> = HashMap::new();
        let mut outputs = vec![Source::Input(0); source.outputs().len()];
        for (partition, piece) in pieces.iter().enumerate() {
            let ports = (0..).map(|output| Source::Output { partition, output });
            sources.extend(piece.outputs.iter().copied().zip(ports.clone()));
            piece
                .finals
                .iter()
                .zip(ports)
                .for_each(|(&index, port)| outputs[index] = port);
        }
        sources.extend(
            source
                .inputs()
                .iter()
                .copied()
                .zip((0..).map(Source::Input)),
        );
        let wire = |piece: Piece| {
            let values = piece.inputs.iter().map(|value| sources[value].clone());
            (
                piece.graph,
                values
                    .chain(piece.symbols.into_iter().map(Source::Size))
                    .collect(),
            )
        };
        Ok(Self {
            graphs: pieces.into_iter().map(wire).collect(),
            outputs,
        })
    }
}
