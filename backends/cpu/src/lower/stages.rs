//! Cuts a graph where sizes become known only by running it.
//!
//! A node that decides a size, nests a graph, or touches something other than a plain tensor is a
//! *boundary*, and runs alone on values in the heap. A node's *level* is the number of boundaries
//! on the longest path to it. The other nodes of one level are a *segment*, which is planned as a
//! whole. Most models are a single segment.

use std::collections::HashSet;

use tindra_ir::{Bindings, Dim, Fact, Graph, NodeId, Op, Symbol, ValueId};

use crate::kernels::MAX_RANK;

/// What a symbol is taken to be, where a choice of layout or order needs a number and no size was
/// given.
const TYPICAL_SIZE: usize = 64;

/// When a node runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodeStage {
    /// It is a constant, or is made from sizes or constants wherever it is read.
    Anywhere,
    /// In the segment of this level.
    Segment(usize),
    /// After the segment of this level.
    Boundary(usize),
}

/// The nodes of one level, in the graph's order.
#[derive(Default)]
pub struct Level {
    pub segment: Vec<NodeId>,
    pub boundaries: Vec<NodeId>,
}

/// A graph, cut into segments and boundaries.
pub struct Stages {
    by_node: Vec<NodeStage>,
    pub levels: Vec<Level>,
    /// A size for every symbol, on which choices of layout and order are based.
    pub typical: Bindings,
}

impl Stages {
    pub fn new(graph: &Graph, sizes: &Bindings, optimize: bool) -> Self {
        let mut stages = Self {
            by_node: Vec::new(),
            levels: vec![Level::default()],
            typical: Bindings::new(),
        };
        let mut symbols = HashSet::new();
        add_symbols(&mut symbols, graph, graph.inputs());

        for node in graph.nodes() {
            // A symbol that first appears in a node's results is a size that the node decides.
            let decides_size = add_symbols(&mut symbols, graph, graph.results(node));
            let operands = graph.operands(node).iter();
            let level = operands
                .map(|&x| stages.first_level(graph, x))
                .max()
                .unwrap_or(0);
            if level >= stages.levels.len() {
                stages.levels.resize_with(level + 1, Level::default);
            }

            let is_literal = matches!(graph.op(node), Op::Constant(_) | Op::Dims(_));
            let is_folded = optimize && !decides_size && stages.restates_constants(graph, node);
            if is_literal || is_folded {
                stages.by_node.push(NodeStage::Anywhere);
            } else if decides_size || !fits_in_segment(graph, node) {
                stages.by_node.push(NodeStage::Boundary(level));
                stages.levels[level].boundaries.push(node);
            } else {
                stages.by_node.push(NodeStage::Segment(level));
                stages.levels[level].segment.push(node);
            }
        }
        stages.typical = typical_sizes(symbols, sizes);
        stages
    }

    pub fn of(&self, node: NodeId) -> NodeStage {
        self.by_node[node.index()]
    }

    /// Whether the value is a constant, or can be computed from constants while compiling.
    pub fn is_constant(&self, graph: &Graph, value: ValueId) -> bool {
        graph.producer(value).is_some_and(|node| {
            self.of(node) == NodeStage::Anywhere && !matches!(graph.op(node), Op::Dims(_))
        })
    }

    /// Whether the node only restates constants, as exporters do to store weights in fewer bits or
    /// another order.
    fn restates_constants(&self, graph: &Graph, node: NodeId) -> bool {
        let op = graph.op(node);
        let restates = op.only_reshapes()
            || matches!(
                op,
                Op::Cast(_) | Op::Transpose(_) | Op::Slice | Op::Dequantize(_)
            );
        restates
            && graph
                .operands(node)
                .iter()
                .all(|&operand| self.is_constant(graph, operand))
    }

    /// The first level at which a value can be read.
    fn first_level(&self, graph: &Graph, value: ValueId) -> usize {
        match graph.producer(value).map(|node| self.of(node)) {
            None | Some(NodeStage::Anywhere) => 0,
            Some(NodeStage::Segment(level)) => level,
            Some(NodeStage::Boundary(level)) => level + 1,
        }
    }

    /// Whether a value of the segment at `level` must exist as a tensor outside it.
    pub fn escapes(&self, graph: &Graph, value: ValueId, level: usize) -> bool {
        let needs_tensor = |&reader: &NodeId| match self.of(reader) {
            NodeStage::Segment(other) if other == level => false,
            // Another segment makes its own copy of a value that follows from sizes.
            NodeStage::Segment(_) => known_elements(graph.fact(value)).is_none(),
            NodeStage::Boundary(_) | NodeStage::Anywhere => true,
        };
        graph.is_output(value) || graph.readers(value).iter().any(needs_tensor)
    }
}

/// The elements of a small integer tensor, if sizes decide them all.
pub fn known_elements(fact: &Fact) -> Option<Vec<Dim>> {
    fact.elements()
        .filter(|elements| !elements.iter().any(Dim::is_unknown))
}

/// Whether a node has no nested graph, and reads and writes only what views can describe.
fn fits_in_segment(graph: &Graph, node: NodeId) -> bool {
    let mut values = graph.operands(node).iter().chain(graph.results(node));
    graph.op(node).bodies().is_empty() && values.all(|&value| is_plain_tensor(graph.fact(value)))
}

/// Whether a value is a tensor of whole bytes, with a known shape and not too many axes.
fn is_plain_tensor(fact: &Fact) -> bool {
    let Some(shape) = fact.shape() else {
        return false;
    };
    fact.dtype().bits() >= 8
        && shape.len() <= MAX_RANK
        && !shape.iter().product::<Dim>().is_unknown()
}

/// Adds the symbols that are sizes of these values' axes. Returns whether any was new.
fn add_symbols(symbols: &mut HashSet<Symbol>, graph: &Graph, values: &[ValueId]) -> bool {
    let count_before = symbols.len();
    for &value in values {
        let shape = graph.fact(value).shape().unwrap_or_default();
        symbols.extend(shape.iter().filter_map(Dim::as_symbol).cloned());
    }
    symbols.len() > count_before
}

/// A size for each symbol: the `given` one, or else [`TYPICAL_SIZE`].
fn typical_sizes(symbols: HashSet<Symbol>, given: &Bindings) -> Bindings {
    let mut symbols: Vec<Symbol> = symbols.into_iter().collect();
    symbols.sort();
    let mut typical = Bindings::new();
    for symbol in symbols {
        // Axes are ordered by their strides, which would tie at a size of 1.
        let size = given.get(&symbol).unwrap_or(TYPICAL_SIZE).max(2);
        typical
            .set(&symbol, size)
            .expect("the size was valid before");
    }
    typical
}
