//! Orders and plans for a [`Graph`], by describing it as a [`Dataflow`].

use tindra_ir::op::resolve_axis;
use tindra_ir::{Bindings, Dim, Graph, NodeId, Op, TensorType, ValueId};

use crate::{DataId, Dataflow, Error, Layout, Offsets, StepId, Strategy};

/// The size assumed, for ordering only, of a symbol that has none.
const NOMINAL_SIZE: usize = 16;

/// Makes a [`Schedule`] for a graph.
///
/// ```
/// use tindra_ir::{Bindings, Builder, DType, Dim, Symbol, TensorType, op::UnaryOp};
/// use tindra_scheduler::{Offsets, Scheduler};
///
/// let mut builder = Builder::new();
/// let mut x = builder.input("x", TensorType::new(DType::F32, [Dim::symbol("n")]))?;
/// for op in [UnaryOp::Exp, UnaryOp::Relu, UnaryOp::Log] {
///     x = builder.unary(op, x)?;
/// }
/// builder.output("y", x)?;
/// let schedule = Scheduler::new().schedule(&builder.finish()?, &Bindings::new())?;
///
/// let mut sizes = Bindings::new();
/// let mut offsets = Offsets::new();
/// sizes.set(&Symbol::named("n"), 1024)?;
/// schedule.bind(&sizes, &mut offsets)?;
/// assert_eq!(offsets.arena_bytes(), 4096); // Relu works in place, and the output is the caller's.
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Scheduler {
    strategy: Strategy,
    sharing: bool,
    concurrent: bool,
}

/// A graph's node order and memory layout.
///
/// The arena holds each computed tensor whose shape follows from the inputs' shapes. Inputs,
/// outputs, constants, sequences and tensors whose size depends on data are external.
#[derive(Clone, Debug)]
pub struct Schedule {
    order: Vec<NodeId>,
    flow: Dataflow,
    layout: Layout,
    /// By value.
    data: Vec<DataId>,
    /// By data: its type, if it has space of its own.
    types: Vec<Option<TensorType>>,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self {
            strategy: Strategy::default(),
            sharing: true,
            concurrent: false,
        }
    }
}

impl Scheduler {
    /// A memory-aware order, with sharing, for nodes that run one at a time.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how nodes are ordered.
    #[must_use]
    pub fn with_strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// Whether values may share a buffer. A reshape is then a view, an element-wise operator may
    /// work in place, and an operand that is one contiguous run of a Concat's result is a part of
    /// it, after the operands before it.
    #[must_use]
    pub fn with_sharing(self, sharing: bool) -> Self {
        Self { sharing, ..self }
    }

    /// Whether nodes that do not depend on each other may run at the same time.
    #[must_use]
    pub fn with_concurrent(self, concurrent: bool) -> Self {
        Self { concurrent, ..self }
    }

    /// Lists each node once, after its producers. `sizes` guides the order, and may lack any
    /// symbol. Fails if the tensors are too large to address.
    pub fn order(&self, graph: &Graph, sizes: &Bindings) -> Result<Vec<NodeId>, Error> {
        let description = GraphDataflow::new(graph, sizes, self.sharing);
        Ok(description.nodes_in(&description.flow.order(self.strategy)?))
    }

    /// Orders the nodes, and resolves sharing and lifetimes. Fails as [`Self::order`] does.
    pub fn schedule(&self, graph: &Graph, sizes: &Bindings) -> Result<Schedule, Error> {
        let description = GraphDataflow::new(graph, sizes, self.sharing);
        let steps = description.flow.order(self.strategy)?;
        let order = description.nodes_in(&steps);
        let GraphDataflow {
            flow, data, types, ..
        } = description;
        let layout = if self.concurrent {
            flow.concurrent_layout(&steps)?
        } else {
            flow.layout(&steps)?
        };
        Ok(Schedule {
            order,
            flow,
            layout,
            data,
            types,
        })
    }
}

impl Schedule {
    /// Every node once. A constant directly precedes its first reader.
    pub fn order(&self) -> &[NodeId] {
        &self.order
    }

