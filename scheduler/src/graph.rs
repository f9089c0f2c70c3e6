//! Orders and plans for a [`Graph`], by describing it as a [`Dataflow`].

use tindra_ir::op::resolve_axis;
use tindra_ir::{Bindings, Dim, Graph, NodeId, Op, TensorType, ValueId};

use crate::{DataId, Dataflow, Error, Layout, Offsets, Strategy};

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
/// let (mut sizes, mut offsets) = (Bindings::new(), Offsets::new());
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
        let description = Description::new(graph, sizes, self.sharing);
        Ok(description.nodes_in(&description.flow.order(self.strategy)?))
    }

    /// Orders the nodes, and resolves sharing and lifetimes. Fails as [`Self::order`] does.
    pub fn schedule(&self, graph: &Graph, sizes: &Bindings) -> Result<Schedule, Error> {
        let description = Description::new(graph, sizes, self.sharing);
        let steps = description.flow.order(self.strategy)?;
        let order = description.nodes_in(&steps);
        let Description {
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
        let mut failure = None;
        let bytes = |data| {
            self.bytes(data, sizes)
                .map_err(|error| failure = Some(error))
                .unwrap_or(0)
        };
        self.layout.bind(bytes, offsets)?;
        failure.map_or(Ok(()), Err)?;
        debug_assert!(
            self.layout.is_concurrent()
                || crate::check::plan(&self.flow, &self.layout, offsets, |data| self
                    .bytes(data, sizes)
                    .unwrap_or(0))
                .is_ok()
        );
        Ok(())
    }
}

struct Description<'a> {
    graph: &'a Graph,
    flow: Dataflow,
    /// By step.
    nodes: Vec<NodeId>,
    data: Vec<DataId>,
    types: Vec<Option<TensorType>>,
}

impl<'a> Description<'a> {
    fn new(graph: &'a Graph, sizes: &Bindings, sharing: bool) -> Self {
        let sizes = nominal_sizes(graph, sizes);
        let viewed = |value: ValueId| match graph.definition(value)? {
            (op, operands) if sharing && op.only_reshapes() && !graph.is_output(value) => {
                operands.first().copied()
            }
            _ => None,
        };
        let mut flow = Dataflow::new();
        let unset = flow.external();
        let (mut data, mut types) = (vec![unset; graph.values().len()], vec![None]);
        // A whole must exist before its parts, and a base before its views.
        let mut whole_of = vec![None; data.len()];
        for value in graph
            .values()
            .rev()
            .filter(|&value| viewed(value).is_none())
        {
            let ty = arena_type(graph, value);
            let whole = whole_of[value.index()].filter(|_| ty.is_some());
            data[value.index()] = match (whole, ty) {
                (Some(whole), _) => flow.part(whole),
                (None, Some(ty)) => flow.data(ty.bytes(&sizes).unwrap_or(0)),
                (None, None) => flow.external(),
            };
            types.push(ty.filter(|_| whole.is_none()).cloned());
            if sharing && ty.is_some() {
                for operand in contiguous_operands(graph, value) {
                    whole_of[operand.index()].get_or_insert(data[value.index()]);
                }
            }
        }
        for (value, base) in graph
            .values()
            .filter_map(|value| Some((value, viewed(value)?)))
        {
            data[value.index()] = flow.view(data[base.index()]);
        }

        let nodes: Vec<NodeId> = graph
            .nodes()
            .filter(|&node| !is_constant(graph, node))
            .collect();
        let mut last_reader = vec![None; data.len()];
        for &node in &nodes {
            let (operands, results) = (graph.operands(node), graph.results(node));
            let distinct = operands
                .iter()
                .filter(|value| last_reader[value.index()].replace(node) != Some(node));
            flow.step(
                distinct.map(|value| data[value.index()]),
                results.iter().map(|value| data[value.index()]),
            );
            if let (true, Op::Unary(_) | Op::Binary(_) | Op::Where, &[result]) =
                (sharing, graph.op(node), results)
            {
                for operand in operands
                    .iter()
                    .filter(|&&operand| graph.fact(operand).ty() == graph.fact(result).ty())
                {
                    flow.allow_in_place(data[result.index()], data[operand.index()]);
                }
            }
        }
        Self {
            graph,
            flow,
            nodes,
            data,
            types,
        }
    }

    fn nodes_in(&self, steps: &[crate::StepId]) -> Vec<NodeId> {
        let graph = self.graph;
        let with_constants = steps
            .iter()
            .map(|step| self.nodes[step.index()])
            .flat_map(|node| {
                graph
                    .operands(node)
                    .iter()
                    .filter_map(|&operand| graph.producer(operand))
                    .chain([node])
            });
        let mut listed = vec![false; graph.nodes().len()];
        let unlisted = |node: &NodeId| !std::mem::replace(&mut listed[node.index()], true);
        with_constants
            .chain(graph.nodes())
            .filter(unlisted)
            .collect()
    }
}

fn is_constant(graph: &Graph, node: NodeId) -> bool {
    matches!(graph.op(node), Op::Constant(_))
}

fn nominal_sizes(graph: &Graph, given: &Bindings) -> Bindings {
    let mut sizes = given.clone();
    let dims = graph
        .inputs()
        .iter()
        .filter_map(|&input| graph.fact(input).shape())
        .flatten();
    for symbol in dims
        .filter_map(Dim::as_symbol)
        .filter(|symbol| given.get(symbol).is_none())
    {
        // Only a size that is too large can be refused.
        let _ = sizes.set(symbol, NOMINAL_SIZE);
    }
    sizes
}

fn arena_type(graph: &Graph, value: ValueId) -> Option<&TensorType> {
    let ty = graph.fact(value).ty().tensor().ok()?;
    let computed = !is_constant(graph, graph.producer(value)?) && !graph.is_output(value);
    (computed && ty.shape()?.iter().all(Dim::follows_from_inputs)).then_some(ty)
}

/// The operands of the Concat that gives `value`, if each is one run of whole bytes in it.
fn contiguous_operands(graph: &Graph, value: ValueId) -> &[ValueId] {
    let fact = graph.fact(value);
    let (Some((Op::Concat { axis }, operands)), Some(shape)) =
        (graph.definition(value), fact.shape())
    else {
        return &[];
    };
    let leads = resolve_axis(*axis, shape.len())
        .is_ok_and(|axis| shape[..axis].iter().all(|dim| dim.is(1)));
    if leads && fact.dtype().bits() >= 8 {
        operands
    } else {
        &[]
    }
}
