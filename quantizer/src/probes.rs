//! Attaches a probe to each float tensor of a copy of a graph.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use tindra_ir::op::Probe;
use tindra_ir::{Graph, Op, Result, Tensor, ValueId};

use crate::Statistics;
use crate::copier::Copier;
use crate::scope::GraphScope;

/// The statistics that probes fill in while a graph runs.
pub struct Probes {
    bins: usize,
    tensors: Vec<(String, Arc<Mutex<Statistics>>)>,
}

impl Probes {
    pub fn new(bins: usize) -> Self {
        Self {
            bins,
            tensors: Vec::new(),
        }
    }

    /// A copy of the scope's graph, bodies included, with the probes.
    pub fn attach(&mut self, scope: &GraphScope) -> Result<Graph> {
        let graph = &scope.graph;
        let mut copier = Copier::new(graph)?;
        self.watch(scope, graph.inputs(), &mut copier)?;
        for node in copier.nodes() {
            copier.copy_with_bodies(node, |index, _| self.attach(&scope.bodies[&node][index]))?;
            self.watch(scope, graph.results(node), &mut copier)?;
        }
        copier.finish()
    }

    /// Adds a probe to each of `values` that a profile covers.
    fn watch(
        &mut self,
        scope: &GraphScope,
        values: &[ValueId],
        copier: &mut Copier<'_>,
    ) -> Result<()> {
        for &value in values {
            let Some(key) = scope.key(value) else {
                continue;
            };
            let statistics = Arc::new(Mutex::new(Statistics::with_bins(self.bins)));
            self.tensors.push((key.to_owned(), statistics.clone()));
            let probe = Probe::new(move |tensor: &Tensor| {
                let mut statistics = statistics.lock().unwrap_or_else(PoisonError::into_inner);
                match tensor.as_slice() {
                    Ok(elements) => statistics.observe(elements),
                    Err(_) => {
                        // It holds floats of another width.
                        let wide = tensor.to_floats().unwrap_or_default();
                        let elements: Vec<f32> = wide.into_iter().map(|x| x as f32).collect();
                        statistics.observe(&elements);
                    }
                }
            });
            let watched = copier.value(value)?;
            copier.builder.node(Op::Probe(probe), &[watched])?;
        }
        Ok(())
    }

    /// What they have seen.
    pub fn collect(self) -> BTreeMap<String, Statistics> {
        let seen = |statistics: &Mutex<Statistics>| {
            std::mem::take(&mut *statistics.lock().unwrap_or_else(PoisonError::into_inner))
        };
        self.tensors
            .into_iter()
            .map(|(name, statistics)| (name, seen(&statistics)))
            .collect()
    }
}
