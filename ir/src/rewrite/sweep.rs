//! One copy of a graph through the rules. Equal nodes are made once, which also ends any cycle of
//! rules: a rule that asks for the node it was offered gets that node back.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;

use smallvec::{SmallVec, smallvec};

use super::fold::{self, ConstantFolder};
use super::{AFTER_FOLDING, BEFORE_FOLDING, FUSIONS, Phase, Rule, nested};
use crate::graph::Copies;
use crate::op::{BinaryOp, Dims};
use crate::{Builder, Constant, Dim, Graph, NodeId, Op, Tensor, ValueId};

/// How deep rules may call one another.
const MAX_RULE_DEPTH: usize = 16;
/// How many nodes that differ only in their attributes are remembered.
const MAX_BUCKET_LENGTH: usize = 16;

pub type Values = SmallVec<[ValueId; 2]>;

/// A node with one result, as a rule sees it.
pub struct NodeView<'a> {
    pub op: &'a Op,
    pub operands: &'a [ValueId],
    pub result: ValueId,
}

/// What the sweep knows of a value of the new graph.
#[derive(Clone, Copy, Default)]
struct ValueState {
    /// The value that a rule gave in its place.
    replacement: Option<ValueId>,
    /// See [`Sweep::reader_count`].
    readers: usize,
}

pub struct Sweep<'a, 'e> {
    pub phase: Phase,
    pub folder: &'a mut ConstantFolder<'e>,
    builder: Builder,
    /// The nodes so far, for finding an equal one (common subexpression elimination).
    nodes_by_hash: HashMap<u64, SmallVec<[NodeId; 2]>>,
    states: Vec<ValueState>,
    /// How many rules are running, each within the one before.
    depth: usize,
}

/// The new graph so far.
impl Deref for Sweep<'_, '_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        self.builder.graph()
    }
}

impl<'a, 'e> Sweep<'a, 'e> {
    /// Copies `source`, each node by `copy`, which is given the copies of the node's operands.
    pub fn run(
        source: &Graph,
        phase: Phase,
        folder: &'a mut ConstantFolder<'e>,
        copy: impl FnMut(&mut Self, &Graph, NodeId, &[ValueId]) -> Option<Values>,
    ) -> Option<Graph> {
        let (mut copies, mut builder) = Copies::start(source, Dim::clone).ok()?;
        // A node that nothing reads is not copied, but may be there only for what it assumes.
        *builder.assumptions() = source.signature().assumptions.clone();
        let nodes_by_hash = HashMap::with_capacity(source.nodes().len());
        let states = vec![ValueState::default(); source.inputs().len()];
        let mut sweep = Self {
            phase,
            folder,
            builder,
            nodes_by_hash,
            states,
            depth: 0,
        };
        sweep.copy_nodes(source, &mut copies, copy)?;
        sweep.builder.assumptions().detach();
        copies.finish(source, sweep.builder).ok()
    }

    /// Takes over what an inlined graph assumes of its sizes, if `translate` can express that.
    pub fn inherit_assumptions(
        &mut self,
        inlined: &Graph,
        translate: &dyn Fn(&Dim) -> Dim,
    ) -> bool {
        let source = &inlined.signature().assumptions;
        self.builder.assumptions().inherit(source, translate)
    }

    pub fn copy_nodes(
        &mut self,
        source: &Graph,
        copies: &mut Copies,
        mut copy: impl FnMut(&mut Self, &Graph, NodeId, &[ValueId]) -> Option<Values>,
    ) -> Option<()> {
        for node in source.nodes() {
            let results = copy(self, source, node, &copies.of(source.operands(node)))?;
            for (&old, &new) in source.results(node).iter().zip(&results) {
                copies.set(old, new);
                self.states[new.index()].readers +=
                    source.readers(old).len() + usize::from(source.is_output(old));
                self.builder.inherit_value_name(new, source, old);
            }
            if let Some(&first) = results.first()
                && let Some(heir) = self.producer(first)
            {
                self.builder.inherit_node_name(heir, source, node);
            }
        }
        Some(())
    }

    /// Copies a node as it is, rules apart.
    pub fn copy(&mut self, source: &Graph, node: NodeId, operands: &[ValueId]) -> Option<Values> {
        match source.op(node) {
            // A small constant has been read already, and is then compared by its bits.
            Op::Constant(constant) if constant.in_memory().is_none() => {
                let result = source.results(node)[0];
                let constant = match source.fact(result).tensor() {
                    Some(tensor) => tensor.clone().into(),
                    None => constant.clone(),
                };
                self.add_all(&Op::Constant(constant), &[])
            }
            op if op.bodies().is_empty() => self.add_all(op, operands),
            op => nested::copy(self, op, operands),
        }
    }

