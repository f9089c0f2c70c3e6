//! A compiled graph: segments of kernels, with the nodes between them whose results' sizes depend
//! on data.

mod arena;
mod binding;
mod boundary;
mod locate;
#[cfg(sanitized)]
pub mod poison;
mod runner;
mod segment;

use std::sync::Arc;

use binding::SegmentBinding;
pub use boundary::{Boundary, Work};
use runner::CpuRunner;
pub use segment::{Buffer, Expectation, Location, Segment, Takeover, Task};
use tindra_backend::{CompileOptions, Memory, Program, Result, Runner, Step};
use tindra_interpreter::shared::has_foreseeable_size;
use tindra_ir::op::Dims;
use tindra_ir::{Bindings, Signature, Value};

use crate::simd::Isa;

/// Where a boundary finds an operand, or the program an output.
pub enum Source {
    Register(usize),
    Constant(Value),
    Dims(Dims),
}

pub enum Stage {
    Segment(Box<Segment>),
    Boundary(Box<Boundary>),
}

/// Values pass from stage to stage in numbered *registers*. The first ones hold the inputs.
pub struct CpuProgram {
    signature: Signature,
    stages: Vec<Stage>,
    /// For each stage, the registers that nothing reads after it.
    expiring: Vec<Vec<usize>>,
    outputs: Vec<Source>,
    /// For each output, whether it is the last to take a register that a stage wrote.
    owns_register: Vec<bool>,
    /// For each register, whether it is an output whose size the caller can foresee.
    is_planned_output: Vec<bool>,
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
        // Going backward through the program, the first use of a register that we meet is its last.
        let mut is_used_later = vec![false; registers];
        let mut is_last_use = |register: usize| {
            let is_last = !is_used_later[register];
            is_used_later[register] = true;
            is_last
        };
        let mut owns_register = vec![false; outputs.len()];
        for (index, output) in outputs.iter().enumerate().rev() {
            owns_register[index] = register_of(output).is_some_and(&mut is_last_use);
        }
        let mut expiring = vec![Vec::new(); stages.len()];
        for (index, stage) in stages.iter().enumerate().rev() {
            expiring[index] = stage.registers();
            expiring[index].retain(|&register| is_last_use(register));
        }

        let mut is_planned_output = vec![false; registers];
        for (output, port) in outputs.iter().zip(signature.outputs()) {
            if let Some(register) = register_of(output) {
                is_planned_output[register] = has_foreseeable_size(port.ty());
            }
        }

        Self {
            is_planned_output,
            signature,
            stages,
            expiring,
            outputs,
            owns_register,
            registers,
            constant_bytes,
            isa,
            threads: options.parallel().threads(),
            largest_tensor: options.largest_tensor(),
        }
    }

    fn has_boundaries(&self) -> bool {
        let mut stages = self.stages.iter();
        stages.any(|stage| matches!(stage, Stage::Boundary(_)))
    }

    /// The register whose value this output may take for itself, since no later output needs it.
    fn register_owned_by(&self, output: usize) -> Option<usize> {
        register_of(&self.outputs[output]).filter(|_| self.owns_register[output])
    }
}

impl Program for CpuProgram {
    fn runner(self: Arc<Self>) -> Box<dyn Runner> {
        Box::new(CpuRunner::new(self))
    }

    fn memory(&self, sizes: &Bindings) -> Result<Memory> {
        // Segments run one after another in the same arena.
        let mut arena = 0;
        let mut buffers = Vec::new();
        let mut first_step = 0;
        for stage in &self.stages {
            let Stage::Segment(segment) = stage else {
                first_step += 1;
                continue;
            };
            // What depends on data is left to the run's limit.
            if !segment.follows_from_inputs() {
                first_step += segment.tasks.len();
                continue;
            }
            let mut binding = SegmentBinding::default();
            binding.update(segment, sizes, self.threads, self.largest_tensor)?;
            arena = arena.max(binding.arena_bytes());
            buffers.extend(binding.planned_buffers(segment, first_step));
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
                    .bodies()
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
