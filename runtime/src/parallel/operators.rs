//! Single operators and sums. Each becomes a small graph, which stays loaded for the next call like
//! it.

use std::collections::VecDeque;
use std::sync::Arc;

use tindra_ir::op::BinaryOp;
use tindra_ir::{Builder, Dim, Graph, Op, Tensor, TensorType};

use super::program::{Loaded, output_types};
use super::{Operand, ParallelDevice, ParallelTensor};
use crate::sync::{Mutex, lock};
use crate::{Error, LoadOptions, Result};

/// The small graphs that stay loaded on one component.
const MOST_KEPT: usize = 64;

/// The most elements of a plain operand that may be compiled in.
const LONGEST_CONSTANT: usize = 64;

/// What decides a small graph.
#[derive(PartialEq)]
enum Recipe {
    Operator(Op, Vec<Known>),
    Sum(TensorType, usize),
}

#[derive(PartialEq)]
enum Known {
    Type(TensorType),
    Value(Tensor),
}

impl Recipe {
    fn graph(&self) -> tindra_ir::Result<Graph> {
        let mut builder = Builder::new();
        let results = match self {
            Self::Operator(op, operands) => {
                let add = |(index, known): (usize, &Known)| match known {
                    Known::Type(ty) => builder.input(&format!("operand {index}"), ty.clone()),
                    Known::Value(tensor) => builder.constant(tensor.clone()),
                };
                let operands: Vec<_> = operands
                    .iter()
                    .enumerate()
                    .map(add)
                    .collect::<tindra_ir::Result<_>>()?;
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

    fn gives_fixed_shapes(&self) -> bool {
        let is_fixed = |shape: &[Dim]| shape.iter().all(|dim| dim.size().is_some());
        let outputs = |graph: Graph| {
            graph
                .signature()
                .outputs()
                .iter()
                .all(|port| port.ty().shape().is_some_and(is_fixed))
        };
        self.graph().is_ok_and(outputs)
    }
}

/// One component's small graphs, the latest used first.
#[derive(Default)]
pub(super) struct Cache(Mutex<VecDeque<(Recipe, Arc<Loaded>)>>);

impl Cache {
    fn get(&self, recipe: &Recipe) -> Option<Arc<Loaded>> {
        let mut kept = lock(&self.0);
        let position = kept.iter().position(|(other, _)| other == recipe)?;
        let entry = kept.remove(position)?;
        let loaded = entry.1.clone();
        kept.push_front(entry);
        Some(loaded)
    }

    /// Unloads all but the latest, outside the lock.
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
        let short = |operand: &Operand| match operand {
            Operand::Plain(tensor) if tensor.len() <= LONGEST_CONSTANT => Some(tensor.clone()),
            _ => None,
        };
        let recipe = |component: usize, has_constants: bool| {
            let known = |operand: &Operand| match short(operand).filter(|_| has_constants) {
                Some(tensor) => Known::Value(tensor),
                None => Known::Type(operand.ty(component)),
            };
            Recipe::Operator(op.clone(), operands.iter().map(known).collect())
        };
        let has_constants = operands.iter().any(|operand| short(operand).is_some())
            && !matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Where)
            && !recipe(0, false).gives_fixed_shapes();
        let programs = self
            .components()
            .map(|component| self.loaded(component, recipe(component, has_constants)));
        let programs: Vec<_> = programs.collect::<Result<_>>()?;
        operands.retain(|operand| !has_constants || short(operand).is_none());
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
        let adder = self.loaded(0, Recipe::Sum(types[0].clone(), types.len()))?;
        let ty = output_types(&adder.signature, &types)?.remove(0);

        let call = self.call()?;
        let gather = |from| match from {
            0 => tensor.part(0),
            _ => call
                .send(from, 0, tensor.part(from))
                .unwrap_or_else(|| call.download(from, tensor.part(from))),
        };
        let terms = self.components().map(gather).collect();
        let total = call
            .run(0, adder, terms, self.queue.take_turns(1).remove(0))
            .remove(0);
        let mut on_host = None;
        let mut spread = |to| match to {
            0 => total.clone(),
            _ => call.send(0, to, total.clone()).unwrap_or_else(|| {
                call.upload(
                    to,
                    on_host
                        .get_or_insert_with(|| call.download(0, total.clone()))
                        .clone(),
                )
            }),
        };
        Ok(self.tensor(
            self.components()
                .map(|to| (ty.clone(), spread(to)))
                .collect(),
        ))
    }

    fn loaded(&self, component: usize, recipe: Recipe) -> Result<Arc<Loaded>> {
        let cache = &self.caches[component];
        if let Some(loaded) = cache.get(&recipe) {
            return Ok(loaded);
        }
        let compiled = self.compile_for(component, recipe.graph()?, &LoadOptions::new())?;
        let loaded = self.load(component, &compiled, None)?;
        lock(&cache.0).push_front((recipe, loaded.clone()));
        cache.truncate(MOST_KEPT);
        Ok(loaded)
    }
}