    /// Adds a node and offers it to the rules. Gives the values that stand for its results, or
    /// `None` if the operands do not suit the operator.
    pub fn add_all(&mut self, op: &Op, operands: &[ValueId]) -> Option<Values> {
        // Each reader of packed weights dequantizes them itself. Otherwise a cut between two
        // readers would have to send the floats.
        let unpacks = matches!(op, Op::Dequantize(layout) if layout.block > 0)
            && self.constant(operands[0]).is_some();
        if op.has_effect() || unpacks {
            let node = self.push(op, operands)?;
            return Some(self.results(node).into());
        }

        // If there is an equal node, reuse it, or what the rules made of it.
        let key = self.key(op, operands);
        let is_same = |&&node: &&NodeId| self.operands(node) == operands && self.op(node) == op;
        if let Some(bucket) = self.nodes_by_hash.get(&key)
            && let Some(&node) = bucket.iter().find(is_same)
        {
            let current =
                |&value: &ValueId| self.states[value.index()].replacement.unwrap_or(value);
            return Some(self.results(node).iter().map(current).collect());
        }
        let node = self.push(op, operands)?;
        let bucket = self.nodes_by_hash.entry(key).or_default();
        if bucket.len() < MAX_BUCKET_LENGTH {
            bucket.push(node);
        }

        let results: Values = self.results(node).into();
        if matches!(op, Op::Constant(_)) {
            return Some(results);
        }
        let Some(replacements) = self.deeper(|sweep| sweep.improve(op, operands, &results)) else {
            return Some(results);
        };
        for (result, &replacement) in results.iter().zip(&replacements) {
            self.states[result.index()].replacement = Some(replacement);
        }
        Some(replacements)
    }

    /// Does `work`, unless rules already nest too deep.
    pub fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        let result = if self.depth <= MAX_RULE_DEPTH {
            work(self)
        } else {
            None
        };
        self.depth -= 1;
        result
    }

    /// The values that the first rule to apply gives for the node's results.
    fn improve(&mut self, op: &Op, operands: &[ValueId], results: &[ValueId]) -> Option<Values> {
        let &[result] = results else {
            return fold::fold(self, op, operands, results);
        };
        let node = NodeView {
            op,
            operands,
            result,
        };
        let fusions = if self.phase == Phase::Fuse {
            FUSIONS
        } else {
            &[]
        };
        self.apply(BEFORE_FOLDING, &node)
            .or_else(|| fold::fold(self, op, operands, results))
            .or_else(|| self.apply(AFTER_FOLDING, &node))
            .or_else(|| self.apply(fusions, &node))
    }

    fn apply(&mut self, rules: &[Rule], node: &NodeView<'_>) -> Option<Values> {
        for rule in rules {
            if let Some(value) = rule(self, node)
                && value != node.result
            {
                return Some(smallvec![value]);
            }
        }
        None
    }

    fn push(&mut self, op: &Op, operands: &[ValueId]) -> Option<NodeId> {
        let node = self.builder.node(op.clone(), operands).ok()?;
        self.states
            .resize(self.values().len(), ValueState::default());
        Some(node)
    }

    fn key(&self, op: &Op, operands: &[ValueId]) -> u64 {
        const LARGEST_HASHED: usize = 1024;
        let mut hasher = self.nodes_by_hash.hasher().build_hasher();
        match op {
            Op::Constant(constant) => match constant.in_memory() {
                Some(tensor) if constant.byte_length() <= LARGEST_HASHED => {
                    (tensor.shape(), tensor.bytes()).hash(&mut hasher)
                }
                _ => constant.identity().hash(&mut hasher),
            },
            Op::Dims(dims) => dims.hash(&mut hasher),
            _ => (op.name(), operands).hash(&mut hasher),
        }
        hasher.finish()
    }

    /// How many nodes and outputs of the old graph read the values that became this one.
    pub fn reader_count(&self, value: ValueId) -> usize {
        self.states[value.index()].readers
    }

    /// As [`add_all`](Self::add_all), for an operator with one result.
    pub fn add(&mut self, op: Op, operands: &[ValueId]) -> Option<ValueId> {
        self.add_all(&op, operands)?.first().copied()
    }

    /// Adds a node like the one that gives `model`, under its name, on other operands.
    pub fn add_like(&mut self, model: ValueId, operands: &[ValueId]) -> Option<ValueId> {
        let model = self.producer(model)?;
        let result = self.add(self.op(model).clone(), operands)?;
        if let Some(node) = self.producer(result)
            && self.node_name(node).is_none()
            && let Some(name) = self.label(model).map(str::to_owned)
        {
            self.builder.name_node(node, &name);
        }
        Some(result)
    }

    pub fn add_constant(&mut self, constant: impl Into<Constant>) -> Option<ValueId> {
        self.add(Op::Constant(constant.into()), &[])
    }

    /// An `i64` vector; `None` if a size does not follow from the inputs.
    pub fn add_dims(&mut self, dims: &[Dim]) -> Option<ValueId> {
        match dims.iter().map(Dim::fixed).collect::<Option<Vec<i64>>>() {
            Some(fixed) => self.add_constant(Tensor::vector(fixed)),
            None => self.add(Op::Dims(Dims::vector(dims)), &[]),
        }
    }

    pub fn binary(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> Option<ValueId> {
        self.add(Op::Binary(op), &[a, b])
    }

    pub fn reshape(&mut self, x: ValueId, shape: &[Dim]) -> Option<ValueId> {
        self.with_shape(Op::Reshape { zero_copies: false }, x, shape)
    }

    pub fn expand(&mut self, x: ValueId, shape: &[Dim]) -> Option<ValueId> {
        self.with_shape(Op::Expand, x, shape)
    }

    fn with_shape(&mut self, op: Op, x: ValueId, shape: &[Dim]) -> Option<ValueId> {
        if self.fact(x).shape() == Some(shape) {
            return Some(x);
        }
        let shape = self.add_dims(shape)?;
        self.add(op, &[x, shape])
    }

    pub fn slice(
        &mut self,
        x: ValueId,
        axis: usize,
        [start, end, step]: [Dim; 3],
    ) -> Option<ValueId> {
        let [starts, ends, axes, steps] =
            [start, end, axis.into(), step].map(|bound| self.add_dims(&[bound]));
        self.add(Op::Slice, &[x, starts?, ends?, axes?, steps?])
    }
}
