//! Compiles the nodes that run between segments.

use std::sync::Arc;

use tindra_backend::{Result, Step};
use tindra_ir::op::CacheOp;
use tindra_ir::{Graph, NodeId, Op, ValueId};

use super::sensitivity::{self, Sensitivity};
use super::stages::{NodeStage, is_plain_type};
use super::template::Specializing;
use super::{Compiler, Settings, compile_graph};
use crate::kernels::attention::cached;
use crate::kernels::direct;
use crate::program::{Boundary, CpuProgram, Work};

/// The most operators that a step's name lists.
const LONGEST_NAME: usize = 6;

impl Compiler<'_> {
    /// Compiles a node that runs alone.
    pub(super) fn boundary(&mut self, node: NodeId) -> Result<Boundary> {
        let graph = self.graph;
        let op = graph.op(node);
        let results = graph.results(node);
        let mut operands = graph.operands(node).to_vec();
        let mut values = operands.iter().chain(results);
        let is_plain = op.takes_only_tensors() && values.all(|&x| is_plain_type(graph.fact(x)));

        // These hand on tensors, or copy them whole, so the interpreter's code is as fast as any.
        let only_moves = op.only_reshapes()
            || matches!(
                op,
                Op::Sequence(_)
                    | Op::Optional(_)
                    | Op::Map(_)
                    | Op::Cache(CacheOp::Read | CacheOp::Write)
            );
        let mut is_fallback = false;
        let work = if !op.bodies().is_empty() {
            self.control(node)?
        } else if only_moves {
            Work::Interpreted(op.clone())
        } else if (is_plain && direct::supports(graph, node)) || cached::supports(graph, node) {
            Work::Direct(op.clone())
        } else if is_plain && self.settings.deferrals_left > 0 && !direct::decides_by_data(op) {
            let (template, taken) = self.template(&[node], results, Specializing::by_sizes(op))?;
            operands = taken;
            Work::Deferred(Box::new(template))
        } else {
            is_fallback = true;
            Work::Interpreted(op.clone())
        };
        let label = graph.label(node).unwrap_or_default();
        let step = Step::new(op.name(), label).with_fallback(is_fallback);
        self.finish_boundary(&[node], work, step, &operands, results)
    }

    /// Compiles the nodes of one level that read a tensor of unknown rank.
    pub(super) fn unranked(&mut self, nodes: &[NodeId], level: usize) -> Result<Boundary> {
        let graph = self.graph;
        // A result is wanted outside if something there reads it, or learns a size from it.
        let mut results = Vec::new();
        for &node in nodes {
            for &result in graph.results(node) {
                let is_outside =
                    |&reader: &NodeId| self.stages.of(reader) != NodeStage::Unranked(level);
                if graph.is_output(result)
                    || graph.readers(result).iter().any(is_outside)
                    || self.stages.decides_size(node)
                {
                    results.push(result);
                }
            }
        }
        let (template, operands) = self.template(nodes, &results, Specializing::Ranks)?;

        let mut names: Vec<&str> = nodes.iter().map(|&node| graph.op(node).name()).collect();
        if names.len() > LONGEST_NAME {
            names.splice(LONGEST_NAME - 1.., ["…"]);
        }
        let step = Step::new(&names.join(","), graph.label(nodes[0]).unwrap_or_default());
        let work = Work::Deferred(Box::new(template));
        self.finish_boundary(nodes, work, step, &operands, &results)
    }

    fn finish_boundary(
        &mut self,
        nodes: &[NodeId],
        work: Work,
        step: Step,
        operands: &[ValueId],
        results: &[ValueId],
    ) -> Result<Boundary> {
        let graph = self.graph;
        let operands = self.sources(operands)?;
        let results = results
            .iter()
            .map(|&result| (self.register(result), graph.fact(result).ty().clone()))
            .collect();
        for &node in nodes {
            self.constants.release_operands(graph, node);
        }
        Ok(Boundary {
            work,
            operands,
            results,
            step,
        })
    }

    fn control(&mut self, node: NodeId) -> Result<Work> {
        let mut op = self.graph.op(node).clone();
        let results = self.graph.results(node).iter();
        let mut outputs = results.fold(Sensitivity::None, |most, &x| most.max(self.sensitivity(x)));
        // What one iteration gives, the next reads.
        if let Op::Loop { body, .. } = &op {
            outputs = outputs.max(sensitivity::greatest_in(body));
        }

        let mut bodies = Vec::new();
        for body in op.bodies_mut() {
            bodies.push(Arc::new(self.compile_body(body, outputs)?));
            // The operator needs only the body's signature from now on.
            *body = without_constants(body).into();
        }
        Ok(Work::Control(op, bodies))
    }

    /// Compiles a nested graph to a program of its own, whose constants count toward this one's.
    fn compile_body(&mut self, body: &Graph, outputs: Sensitivity) -> Result<CpuProgram> {
        let cache = std::mem::take(&mut self.constants.body_cache);
        let settings = Settings {
            outputs,
            ..self.settings
        };
        let (program, cache) = compile_graph(body.clone(), settings, self.options, Some(cache))?;
        self.constants.body_cache = cache;
        self.constants.bytes_outside_store += program.constant_bytes;
        Ok(program)
    }
}

/// A copy of a graph that does not keep its constants' data alive.
fn without_constants(graph: &Graph) -> Graph {
    let mut copy = graph.clone();
    for value in copy.values() {
        drop(copy.take_constant(value));
    }
    copy
}
