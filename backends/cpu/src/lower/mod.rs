//! Lowering: from a graph to a program.
//!
//! 1. [`stages`] cuts the graph into *segments*, whose sizes are all known before they start, and
//!    the *boundaries* between them. Most models are one segment. [`boundary`] compiles those.
//! 2. [`fusion`] chooses the nodes that share a step, as far as their [`sensitivity`] allows.
//! 3. [`segment`] goes through a segment's nodes. It gives each value a [`view`] of a buffer, and
//!    emits a *step* (one call of a kernel) for each node or fused group that computes something.
//!    The `lower_…` functions for the operators lie in the other modules.
//! 4. [`draft`] collects those buffers and steps, orders them, and makes the tables that a request
//!    runs from.
//!
//! An *order* is a list of a tensor's axes, from the outermost in memory to the innermost. So
//! `[0, 1, 2, 3]` is row-major, and `[0, 2, 3, 1]` is an image with its channels last.

mod attention;
mod blocked;
mod boundary;
mod chain;
mod classical;
mod computed;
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
mod sampling;
mod scalars;
mod scatter;
mod segment;
mod sensitivity;
mod series;
mod stages;
mod template;
mod view;

use std::collections::HashMap;

use constants::{ConstantCache, Constants};
pub use conv::suits_winograd;
use fusion::Fusion;
use segment::Lowering;
use sensitivity::Sensitivity;
use stages::{NodeStage, Stages};
pub use template::{Template, VariantKey};
use tindra_backend::{CompileOptions, Result};
use tindra_ir::{Graph, Op, Value, ValueId};

use crate::program::{CpuProgram, Source, Stage};
use crate::simd::Isa;

/// How deep templates may lie within the variants of templates.
const DEEPEST_DEFERRAL: usize = 8;

/// How one graph is compiled, beside the caller's options.
#[derive(Clone, Copy)]
struct Settings {
    isa: Isa,
    /// Whether no weights are packed, since the program serves only to report its memory.
    only_counts: bool,
    /// How much the rounding of the graph's outputs matters.
    outputs: Sensitivity,
    /// How many more levels of [templates](template) there may be.
    deferrals_left: usize,
}

/// What the segments of one program share while they are compiled.
struct Compiler<'a> {
    graph: &'a Graph,
    stages: &'a Stages,
    options: &'a CompileOptions<'a>,
    constants: Constants<'a>,
    isa: Isa,
    settings: Settings,
    /// By value.
    sensitivities: Vec<Sensitivity>,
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
    let settings = Settings {
        isa,
        only_counts,
        outputs: Sensitivity::Visible,
        deferrals_left: DEEPEST_DEFERRAL,
    };
    let (program, _) = compile_graph(graph, settings, options, None)?;
    Ok(program)
}

/// Compiles a model's graph, or the body of an operator such as `If`.
///
/// Bodies share their weights through one cache. A body is given that as `body_cache`, and returns
/// it with its own weights added.
fn compile_graph(
    mut graph: Graph,
    settings: Settings,
    options: &CompileOptions<'_>,
    body_cache: Option<ConstantCache<usize>>,
) -> Result<(CpuProgram, ConstantCache<usize>)> {
    let Settings {
        isa, only_counts, ..
    } = settings;
    let stages = Stages::new(&graph, options, settings.deferrals_left > 0);
    let mut constants = Constants::take_from(&mut graph, &stages, isa, options, only_counts);
    if let Some(body_cache) = body_cache {
        constants = constants.of_body(body_cache);
    }
    let sensitivities = sensitivity::find(&graph, &mut constants, settings.outputs)?;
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
        settings,
        sensitivities,
        registers,
    };
    let fusion = if options.optimize() {
        Fusion::choose(&mut compiler)?
    } else {
        Fusion::default()
    };

    // Each level runs its segment, its nodes of unknown rank, and then its boundaries.
    let mut sequence = Vec::new();
    for (index, level) in stages.levels.iter().enumerate() {
        if !level.segment.is_empty() {
            let segment = Lowering::new(&mut compiler, index).lower_all(&level.segment, &fusion)?;
            sequence.push(Stage::Segment(Box::new(segment)));
        }
        if !level.unranked.is_empty() {
            let boundary = compiler.unranked(&level.unranked, index)?;
            sequence.push(Stage::Boundary(Box::new(boundary)));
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

    fn sensitivity(&self, value: ValueId) -> Sensitivity {
        self.sensitivities[value.index()]
    }
}
