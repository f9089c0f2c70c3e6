//! Cuts a graph where sizes become known only by running it.
//!
//! A node that decides a size, nests a graph, or touches something other than a plain tensor is a
//! *boundary*, and runs alone on values in the heap. All that lies between two levels of boundaries
//! is one segment, planned as a whole. Most models are a single segment.

use std::collections::HashSet;

use tindra_ir::{Bindings, Dim, Fact, Graph, NodeId, Op, Symbol, ValueId};

use crate::kernels::MAX_RANK;

/// What a symbol is taken to be, where a choice of layout or order needs a number and no size was
/// given.
const TYPICAL_SIZE: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// It is a constant, or is made from sizes or constants wherever it is read.
    Anywhere,
    Segment(usize),
    /// It runs after the segment of this level.
    Boundary(usize),
}

pub struct Stages {
    /// By node.
    places: Vec<Place>,
    /// For each level, the nodes of its segment and its boundaries.
    pub levels: Vec<(Vec<NodeId>, Vec<NodeId>)>,
    /// A size for every symbol.
    pub typical: Bindings,
}

/// The elements of a small integer tensor, if sizes decide them all.
pub fn known_elements(fact: &Fact) -> Option<Vec<Dim>> {
    fact.elements()
        .filter(|elements| !elements.iter().any(Dim::is_unknown))
}

fn is_plain(fact: &Fact) -> bool {
    let is_describable =
        |shape: &[Dim]| shape.len() <= MAX_RANK && !shape.iter().product::<Dim>().is_unknown();
    fact.dtype().bits() >= 8 && fact.shape().is_some_and(is_describable)
}

/// Whether the node only restates constants, as exporters do to store weights in fewer bits or
/// another order.
fn restates_weights(op: &Op) -> bool {
    op.only_reshapes()
        || matches!(
            op,
            Op::Cast(_) | Op::Transpose(_) | Op::Slice | Op::Dequantize(_)
        )
}

impl Stages {
    pub fn new(graph: &Graph, sizes: &Bindings, optimize: bool) -> Self {
        let mut stages = Self {
            places: Vec::new(),
            levels: Vec::new(),
            typical: Bindings::new(),
        };
        let (mut seen, mut symbols): (HashSet<Symbol>, Vec<Symbol>) = Default::default();
        let mut introduces_symbols = |values: &[ValueId]| {
            let before = symbols.len();
            let sizes = values
                .iter()
                .filter_map(|&value| graph.fact(value).shape())
                .flatten();
            symbols.extend(
                sizes
                    .filter_map(Dim::as_symbol)
                    .filter(|&symbol| seen.insert(symbol.clone()))
                    .cloned(),
            );
            symbols.len() > before
        };
        introduces_symbols(graph.inputs());

        for node in graph.nodes() {
            let (op, operands, results) =
                (graph.op(node), graph.operands(node), graph.results(node));
            let decides_size = introduces_symbols(results);
            let level = operands
                .iter()
                .map(|&operand| stages.first_level(graph, operand))
                .max()
                .unwrap_or(0);
            let is_derived = || {
                operands
                    .iter()
                    .all(|&operand| stages.is_constant(graph, operand))
                    && restates_weights(op)
            };
            let place = if matches!(op, Op::Constant(_) | Op::Dims(_))
                || (optimize && !decides_size && is_derived())
            {
                Place::Anywhere
            } else if decides_size
                || !op.bodies().is_empty()
                || !operands
                    .iter()
                    .chain(results)
                    .all(|&x| is_plain(graph.fact(x)))
            {
                Place::Boundary(level)
            } else {
                Place::Segment(level)
            };
            stages.places.push(place);
            stages
                .levels
                .resize_with(stages.levels.len().max(level + 1), Default::default);
            match place {
                Place::Anywhere => {}
                Place::Segment(_) => stages.levels[level].0.push(node),
                Place::Boundary(_) => stages.levels[level].1.push(node),
            }
        }
        stages
            .levels
            .resize_with(stages.levels.len().max(1), Default::default);
        symbols.sort();
        for symbol in symbols {
            // At a size of 1, strides would tie.
            let size = sizes.get(&symbol).unwrap_or(TYPICAL_SIZE).max(2);
            stages
                .typical
                .set(&symbol, size)
                .expect("the size was valid before");
        }
        stages
    }

    pub fn place(&self, node: NodeId) -> Place {
        self.places[node.index()]
    }

    /// Whether the value is a constant, or can be computed from constants while compiling.
    pub fn is_constant(&self, graph: &Graph, value: ValueId) -> bool {
        graph.producer(value).is_some_and(|node| {
            self.place(node) == Place::Anywhere && !matches!(graph.op(node), Op::Dims(_))
        })
    }

    /// The first level at which a value can be read.
    fn first_level(&self, graph: &Graph, value: ValueId) -> usize {
        match graph.producer(value).map(|node| self.place(node)) {
            None | Some(Place::Anywhere) => 0,
            Some(Place::Segment(level)) => level,
            Some(Place::Boundary(level)) => level + 1,
        }
    }

    /// Whether a value of the segment at `level` must exist as a tensor outside it.
    pub fn escapes(&self, graph: &Graph, value: ValueId, level: usize) -> bool {
        graph.is_output(value)
            || graph
                .readers(value)
                .iter()
                .any(|&reader| match self.place(reader) {
                    Place::Segment(other) => {
                        other != level && known_elements(graph.fact(value)).is_none()
                    }
                    _ => true,
                })
    }
}
