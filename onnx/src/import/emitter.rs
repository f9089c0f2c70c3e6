//! The graph under construction. Its methods do not return errors: the first one is kept, the terms
//! made after it are void, and the walk asks for it after each node. That lets a lowering read like
//! its formula.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use tindra_ir::{
    Builder, Constant, DType, Fact, Graph, NodeId, Op, Tensor, TensorType, Type, ValueId,
};

use super::{Operand, Term};
use crate::ModelLimits;
use crate::error::{Error, Result};

pub struct Emitter {
    builder: RefCell<Builder>,
    error: RefCell<Option<Error>>,
    limits: ModelLimits,
    /// The nodes made so far, in this graph and in all others of the import, discarded attempts
    /// included.
    spent: Rc<Cell<usize>>,
    /// The constant `i64` vectors made so far, so that equal ones share a node.
    vectors: RefCell<HashMap<Vec<i64>, ValueId>>,
    /// Names inside a function recur with each call, so its nodes go by the call's name.
    is_within_call: Cell<bool>,
    is_nested: bool,
}

impl Emitter {
    pub fn new(limits: &ModelLimits) -> Self {
        Self {
            builder: RefCell::default(),
            error: RefCell::default(),
            limits: limits.clone(),
            spent: Rc::default(),
            vectors: RefCell::default(),
            is_within_call: Cell::new(false),
            is_nested: false,
        }
    }

    /// An empty graph that draws on the same budget.
    pub fn nested(&self) -> Self {
        Self {
            spent: self.spent.clone(),
            is_nested: true,
            ..Self::new(&self.limits)
        }
    }

    /// Counts nodes against the limit on the model's size.
    pub fn spend(&self, nodes: usize) -> Result<()> {
        self.spent.set(self.spent.get().saturating_add(nodes));
        self.limits.check_nodes(self.spent.get())
    }

    pub fn finish(self) -> Result<Graph> {
        self.check()?;
        Ok(self.builder.into_inner().finish()?)
    }

    /// The first error, if there was one.
    pub fn check(&self) -> Result<()> {
        self.error.borrow().clone().map_or(Ok(()), Err)
    }

