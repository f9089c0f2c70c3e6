//! A compiled graph: segments of kernels, with the nodes between them whose results' sizes depend
//! on data.

mod arena;
mod binding;
mod runner;
mod segment;

use std::sync::Arc;

use binding::Bound;
use runner::CpuRunner;
pub use segment::{Buffer, Expectation, Location, Segment, Task};
use tindra_backend::{CompileOptions, Memory, Program, Result, Runner, Step};
use tindra_ir::op::Dims;
use tindra_ir::{Bindings, Op, Signature, Type, Value};

use crate::simd::Isa;

/// Where a boundary finds an operand, or the program an output.
pub enum Source {
    Register(usize),
    Constant(Value),
    Dims(Dims),
}

/// A node that the interpreter runs on values in registers. Its results give sizes to their
/// symbols.
pub struct Boundary {
    pub op: Op,
    /// Its nested graphs, compiled.
    pub bodies: Vec<Arc<CpuProgram>>,
    pub operands: Vec<Source>,
    pub results: Vec<(usize, Type)>,
    pub step: Step,
}

pub enum Stage {
    Segment(Box<Segment>),
    Boundary(Box<Boundary>),
}

pub struct CpuProgram {
    signature: Signature,
    stages: Vec<Stage>,
    /// For each stage, the registers that nothing reads after it.
    expiring: Vec<Vec<usize>>,
    outputs: Vec<Source>,
    /// For each output, whether it is the last to take a register that a stage wrote.
    owns_register: Vec<bool>,
    registers: usize,
    pub constant_bytes: usize,
    isa: Isa,
    threads: usize,
    largest_tensor: usize,
}

fn register_of(source: &Source) -> Option<usize> {
    if let Source::Register(register) = source {
        Some(*register)
    } else {
        None
    }
}

impl Stage {
    /// The registers that it reads or writes.
    fn registers(&self) -> Vec<usize> {
        match self {
            Self::Segment(segment) => segment.registers().collect(),
            Self::Boundary(node) => node
                .operands
                .iter()
                .filter_map(register_of)
                .chain(node.results.iter().map(|result| result.0))
                .collect(),
        }
    }
}

impl CpuProgram {
    pub fn new(
        signature: Signature,
        stages: Vec<Stage>,
        outputs: Vec<Source>,
        registers: usize,
        constant_bytes: usize,
        isa: Isa,
        options: &CompileOptions<'_>,
    ) -> Self {
        let mut is_needed = vec![false; registers];
        let mut is_last_use = |register: usize| !std::mem::replace(&mut is_needed[register], true);
        let mut owns_register: Vec<bool> = outputs
            .iter()
            .rev()
            .map(|output| register_of(output).is_some_and(&mut is_last_use))
            .collect();
        let mut expiring: Vec<Vec<usize>> = stages
            .iter()
            .rev()
            .map(|stage| {
                stage
                    .registers()
                    .into_iter()
                    .filter(|&register| is_last_use(register))
                    .collect()
            })
            .collect();
        owns_register.reverse();
        expiring.reverse();
        let (threads, largest_tensor) = (options.parallel().threads(), options.largest_tensor());
        Self {
            signature,
            stages,
            expiring,
            outputs,
            owns_register,
            registers,
            constant_bytes,
            isa,
            threads,
            largest_tensor,
        }
    }
}

impl Program for CpuProgram {
    fn runner(self: Arc<Self>) -> Box<dyn Runner> {
        Box::new(CpuRunner::new(self))
    }

    fn memory(&self, sizes: &Bindings) -> Result<Memory> {
        let (mut arena, mut buffers, mut first_step) = (0, Vec::new(), 0);
        for stage in &self.stages {
            let Stage::Segment(segment) = stage else {
                first_step += 1;
                continue;
            };
            let mut bound = Bound::default();
            bound.update(segment, sizes, self.threads, self.largest_tensor)?;
            arena = arena.max(bound.arena_bytes());
            buffers.extend(bound.planned_buffers(segment, first_step));
            first_step += segment.tasks.len();
        }
        Ok(Memory::new(self.constant_bytes, arena).with_buffers(buffers))
    }

    fn constant_bytes(&self) -> usize {
        self.constant_bytes
    }

    fn steps(&self) -> Vec<Step> {
        let steps_of = |stage: &Stage| match stage {
            Stage::Segment(segment) => segment.tasks.iter().map(|task| task.step.clone()).collect(),
            Stage::Boundary(boundary) => {
                let falls_back = boundary
                    .bodies
                    .iter()
                    .flat_map(|body| body.steps())
                    .any(|step| step.is_fallback());
                vec![
                    boundary
                        .step
                        .clone()
                        .with_fallback(falls_back || boundary.step.is_fallback()),
                ]
            }
        };
        self.stages.iter().flat_map(steps_of).collect()
    }
}
