//! Cuts a graph where sizes become known only by running it.
//!
//! A node that decides a size, nests a graph, or touches something other than a plain tensor is a
//! *boundary*, and runs alone on values in the heap. A node's *level* is the number of boundaries
//! on the longest path to it. The other nodes of one level are a *segment*, which is planned as a
//! whole. Most models are a single segment.
//!
//! The nodes of a level that read a tensor of unknown rank are kept apart as well. They become one
//! [template](super::template), which runs between the level's segment and its boundaries.

use std::collections::HashSet;

use tindra_backend::CompileOptions;
use tindra_ir::{Bindings, DType, Dim, Fact, Graph, NodeId, Op, Symbol, Type, ValueId};

use super::blocked::{as_levels, as_scaled_levels};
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
    /// In the template of this level, after its segment.
    Unranked(usize),
    /// After the segment and the template of this level.
    Boundary(usize),
}

/// The nodes of one level, in the graph's order.
#[derive(Default)]
pub struct Level {
    pub segment: Vec<NodeId>,
    pub unranked: Vec<NodeId>,
    pub boundaries: Vec<NodeId>,
}

/// A graph, cut into segments and boundaries.
pub struct Stages {
    by_node: Vec<NodeStage>,
    /// By node, whether some size is first known from its results.
    decides_size: Vec<bool>,
    pub levels: Vec<Level>,
    /// A size for every symbol, on which choices of layout and order are based.
    pub typical: Bindings,
}

impl Stages {
    /// Unless it `may_defer`, a node that reads a tensor of unknown rank is a boundary.
    pub fn new(graph: &Graph, options: &CompileOptions<'_>, may_defer: bool) -> Self {
        let mut stages = Self {
            by_node: Vec::new(),
            decides_size: Vec::new(),
            levels: vec![Level::default()],
            typical: Bindings::new(),
        };
        let mut symbols = HashSet::new();
        add_symbols(&mut symbols, graph, graph.inputs());

        for node in graph.nodes() {
            // A symbol that first appears in a node's results is a size that the node decides.
            let decides_size = add_symbols(&mut symbols, graph, graph.results(node));
            let is_literal = matches!(graph.op(node), Op::Constant(_) | Op::Dims(_));
            let is_folded =
                options.optimize() && !decides_size && stages.restates_constants(graph, node);
            let stage = if is_literal || is_folded {
                NodeStage::Anywhere
            } else if may_defer && reads_unranked(graph, node) {
                NodeStage::Unranked(stages.first_level(graph, node, false))
            } else if decides_size || !fits_in_segment(graph, node) {
                NodeStage::Boundary(stages.first_level(graph, node, false))
            } else {
                NodeStage::Segment(stages.first_level(graph, node, true))
            };
            stages.add(node, stage);
            stages.decides_size.push(decides_size);
        }
        stages.typical = typical_sizes(symbols, options.sizes());
        stages
    }

    fn add(&mut self, node: NodeId, stage: NodeStage) {
        self.by_node.push(stage);
        let (NodeStage::Segment(index) | NodeStage::Unranked(index) | NodeStage::Boundary(index)) =
            stage
        else {
            return;
        };
        if index >= self.levels.len() {
            self.levels.resize_with(index + 1, Level::default);
        }
        let level = &mut self.levels[index];
        match stage {
            NodeStage::Segment(_) => level.segment.push(node),
            NodeStage::Unranked(_) => level.unranked.push(node),
            _ => level.boundaries.push(node),
        }
    }

    pub fn decides_size(&self, node: NodeId) -> bool {
        self.decides_size[node.index()]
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
            )
            || graph.results(node).iter().any(|&result| {
                as_levels(graph, result).is_some() || as_scaled_levels(graph, result).is_some()
            });
        let mut values = graph.operands(node).iter().chain(graph.results(node));
        restates
            && values.all(|&x| graph.fact(x).dtype() != DType::String)
            && graph
                .operands(node)
                .iter()
                .all(|&operand| self.is_constant(graph, operand))
    }

    /// The first level at which a node can read all of its operands.
    fn first_level(&self, graph: &Graph, node: NodeId, is_in_segment: bool) -> usize {
        let level_of = |&operand: &ValueId| match graph.producer(operand).map(|x| self.of(x)) {
            None | Some(NodeStage::Anywhere) => 0,
            Some(NodeStage::Segment(level)) => level,
            Some(NodeStage::Unranked(level)) => level + usize::from(is_in_segment),
            Some(NodeStage::Boundary(level)) => level + 1,
        };
        graph.operands(node).iter().map(level_of).max().unwrap_or(0)
    }

    /// Whether a value of the segment at `level` must exist as a tensor outside it.
    pub fn escapes(&self, graph: &Graph, value: ValueId, level: usize) -> bool {
        let needs_tensor = |&reader: &NodeId| match self.of(reader) {
            NodeStage::Segment(other) if other == level => false,
            // Another segment makes its own copy of a value that follows from sizes.
            NodeStage::Segment(_) => known_elements(graph.fact(value)).is_none(),
            NodeStage::Unranked(_) | NodeStage::Boundary(_) | NodeStage::Anywhere => true,
        };
        graph.is_output(value) || graph.readers(value).iter().any(needs_tensor)
    }
}

/// The elements of a small integer tensor, if sizes decide them all.
pub fn known_elements(fact: &Fact) -> Option<Vec<Dim>> {
    fact.elements()
        .filter(|elements| !elements.iter().any(Dim::is_unknown))
}

/// Whether a node computes on tensors, and does not know the rank of one of them.
fn reads_unranked(graph: &Graph, node: NodeId) -> bool {
    let mut operands = graph.operands(node).iter();
    graph.op(node).takes_only_tensors() && operands.any(|&x| graph.fact(x).rank().is_none())
}

/// Whether a node has no nested graph, and reads and writes only what views can describe.
fn fits_in_segment(graph: &Graph, node: NodeId) -> bool {
    let op = graph.op(node);
    let operands = graph.operands(node);
    let has_view = |&value: &ValueId| {
        let fact = graph.fact(value);
        let count = fact.shape().map(|shape| shape.iter().product::<Dim>());
        is_plain_type(fact) && count.is_some_and(|count| !count.is_unknown())
    };
    // Kernels are chosen by the shape of their weights, even if the elements are computed.
    let weights = match op {
        Op::Conv(_) | Op::ConvTranspose(_) => &operands[1..2],
        Op::Recurrent(_) => &operands[1..4],
        _ => &[],
    };
    let is_fixed = |&value: &ValueId| {
        let mut sizes = graph.fact(value).shape().into_iter().flatten();
        sizes.all(|size| size.size().is_some())
    };
    op.bodies().is_empty()
        && operands.iter().chain(graph.results(node)).all(has_view)
        && weights.iter().all(is_fixed)
}

/// Whether a value is a tensor of numbers in whole bytes, and is not known to have too many axes.
pub fn is_plain_type(fact: &Fact) -> bool {
    matches!(fact.ty(), Type::Tensor(_))
        && fact.dtype().bits() >= 8
        && fact.dtype() != DType::String
        && fact.rank().is_none_or(|rank| rank <= MAX_RANK)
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
