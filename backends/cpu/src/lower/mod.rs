//! From a graph to a program: cut it into stages, choose what to fuse, and give each node views and
//! kernels.

mod attention;
mod chain;
mod constants;
mod conv;
mod conv_transpose;
mod draft;
mod elementwise;
mod enlarging;
mod fusion;
mod group_norm;
mod integers;
mod layout;
mod movement;
mod product;
mod quantization;
mod recurrent;
mod rows;
mod segment;
mod stages;
mod view;

use std::collections::HashMap;
use std::sync::Arc;

use constants::{Constants, Stored};
pub use conv::suits_winograd;
use fusion::Fusion;
use segment::Lowering;
use stages::{Place, Stages};
use tindra_backend::{CompileOptions, Result, Step};
use tindra_ir::{Graph, NodeId, Op, Value, ValueId};

use crate::program::{Boundary, CpuProgram, Source, Stage};
use crate::simd::Isa;

/// What the segments of one program share.
struct Compiler<'a> {
    graph: &'a Graph,
    stages: &'a Stages,
    options: &'a CompileOptions<'a>,
    constants: Constants<'a>,
    isa: Isa,
    /// The slot of each value that exists as a tensor while the program runs. The inputs have the
    /// first.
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
    compile_within(graph, isa, options, only_counts, None).map(|(program, _)| program)
}

/// Compiles a graph that may be nested, and gives back what nested graphs have stored.
fn compile_within(
    mut graph: Graph,
    isa: Isa,
    options: &CompileOptions<'_>,
    only_counts: bool,
    outer: Option<Stored<usize>>,
) -> Result<(CpuProgram, Stored<usize>)> {
    let stages = Stages::new(&graph, options.sizes(), options.optimize());
    let mut constants = Constants::take_from(&mut graph, &stages, isa, options, only_counts);
    if let Some(outer) = outer {
        constants = constants.within(outer);
    }
    let registers = graph
        .inputs()
        .iter()
        .enumerate()
        .map(|(register, &input)| (input, register))
        .collect();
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

    let mut sequence = Vec::new();
    for (level, (nodes, boundaries)) in stages.levels.iter().enumerate() {
        if !nodes.is_empty() {
            sequence.push(Stage::Segment(Box::new(
                Lowering::new(&mut compiler, level).lower_all(nodes, &fusion)?,
            )));
        }
        for &node in boundaries {
            sequence.push(Stage::Boundary(Box::new(compiler.boundary(node)?)));
        }
    }
    let outputs = graph
        .outputs()
        .iter()
        .map(|&output| compiler.source(output))
        .collect::<Result<_>>()?;
    let (registers, constant_bytes) = (compiler.registers.len(), compiler.constants.total_bytes());
    let program = CpuProgram::new(
        graph.signature().clone(),
        sequence,
        outputs,
        registers,
        constant_bytes,
        isa,
        options,
    );
    Ok((program, compiler.constants.nested))
}

impl Compiler<'_> {
    fn register(&mut self, value: ValueId) -> usize {
        let next = self.registers.len();
        *self.registers.entry(value).or_insert(next)
    }

    /// Where a boundary or an output finds a value.
    fn source(&mut self, value: ValueId) -> Result<Source> {
        Ok(
            match self
                .graph
                .producer(value)
                .map(|node| (self.graph.op(node), self.stages.place(node)))
            {
                Some((Op::Dims(dims), _)) => Source::Dims(dims.clone()),
                Some((_, Place::Anywhere)) => {
                    Source::Constant(Value::from(self.constants.tensor(self.graph, value)?))
                }
                _ => Source::Register(self.register(value)),
            },
        )
    }

    fn boundary(&mut self, node: NodeId) -> Result<Boundary> {
        let graph = self.graph;
        let (mut op, mut bodies) = (graph.op(node).clone(), Vec::new());
        for body in op.bodies_mut() {
            let (stored, only_counts) = (
                std::mem::take(&mut self.constants.nested),
                self.constants.packer.store.only_counts(),
            );
            let (program, stored) = compile_within(
                Graph::clone(body),
                self.isa,
                self.options,
                only_counts,
                Some(stored),
            )?;
            (self.constants.nested, self.constants.loose_bytes) =
                (stored, self.constants.loose_bytes + program.constant_bytes);
            bodies.push(Arc::new(program));
            // The operator needs only the body's signature from now on.
            let mut hollow = Graph::clone(body);
            hollow
                .values()
                .for_each(|value| drop(hollow.take_constant(value)));
            *body = hollow.into();
        }
        let step = Step::new(op.name(), graph.label(node).unwrap_or_default());
        let boundary = Boundary {
            step: step.with_fallback(bodies.is_empty()),
            op,
            bodies,
            operands: graph
                .operands(node)
                .iter()
                .map(|&operand| self.source(operand))
                .collect::<Result<_>>()?,
            results: graph
                .results(node)
                .iter()
                .map(|&x| (self.register(x), graph.fact(x).ty().clone()))
                .collect(),
        };
        self.constants.release_operands(graph, node);
        Ok(boundary)
    }
}