    /// Records the error, unless there was an earlier one, and returns a void term.
    pub fn fail(&self, error: Error) -> Term<'_> {
        self.error.borrow_mut().get_or_insert(error);
        Term {
            emitter: self,
            id: None,
        }
    }

    /// Does one step of building, unless an earlier one has failed.
    fn attempt<T>(&self, work: impl FnOnce(&mut Builder) -> tindra_ir::Result<T>) -> Option<T> {
        if self.error.borrow().is_some() {
            return None;
        }
        let step = || -> Result<T> {
            self.spend(1)?;
            Ok(work(&mut self.builder.borrow_mut())?)
        };
        match step() {
            Ok(outcome) => Some(outcome),
            Err(error) => {
                self.fail(error);
                None
            }
        }
    }

    fn existing(&self, id: ValueId) -> Term<'_> {
        Term {
            emitter: self,
            id: Some(id),
        }
    }

    fn term(&self, work: impl FnOnce(&mut Builder) -> tindra_ir::Result<ValueId>) -> Term<'_> {
        Term {
            emitter: self,
            id: self.attempt(work),
        }
    }

    pub fn input(&self, name: &str, ty: Type) -> Term<'_> {
        self.term(|builder| builder.input(name, ty))
    }

    pub fn input_count(&self) -> usize {
        self.builder.borrow().graph().inputs().len()
    }

    /// The input that was added last.
    pub fn last_input(&self) -> Option<Term<'_>> {
        let last = *self.builder.borrow().graph().inputs().last()?;
        Some(self.existing(last))
    }

    pub fn folded_input(&self, name: &str) {
        self.builder.borrow_mut().folded_input(name);
    }

    pub fn output(&self, name: &str, value: Term<'_>) {
        if let Some(id) = value.id {
            self.attempt(|builder| builder.output(name, id));
        }
    }

    /// Adds a node and gives all its results; none after an error.
    pub fn node(&self, op: Op, operands: &[Term<'_>]) -> Vec<Term<'_>> {
        let operands: Vec<ValueId> = operands.iter().filter_map(|operand| operand.id).collect();
        let results = self.attempt(|builder| {
            let node = builder.node(op, &operands)?;
            Ok(builder.graph().results(node).to_vec())
        });
        let results = results.unwrap_or_default();
        results.into_iter().map(|id| self.existing(id)).collect()
    }

    /// Adds a node with one result.
    pub fn apply(&self, op: Op, operands: &[Term<'_>]) -> Term<'_> {
        let operands: Vec<ValueId> = operands.iter().filter_map(|operand| operand.id).collect();
        self.term(|builder| builder.add(op, &operands))
    }

    pub fn constant(&self, constant: impl Into<Constant>) -> Term<'_> {
        self.apply(Op::Constant(constant.into()), &[])
    }

    pub fn named_constant(&self, name: &str, constant: Constant) -> Term<'_> {
        let start = self.position();
        let term = self.constant(constant);
        self.name_value(start, term, name);
        term
    }

    /// A number of any type, of rank 0.
    pub fn number(&self, dtype: DType, value: f64) -> Term<'_> {
        match dtype {
            // Only zero is asked of any type, as padding.
            DType::String => self.term(|builder| builder.constant(Tensor::zeros(dtype, &[])?)),
            DType::I32 => self.constant(Tensor::scalar(value as i32)),
            DType::Bool => self.constant(Tensor::scalar(value != 0.0)),
            DType::U8 => self.constant(Tensor::scalar(value as u8)),
            DType::I8 => self.constant(Tensor::scalar(value as i8)),
            _ => self.term(|builder| builder.scalar(dtype, value)),
        }
    }

    /// A constant `i64` vector.
    pub fn vector(&self, values: &[i64]) -> Term<'_> {
        if let Some(&id) = self.vectors.borrow().get(values) {
            return self.existing(id);
        }
        let term = self.constant(Tensor::vector(values.to_vec()));
        if let Some(id) = term.id {
            self.vectors.borrow_mut().insert(values.to_vec(), id);
        }
        term
    }

    /// One `i64` vector from numbers, scalars and vectors; see [`list`](super::list).
    pub fn join<'a>(&'a self, pieces: &[&dyn Operand<'a>]) -> Term<'a> {
        let all_known: Option<Vec<_>> = pieces.iter().map(|piece| piece.ints()).collect();
        if let Some(known) = all_known {
            return self.vector(&known.concat());
        }
        let as_vector = |piece: &&dyn Operand<'a>| {
            if let Some(known) = piece.ints() {
                return self.vector(&known);
            }
            let term = piece.term(self, DType::I64).cast(DType::I64);
            if term.rank() == Some(1) {
                return term;
            }
            term.apply(Op::Reshape { zero_copies: false }, &[self.vector(&[-1])])
        };
        let vectors: Vec<_> = pieces.iter().map(as_vector).collect();
        self.concat(&vectors, 0)
    }

    pub fn concat<'a>(&'a self, parts: &[Term<'a>], axis: i64) -> Term<'a> {
        if let [only] = parts {
            *only
        } else {
            self.apply(Op::Concat { axis }, parts)
        }
    }

    pub(super) fn fact(&self, id: Option<ValueId>) -> Fact {
        match id {
            Some(id) => self.builder.borrow().fact(id).clone(),
            // The import has failed, so any answer will do.
            None => TensorType::unranked(DType::F32).into(),
        }
    }

    pub(super) fn constant_of(&self, id: ValueId) -> Option<Constant> {
        self.builder.borrow().graph().constant(id).cloned()
    }

    pub(super) fn constant_behind(&self, mut id: ValueId) -> Option<Constant> {
        let builder = self.builder.borrow();
        let graph = builder.graph();
        while let Some((op, &[x, ..])) = graph.definition(id)
            && (op.only_reshapes() || *op == Op::Identity)
        {
            id = x;
        }
        graph.constant(id).cloned()
    }

    /// The number of nodes so far.
    pub fn position(&self) -> usize {
        self.builder.borrow().graph().nodes().len()
    }

    pub fn within_call<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = self.is_within_call.replace(true);
        let outcome = work();
        self.is_within_call.set(outer);
        outcome
    }

    /// Makes sure that an ONNX node's result is a value of its own, by copying it if it existed
    /// before IR node `start`, or if `taken` shows that it is another output too.
    ///
    /// Thus even an ONNX node that computes nothing leaves an IR node with its name, to which a
    /// partitions file can refer. The rewrites remove the copies again.
    pub fn distinct<'a>(
        &'a self,
        start: usize,
        result: Term<'a>,
        taken: &mut HashSet<ValueId>,
    ) -> Term<'a> {
        let Some(id) = result.id else {
            return result;
        };
        // Only the nodes of the main graph can be referred to by name.
        if self.is_nested || self.is_within_call.get() {
            return result;
        }
        if self.is_new(start, id) && taken.insert(id) {
            return result;
        }
        match result.constant() {
            Some(constant) => self.constant(constant),
            None => result.apply(Op::Identity, &[]),
        }
    }

    fn is_new(&self, start: usize, value: ValueId) -> bool {
        self.builder
            .borrow()
            .graph()
            .producer(value)
            .is_some_and(|node| node.index() >= start)
    }

    /// Gives the nodes from `start` on the name of the ONNX node that they came from. If it has
    /// none, they go by its label, which a single node already does through its result. Constants
    /// count only if there is nothing else.
    pub fn name_nodes(&self, start: usize, name: &str, label: &str) {
        if self.is_within_call.get() {
            return;
        }
        let mut builder = self.builder.borrow_mut();
        let graph = builder.graph();
        let is_new = |node: &NodeId| node.index() >= start;
        let computes = |node: &NodeId| !matches!(graph.op(*node), Op::Constant(_));
        let (computing, constants): (Vec<_>, Vec<_>) =
            graph.nodes().rev().take_while(is_new).partition(computes);
        let nodes = if computing.is_empty() {
            constants
        } else {
            computing
        };
        if !name.is_empty() || nodes.len() > 1 {
            for node in nodes {
                builder.name_node(node, label);
            }
        }
    }

    /// Names a value, unless it was there before node `start` and so keeps its own name.
    pub fn name_value(&self, start: usize, value: Term<'_>, name: &str) {
        let Some(id) = value.id else {
            return;
        };
        if self.is_new(start, id) && !self.is_within_call.get() {
            self.builder.borrow_mut().name_value(id, name);
        }
    }
}
