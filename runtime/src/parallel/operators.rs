//! Single operators and sums. Each becomes a small graph, which stays loaded for the next call like
//! it.

use std::collections::VecDeque;
use std::sync::Arc;

use tindra_ir::op::BinaryOp;
use tindra_ir::{Builder, Dim, Graph, Op, Tensor, TensorType};

use super::program::{ComponentProgram, output_types};
use super::{Operand, ParallelDevice, ParallelTensor};
use crate::sync::{Mutex, lock};
use crate::{Error, LoadOptions, Result};

/// The small graphs that stay loaded on one component.
const MAX_CACHED_GRAPHS: usize = 64;

/// The most elements of a plain operand that may be compiled in.
const MAX_CONSTANT_LEN: usize = 64;

/// Everything that determines a small graph, and so its key in the cache.
#[derive(PartialEq)]
enum GraphKey {
    Operator(Op, Vec<OperandSpec>),
    /// The sum of this many terms of one type.
    Sum(TensorType, usize),
}

/// What a graph knows of an operand: its type if it is an input, or its value if it is compiled in.
#[derive(PartialEq)]
enum OperandSpec {
    Type(TensorType),
    Value(Tensor),
}

impl GraphKey {
    /// Builds the graph.
    fn graph(&self) -> tindra_ir::Result<Graph> {
        let mut builder = Builder::new();
        let results = match self {
            Self::Operator(op, specs) => {
                let mut operands = Vec::with_capacity(specs.len());
                for (index, spec) in specs.iter().enumerate() {
                    operands.push(match spec {
                        OperandSpec::Type(ty) => {
                            builder.input(&format!("operand {index}"), ty.clone())?
                        }
                        OperandSpec::Value(tensor) => builder.constant(tensor.clone())?,
                    });
                }
                let node = builder
                    .node(op.clone(), &operands)
                    .map_err(|error| error.at(op.name()))?;
                builder.graph().results(node).to_vec()
            }
            Self::Sum(ty, terms) => {
                // The other terms take the first one's symbols, so that they must have its shape
                // and do not broadcast.
                let mut sum = builder.input("component 0", ty.clone())?;
                let ty = builder.fact(sum).ty().clone();
                for component in 1..*terms {
                    let term = builder.input(&format!("component {component}"), ty.clone())?;
                    sum = builder.binary(BinaryOp::Add, sum, term)?;
                }
                vec![sum]
            }
        };
        for (index, result) in results.into_iter().enumerate() {
            builder.output(&format!("result {index}"), result)?;
        }
        builder.finish()
    }

    /// Whether the graph is valid, and every size of every result is known without running it.
    fn gives_fixed_shapes(&self) -> bool {
        let Ok(graph) = self.graph() else {
            return false;
        };
        let is_fixed = |shape: &[Dim]| shape.iter().all(|dim| dim.size().is_some());
        let outputs = graph.signature().outputs();
        outputs
            .iter()
            .all(|port| port.ty().shape().is_some_and(is_fixed))
    }
}

/// One component's small graphs, the latest used first.
#[derive(Default)]
pub(super) struct OperatorCache(Mutex<VecDeque<(GraphKey, Arc<ComponentProgram>)>>);

impl OperatorCache {
    /// Finds a graph, and marks it as the latest used.
    fn get(&self, key: &GraphKey) -> Option<Arc<ComponentProgram>> {
        let mut kept = lock(&self.0);
        let position = kept.iter().position(|(other, _)| other == key)?;
        let entry = kept.remove(position)?;
        let loaded = entry.1.clone();
        kept.push_front(entry);
        Some(loaded)
    }

    /// Unloads all but the `length` graphs that were used last. That happens outside the lock.
    pub(super) fn truncate(&self, length: usize) {
        let mut kept = lock(&self.0);
        let length = length.min(kept.len());
        let unloaded = kept.split_off(length);
        drop(kept);
        drop(unloaded);
    }
}

