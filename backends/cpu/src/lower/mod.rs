//! Lowering: from a graph to a program.
//!
//! 1. [`stages`] cuts the graph into *segments*, whose sizes are all known before they start, and
//!    the *boundaries* between them. Most models are one segment.
//! 2. [`fusion`] chooses the nodes that share a step.
//! 3. [`segment`] goes through a segment's nodes. It gives each value a [`view`] of a buffer, and
//!    emits a *step* (one call of a kernel) for each node or fused group that computes something.
//!    The `lower_…` functions for the operators lie in the other modules.
//! 4. [`draft`] collects those buffers and steps, orders them, and makes the tables that a request
//!    runs from.
//!
//! An *order* is a list of a tensor's axes, from the outermost in memory to the innermost. So
//! `[0, 1, 2, 3]` is row-major, and `[0, 2, 3, 1]` is an image with its channels last.

mod attention;
mod chain;
mod constants;
mod conv;
mod conv_transpose;
mod draft;
mod elementwise;
mod fusion;
mod gather;
mod gemm;
mod group_norm;
mod int8;
mod layout;
mod movement;
mod pad;
mod pool;
mod quantization;
mod recurrent;
mod resize;
mod rows;
mod segment;
mod stages;
mod view;

use std::collections::HashMap;
use std::sync::Arc;

use constants::{ConstantCache, Constants};
pub use conv::suits_winograd;
use fusion::Fusion;
use segment::Lowering;
use stages::{NodeStage, Stages};
use tindra_backend::{CompileOptions, Result, Step};
use tindra_ir::{Graph, NodeId, Op, Value, ValueId};

use crate::program::{Boundary, CpuProgram, Source, Stage};
use crate::simd::Isa;

/// What the segments of one program share while they are compiled.
struct Compiler<'a> {
    graph: &'a Graph,
    stages: &'a Stages,
    options: &'a CompileOptions<'a>,
    constants: Constants<'a>,
    isa: Isa,
    /// The *register* of each value that passes between stages as a tensor: its index in the list
    /// of values that a running program keeps. The graph's inputs have the first registers.
    registers: HashMap<ValueId, usize>,
}

/// Compiles a graph. With `only_counts`, no weights are packed, and the program serves only to
/// report its memory.
pub fn compile(
    graph: Graph,
    isa: Isa,
    options: &CompileOptions<'_>,
    only_counts: bool,
) -> Result<CpuProgram> {
    let (program, _) = compile_graph(graph, isa, options, only_counts, None)?;
    Ok(program)
}

/// Compiles a model's graph, or the body of an operator such as `If`.
///
/// Bodies share their weights through one cache. A body is given that as `body_cache`, and returns
/// it with its own weights added.
fn compile_graph(
    mut graph: Graph,
    isa: Isa,
    options: &CompileOptions<'_>,
    only_counts: bool,
    body_cache: Option<ConstantCache<usize>>,
) -> Result<(CpuProgram, ConstantCache<usize>)> {
    let stages = Stages::new(&graph, options.sizes(), options.optimize());
    let mut constants = Constants::take_from(&mut graph, &stages, isa, options, only_counts);
    if let Some(body_cache) = body_cache {
        constants = constants.of_body(body_cache);
    }
    let mut registers = HashMap::new();
    for (register, &input) in graph.inputs().iter().enumerate() {
        registers.insert(input, register);
    }
    let mut compiler = Compiler {
        graph: &graph,
        stages: &stages,
        options,
        constants,
        isa,
        registers,
    };
    let fusion = if options.optimize() {
        Fusion::choose(&mut compiler)?
    } else {
        Fusion::default()
    };

    // Each level runs its segment, and then its boundaries.
    let mut sequence = Vec::new();
    for (index, level) in stages.levels.iter().enumerate() {
        if !level.segment.is_empty() {
            let segment = Lowering::new(&mut compiler, index).lower_all(&level.segment, &fusion)?;
            sequence.push(Stage::Segment(Box::new(segment)));
        }
        for &node in &level.boundaries {
            let boundary = compiler.boundary(node)?;
            sequence.push(Stage::Boundary(Box::new(boundary)));
        }
    }

    let outputs = compiler.sources(graph.outputs())?;
    let program = CpuProgram::new(
        graph.signature().clone(),
        sequence,
        outputs,
        compiler.registers.len(),
        compiler.constants.total_bytes(),
        isa,
        options,
    );
    Ok((program, compiler.constants.body_cache))
}

impl Compiler<'_> {
    /// The register of a value, which gets the next free one if it has none yet.
    fn register(&mut self, value: ValueId) -> usize {
        let next = self.registers.len();
        *self.registers.entry(value).or_insert(next)
    }

    /// Where a boundary or an output finds a value while the program runs.
    fn source(&mut self, value: ValueId) -> Result<Source> {
        if let Some(producer) = self.graph.producer(value) {
            if let Op::Dims(dims) = self.graph.op(producer) {
                return Ok(Source::Dims(dims.clone()));
            }
            if self.stages.of(producer) == NodeStage::Anywhere {
                let tensor = self.constants.tensor(self.graph, value)?;
                return Ok(Source::Constant(Value::from(tensor)));
            }
        }
        Ok(Source::Register(self.register(value)))
    }

    fn sources(&mut self, values: &[ValueId]) -> Result<Vec<Source>> {
        values.iter().map(|&value| self.source(value)).collect()
    }

    /// Compiles a node that runs alone, between segments.
    fn boundary(&mut self, node: NodeId) -> Result<Boundary> {
        let graph = self.graph;
        let mut op = graph.op(node).clone();
        let mut bodies = Vec::new();
        for body in op.bodies_mut() {
            bodies.push(Arc::new(self.compile_body(body)?));
            // The operator needs only the body's signature from now on.
            *body = without_constants(body).into();
        }

        // Without bodies, all of the work is the interpreter's.
        let label = graph.label(node).unwrap_or_default();
        let step = Step::new(op.name(), label).with_fallback(bodies.is_empty());
        let operands = self.sources(graph.operands(node))?;
        let results = graph
            .results(node)
            .iter()
            .map(|&result| (self.register(result), graph.fact(result).ty().clone()))
            .collect();
        self.constants.release_operands(graph, node);
        Ok(Boundary {
            step,
            op,
            bodies,
            operands,
            results,
        })
    }

    /// Compiles a nested graph to a program of its own, whose constants count toward this one's.
    fn compile_body(&mut self, body: &Graph) -> Result<CpuProgram> {
        let cache = std::mem::take(&mut self.constants.body_cache);
        let only_counts = self.constants.packer.store.only_counts();
        let (program, cache) = compile_graph(
            body.clone(),
            self.isa,
            self.options,
            only_counts,
            Some(cache),
        )?;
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
