//! One copy of a graph through the rules. Equal nodes are made once, which also ends any cycle of
//! rules: a rule that asks for the node it was offered gets that node back.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;

use smallvec::{SmallVec, smallvec};

use super::fold::{self, Folder};
use super::{AFTER_FOLDING, BEFORE_FOLDING, FUSIONS, Rule, Stage, nested};
use crate::graph::Copies;
use crate::op::{BinaryOp, Dims};
use crate::{Builder, Constant, Dim, Graph, NodeId, Op, Tensor, ValueId};

/// How deep rules may call one another.
const DEEPEST: usize = 16;
/// How many nodes that differ only in their attributes are remembered.
const MOST_ALIKE: usize = 16;

pub type Values = SmallVec<[ValueId; 2]>;

/// A node with one result, as a rule sees it.
pub struct Node<'a> {
    pub op: &'a Op,
    pub operands: &'a [ValueId],
    pub result: ValueId,
}

#[derive(Clone, Copy, Default)]
struct Notes {
    replacement: Option<ValueId>,
    readers: usize,
}

pub struct Sweep<'a, 'e> {
    pub stage: Stage,
    pub folder: &'a mut Folder<'e>,
    builder: Builder,
    made: HashMap<u64, SmallVec<[NodeId; 2]>>,
    notes: Vec<Notes>,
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
        stage: Stage,
        folder: &'a mut Folder<'e>,
        copy: impl FnMut(&mut Self, &Graph, NodeId, &[ValueId]) -> Option<Values>,
    ) -> Option<Graph> {
        let (mut copies, builder) = Copies::start(source, Dim::clone).ok()?;
        let made = HashMap::with_capacity(source.nodes().len());
        let notes = vec![Notes::default(); source.inputs().len()];
        let mut sweep = Self {
            stage,
            folder,
            builder,
            made,
            notes,
            depth: 0,
        };
        sweep.copy_nodes(source, &mut copies, copy)?;
        copies.finish(source, sweep.builder).ok()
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
                self.notes[new.index()].readers +=
                    source.readers(old).len() + usize::from(source.is_output(old));
                self.builder.inherit_value_name(new, source, old);
            }
            if let Some(heir) = results.first().and_then(|&first| self.producer(first)) {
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
                let visible = source.fact(source.results(node)[0]).tensor();
                self.add_all(
                    &Op::Constant(visible.map_or(constant.clone(), |tensor| tensor.clone().into())),
                    &[],
                )
            }
            op if op.bodies().is_empty() => self.add_all(op, operands),
            op => nested::copy(self, op, operands),
        }
    }

    /// The values that stand for the results of such a node; `None` if the operands do not suit it.
    pub fn add_all(&mut self, op: &Op, operands: &[ValueId]) -> Option<Values> {
        if op.has_effect() {
            let node = self.push(op, operands)?;
            return Some(self.results(node).into());
        }
        let key = self.key(op, operands);
        let is_same = |&&node: &&NodeId| self.operands(node) == operands && self.op(node) == op;
        if let Some(&node) = self
            .made
            .get(&key)
            .and_then(|alike| alike.iter().find(is_same))
        {
            let current = |&value: &ValueId| self.notes[value.index()].replacement.unwrap_or(value);
            return Some(self.results(node).iter().map(current).collect());
        }
        let node = self.push(op, operands)?;
        let alike = self.made.entry(key).or_default();
        if alike.len() < MOST_ALIKE {
            alike.push(node);
        }

        let own: Values = self.results(node).into();
        let is_leaf = matches!(op, Op::Constant(_));
        let better = if is_leaf {
            None
        } else {
            self.deeper(|sweep| sweep.improve(op, operands, &own))
        };
        for (own, &better) in own.iter().zip(better.iter().flatten()) {
            self.notes[own.index()].replacement = Some(better);
        }
        Some(better.unwrap_or(own))
    }

    /// Does `work`, unless rules already nest too deep.
    pub fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        let result = if self.depth <= DEEPEST {
            work(self)
        } else {
            None
        };
        self.depth -= 1;
        result
    }

    fn improve(&mut self, op: &Op, operands: &[ValueId], results: &[ValueId]) -> Option<Values> {
        let &[result] = results else {
            return fold::fold(self, op, operands, results);
        };
        let node = Node {
            op,
            operands,
            result,
        };
        let fusions = if self.stage == Stage::Fuse {
            FUSIONS
        } else {
            &[]
        };
        self.apply(BEFORE_FOLDING, &node)
            .or_else(|| fold::fold(self, op, operands, results))
            .or_else(|| self.apply(AFTER_FOLDING, &node))
            .or_else(|| self.apply(fusions, &node))
    }

    fn apply(&mut self, rules: &[Rule], node: &Node<'_>) -> Option<Values> {
        rules
            .iter()
            .find_map(|rule| rule(self, node).filter(|&value| value != node.result))
            .map(|value| smallvec![value])
    }

    fn push(&mut self, op: &Op, operands: &[ValueId]) -> Option<NodeId> {
        let node = self.builder.node(op.clone(), operands).ok()?;
        self.notes.resize(self.values().len(), Notes::default());
        Some(node)
    }

    fn key(&self, op: &Op, operands: &[ValueId]) -> u64 {
        const LARGEST_HASHED: usize = 1024;
        let mut hasher = self.made.hasher().build_hasher();
        match op {
            Op::Constant(constant) => match constant
                .in_memory()
                .filter(|_| constant.byte_length() <= LARGEST_HASHED)
            {
                Some(tensor) => (tensor.shape(), tensor.bytes()).hash(&mut hasher),
                None => constant.identity().hash(&mut hasher),
            },
            Op::Dims(dims) => dims.hash(&mut hasher),
            _ => (op.name(), operands).hash(&mut hasher),
        }
        hasher.finish()
    }

    /// How many nodes and outputs of the old graph read the values that became this one.
    pub fn reader_count(&self, value: ValueId) -> usize {
        self.notes[value.index()].readers
    }

    pub fn add(&mut self, op: Op, operands: &[ValueId]) -> Option<ValueId> {
        self.add_all(&op, operands)?.first().copied()
    }

    /// Adds a node like the one that gives `model`, under its name, on other operands.
    pub fn redo(&mut self, model: ValueId, operands: &[ValueId]) -> Option<ValueId> {
        let model = self.producer(model)?;
        let result = self.add(self.op(model).clone(), operands)?;
        let unnamed = self
            .producer(result)
            .filter(|&node| self.node_name(node).is_none());
        if let (Some(node), Some(name)) = (unnamed, self.label(model).map(str::to_owned)) {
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
        let bounds = [start, end, axis.into(), step].map(|bound| self.add_dims(&[bound]));
        self.add(
            Op::Slice,
            &[x, bounds[0]?, bounds[1]?, bounds[2]?, bounds[3]?],
        )
    }
}