    /// The graph as a dataflow, whose steps are the nodes other than constants, by ascending id.
    pub fn dataflow(&self) -> &Dataflow {
        &self.flow
    }

    /// Which data shares a buffer, and for how long.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The data that stands for `value`, by which [`Offsets::offset`] finds it. Panics for another
    /// graph's value.
    pub fn data(&self, value: ValueId) -> DataId {
        self.data[value.index()]
    }

    /// The arena bytes that `data` needs of its own at these sizes. Fails if a symbol has no size,
    /// or the tensor is too large.
    pub fn bytes(&self, data: DataId, sizes: &Bindings) -> Result<usize, Error> {
        let Some(Some(ty)) = self.types.get(data.index()) else {
            return Ok(0);
        };
        ty.bytes(sizes)
            .map_err(|error| Error::UnknownSize(error.to_string()))
    }

    /// Computes the offsets for one request's sizes. Fails if a symbol has no size, or the tensors
    /// are too large.
    pub fn bind(&self, sizes: &Bindings, offsets: &mut Offsets) -> Result<(), Error> {
        // `Layout::bind` takes plain sizes, so a failure is set aside until it returns.
        let mut failure = None;
        let bytes = |data| match self.bytes(data, sizes) {
            Ok(bytes) => bytes,
            Err(error) => {
                failure = Some(error);
                0
            }
        };
        self.layout.bind(bytes, offsets)?;
        if let Some(error) = failure {
            return Err(error);
        }

        // Checking a concurrent layout takes quadratic time, which is too slow even for debugging.
        if cfg!(debug_assertions) && !self.layout.is_concurrent() {
            let bytes = |data| self.bytes(data, sizes).unwrap_or(0);
            assert!(crate::check::plan(&self.flow, &self.layout, offsets, bytes).is_ok());
        }
        Ok(())
    }
}

/// A graph as a dataflow, with the maps between the two.
struct GraphDataflow<'a> {
    graph: &'a Graph,
    flow: Dataflow,
    /// By step.
    nodes: Vec<NodeId>,
    /// By value.
    data: Vec<DataId>,
    /// By data: its type, if it has space of its own.
    types: Vec<Option<TensorType>>,
}

impl<'a> GraphDataflow<'a> {
    fn new(graph: &'a Graph, sizes: &Bindings, sharing: bool) -> Self {
        let mut flow = Dataflow::new();
        // Every value stands for this until `add_data` gives it data of its own.
        let placeholder = flow.external();
        let mut description = Self {
            graph,
            flow,
            nodes: graph
                .nodes()
                .filter(|&node| !is_constant(graph, node))
                .collect(),
            data: vec![placeholder; graph.values().len()],
            types: vec![None],
        };
        description.add_data(&nominal_sizes(graph, sizes), sharing);
        description.add_steps(sharing);
        description
    }

    /// Adds a piece of data for each value.
    fn add_data(&mut self, sizes: &Bindings, sharing: bool) {
        let graph = self.graph;
        let base_of = |value: ValueId| {
            let (op, operands) = graph.definition(value)?;
            if sharing && op.only_reshapes() && !graph.is_output(value) {
                operands.first().copied()
            } else {
                None
            }
        };

        // Backwards, since a Concat's result must exist before the operands that are parts of it.
        let mut whole_of = vec![None; self.data.len()];
        for value in graph.values().rev() {
            if base_of(value).is_some() {
                continue;
            }
            let Some(ty) = arena_type(graph, value) else {
                self.data[value.index()] = self.flow.external();
                self.types.push(None);
                continue;
            };
            let data = if let Some(whole) = whole_of[value.index()] {
                self.types.push(None);
                self.flow.part(whole)
            } else {
                self.types.push(Some(ty.clone()));
                self.flow.data(ty.bytes(sizes).unwrap_or(0))
            };
            self.data[value.index()] = data;
            if sharing {
                for operand in contiguous_operands(graph, value) {
                    whole_of[operand.index()].get_or_insert(data);
                }
            }
        }

        // Forwards, since a base must exist before its views.
        for value in graph.values() {
            if let Some(base) = base_of(value) {
                self.data[value.index()] = self.flow.view(self.data[base.index()]);
            }
        }
    }