impl ParallelDevice {
    /// Queues an operator on every component, and gives its results. Plain operands are broadcast.
    ///
    /// The first call with an operator and operand types waits while that is compiled and loaded.
    /// Where the results' shapes depend on short plain operands, such as a `Reshape`'s sizes, those
    /// are compiled in.
    pub fn apply(
        &self,
        op: Op,
        operands: impl IntoIterator<Item = impl Into<Operand>>,
    ) -> Result<Vec<ParallelTensor>> {
        let mut operands = self.operands(operands)?;
        let key = |component: usize, with_constants: bool| {
            let spec = |operand: &Operand| match as_short_constant(operand) {
                Some(tensor) if with_constants => OperandSpec::Value(tensor.clone()),
                _ => OperandSpec::Type(operand.ty(component)),
            };
            GraphKey::Operator(op.clone(), operands.iter().map(spec).collect())
        };

        // Each new constant needs a new graph, so compile them in only if the shapes need that.
        let has_short_operand = operands
            .iter()
            .any(|operand| as_short_constant(operand).is_some());
        let is_element_wise = matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Where);
        let with_constants =
            has_short_operand && !is_element_wise && !key(0, false).gives_fixed_shapes();

        let mut programs = Vec::with_capacity(self.components().len());
        for component in self.components() {
            programs.push(self.cached_program(component, key(component, with_constants))?);
        }
        if with_constants {
            operands.retain(|operand| as_short_constant(operand).is_none());
        }
        self.run(&programs, &operands)
    }

    /// [Applies](Self::apply) an element-wise operator.
    pub fn binary(
        &self,
        op: BinaryOp,
        a: impl Into<Operand>,
        b: impl Into<Operand>,
    ) -> Result<ParallelTensor> {
        Ok(self.apply(Op::Binary(op), [a.into(), b.into()])?.remove(0))
    }

    /// Adds up components of one shape, and gives every component the same total.
    ///
    /// They are added in order on the first device. Terms and total travel directly between devices
    /// that reach each other, and otherwise through the host.
    pub fn sum(&self, tensor: &ParallelTensor) -> Result<ParallelTensor> {
        self.check_owns(tensor)?;
        let types: Vec<_> = tensor.types().cloned().collect();
        if types.len() == 1 {
            return Ok(tensor.clone());
        }
        let differ = |a: &TensorType, b: &TensorType| {
            a.fixed_shape()
                .zip(b.fixed_shape())
                .is_some_and(|(a, b)| a != b)
        };
        if types
            .iter()
            .any(|ty| ty.shape().is_none() || differ(ty, &types[0]))
        {
            return Err(Error::invalid(format!(
                "a sum needs components of one shape and known rank, not {tensor:?}"
            )));
        }
        let adder = self.cached_program(0, GraphKey::Sum(types[0].clone(), types.len()))?;
        let ty = output_types(&adder.signature, &types)?.remove(0);

        let call = self.call()?;

        // Gather the terms on the first device. A run takes operands from host memory too.
        let mut terms = Vec::with_capacity(types.len());
        terms.push(tensor.future(0));
        for from in self.components().skip(1) {
            let sent = call.send(from, 0, tensor.future(from));
            terms.push(sent.unwrap_or_else(|| call.download(from, tensor.future(from))));
        }

        let turn = self.queue.take_turns(1).remove(0);
        let total = call.run(0, adder, terms, turn).remove(0);

        // Spread the total. The devices that the first does not reach share one download.
        let mut components = Vec::with_capacity(types.len());
        components.push((ty.clone(), total.clone()));
        let mut on_host = None;
        for to in self.components().skip(1) {
            let copy = call.send(0, to, total.clone()).unwrap_or_else(|| {
                let on_host = on_host.get_or_insert_with(|| call.download(0, total.clone()));
                call.upload(to, on_host.clone())
            });
            components.push((ty.clone(), copy));
        }
        Ok(self.tensor(components))
    }

    /// A small graph on one component: from its cache, or else compiled and loaded now.
    fn cached_program(&self, component: usize, key: GraphKey) -> Result<Arc<ComponentProgram>> {
        let cache = &self.caches[component];
        if let Some(loaded) = cache.get(&key) {
            return Ok(loaded);
        }
        let compiled = self.compile_for(component, key.graph()?, &LoadOptions::new())?;
        let loaded = self.load(component, &compiled, None)?;
        lock(&cache.0).push_front((key, loaded.clone()));
        cache.truncate(MAX_CACHED_GRAPHS);
        Ok(loaded)
    }
}

/// The operand's tensor, if it is plain and short enough to be compiled in.
fn as_short_constant(operand: &Operand) -> Option<&Tensor> {
    match operand {
        Operand::Plain(tensor) if tensor.len() <= MAX_CONSTANT_LEN => Some(tensor),
        _ => None,
    }
}