    /// Adds a step for each node, and offers to run the element-wise ones in place.
    fn add_steps(&mut self, sharing: bool) {
        let graph = self.graph;
        let data_of = |value: &ValueId| self.data[value.index()];
        let mut last_reader = vec![None; self.data.len()];
        for &node in &self.nodes {
            let operands = graph.operands(node);
            let results = graph.results(node);
            // A repeated operand is listed once, so that `x * x` can still overwrite `x`.
            let distinct = operands.iter().filter(|operand| {
                let is_first = last_reader[operand.index()] != Some(node);
                last_reader[operand.index()] = Some(node);
                is_first
            });
            self.flow
                .step(distinct.map(data_of), results.iter().map(data_of));

            let is_elementwise = matches!(graph.op(node), Op::Unary(_) | Op::Binary(_) | Op::Where);
            if sharing
                && is_elementwise
                && let [result] = results
            {
                for operand in operands {
                    if graph.fact(*operand).ty() == graph.fact(*result).ty() {
                        self.flow.allow_in_place(data_of(result), data_of(operand));
                    }
                }
            }
        }
    }

    /// Every node once, in the order of `steps`, with each constant just before its first reader.
    fn nodes_in(&self, steps: &[StepId]) -> Vec<NodeId> {
        let graph = self.graph;
        let mut order = Vec::with_capacity(graph.nodes().len());
        let mut listed = vec![false; graph.nodes().len()];
        let mut list_once = |node: NodeId| {
            if !listed[node.index()] {
                listed[node.index()] = true;
                order.push(node);
            }
        };
        for step in steps {
            let node = self.nodes[step.index()];
            // Only constants can be missing among the producers.
            for &operand in graph.operands(node) {
                if let Some(producer) = graph.producer(operand) {
                    list_once(producer);
                }
            }
            list_once(node);
        }
        // Constants that no node reads come last.
        for node in graph.nodes() {
            list_once(node);
        }
        order
    }
}

fn is_constant(graph: &Graph, node: NodeId) -> bool {
    matches!(graph.op(node), Op::Constant(_))
}

/// The `given` sizes, with [`NOMINAL_SIZE`] for each other symbol of the inputs.
fn nominal_sizes(graph: &Graph, given: &Bindings) -> Bindings {
    let mut sizes = given.clone();
    let dims = graph
        .inputs()
        .iter()
        .filter_map(|&input| graph.fact(input).shape())
        .flatten();
    for symbol in dims.filter_map(Dim::as_symbol) {
        if given.get(symbol).is_none() {
            // Only a size that is too large can be refused.
            let _ = sizes.set(symbol, NOMINAL_SIZE);
        }
    }
    sizes
}

/// The type of `value`, if it belongs in the arena: an intermediate tensor whose size is known
/// before the graph runs.
fn arena_type(graph: &Graph, value: ValueId) -> Option<&TensorType> {
    let ty = graph.fact(value).ty().tensor().ok()?;
    let producer = graph.producer(value)?;
    if is_constant(graph, producer) || graph.is_output(value) {
        return None;
    }
    let size_is_known = ty.shape()?.iter().all(Dim::follows_from_inputs);
    size_is_known.then_some(ty)
}

/// The operands of the Concat that gives `value`, if each is one run of whole bytes in it.
fn contiguous_operands(graph: &Graph, value: ValueId) -> &[ValueId] {
    let fact = graph.fact(value);
    let Some((Op::Concat { axis }, operands)) = graph.definition(value) else {
        return &[];
    };
    let Some(shape) = fact.shape() else {
        return &[];
    };
    let Ok(axis) = resolve_axis(*axis, shape.len()) else {
        return &[];
    };
    let is_outermost = shape[..axis].iter().all(|dim| dim.is(1));
    if is_outermost && fact.dtype().bits() >= 8 {
        operands
    } else {
        &[]
    }
}
