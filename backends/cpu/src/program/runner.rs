//! Runs a program's stages in turn.
#![allow(unsafe_code)]

use std::sync::Arc;

use tindra_backend::{Error, Result, Run, Runner, Step};
use tindra_ir::{Bindings, Tensor, Value};

use super::arena::Arena;
use super::binding::Bound;
use super::{Boundary, CpuProgram, Location, Segment, Source, Stage};
use crate::kernels::{Call, LaneLock};

pub struct CpuRunner {
    program: Arc<CpuProgram>,
    state: State,
    /// For each stage: a segment's binding, and a boundary's runners for its nested graphs.
    stages: Vec<(Bound, Vec<CpuRunner>)>,
}

#[derive(Default)]
struct State {
    sizes: Bindings,
    registers: Vec<Value>,
    arena: Arena,
    starts: Starts,
    lanes: Vec<LaneLock>,
}

/// The start of each buffer of the segment that is running.
#[derive(Default)]
struct Starts(Vec<*mut u8>);

// SAFETY: the pointers are written anew by each segment before it uses them.
unsafe impl Send for Starts {}

impl CpuRunner {
    pub fn new(program: Arc<CpuProgram>) -> Self {
        let state = State {
            registers: vec![Value::None; program.registers],
            ..State::default()
        };
        let nested = |stage: &Stage| match stage {
            Stage::Segment(_) => Vec::new(),
            Stage::Boundary(boundary) => boundary.bodies.iter().cloned().map(Self::new).collect(),
        };
        Self {
            state,
            stages: program
                .stages
                .iter()
                .map(|stage| (Bound::default(), nested(stage)))
                .collect(),
            program,
        }
    }

    fn run_stages(&mut self, inputs: &[Value], outputs: &mut [Value], run: &Run<'_>) -> Result<()> {
        let (program, state) = (&*self.program, &mut self.state);
        program.signature.bind(inputs, &mut state.sizes)?;
        if outputs.len() != program.outputs.len() {
            return Err(Error::invalid(format!(
                "expected room for {} outputs, but got {}",
                program.outputs.len(),
                outputs.len()
            )));
        }
        // The caller's old results go where the new ones will be made, for their memory.
        for ((source, &owns), output) in program
            .outputs
            .iter()
            .zip(&program.owns_register)
            .zip(&mut *outputs)
        {
            let old = std::mem::replace(output, Value::None);
            if let (Source::Register(register), true) = (source, owns) {
                state.registers[*register] = old;
            }
        }
        state.registers[..inputs.len()].clone_from_slice(inputs);

        for ((stage, (bound, nested)), expiring) in program
            .stages
            .iter()
            .zip(&mut self.stages)
            .zip(&program.expiring)
        {
            match stage {
                Stage::Segment(segment) => state.run_segment(program, segment, bound, run)?,
                Stage::Boundary(boundary) => state.run_boundary(program, boundary, nested, run)?,
            }
            expiring
                .iter()
                .for_each(|&register| state.registers[register] = Value::None);
        }
        for ((source, &owns), output) in program
            .outputs
            .iter()
            .zip(&program.owns_register)
            .zip(outputs)
        {
            *output = match source {
                Source::Register(register) if owns => {
                    std::mem::replace(&mut state.registers[*register], Value::None)
                }
                source => state.read(source)?,
            };
        }
        Ok(())
    }
}

impl Runner for CpuRunner {
    fn run(&mut self, inputs: &[Value], outputs: &mut [Value], run: &Run<'_>) -> Result<()> {
        let result = self.run_stages(inputs, outputs, run);
        // Nothing of the caller's may stay shared, or the caller could not write it without a copy.
        let held = if result.is_ok() {
            inputs.len()
        } else {
            self.state.registers.len()
        };
        self.state.registers[..held].fill(Value::None);
        result
    }
}

/// Does one step's `work`, in sight of the observer if there is one.
#[inline]
fn observed(
    run: &Run<'_>,
    step: impl FnOnce() -> Step,
    mut work: impl FnMut() -> Result<()>,
) -> Result<()> {
    run.parallel().checkpoint()?;
    let Some(observer) = run.observer() else {
        return work();
    };
    let mut result = Err(Error::Failed("the observer did not run a step".into()));
    observer.step(&step(), &mut || result = work());
    result
}

impl State {
    fn read(&self, source: &Source) -> Result<Value> {
        Ok(match source {
            Source::Register(register) => self.registers[*register].clone(),
            Source::Constant(value) => value.clone(),
            Source::Dims(dims) => dims.evaluate(&self.sizes)?.into(),
        })
    }

    fn run_boundary(
        &mut self,
        program: &CpuProgram,
        boundary: &Boundary,
        nested: &mut [CpuRunner],
        run: &Run<'_>,
    ) -> Result<()> {
        let Boundary {
            op,
            operands,
            results,
            step,
            ..
        } = boundary;
        let (quiet, largest) = (run.with_observer(None), program.largest_tensor);
        let work = || {
            let operands = operands
                .iter()
                .map(|source| self.read(source))
                .collect::<Result<Vec<_>>>()?;
            let values = if nested.is_empty() {
                tindra_interpreter::evaluate(op, &operands, &self.sizes, largest, &quiet)?
            } else {
                tindra_interpreter::run_nested(
                    op,
                    &operands,
                    largest,
                    &quiet,
                    &mut |body, arguments| {
                        let mut results = vec![Value::None; nested[body].program.outputs.len()];
                        nested[body]
                            .run(arguments, &mut results, &quiet)
                            .map(|()| results)
                    },
                )?
            };
            for ((register, ty), value) in results.iter().zip(values) {
                if let (Some(dims), Value::Tensor(tensor)) = (ty.shape(), &value) {
                    self.learn_sizes(dims, tensor.shape())?;
                }
                self.registers[*register] = value;
            }
            Ok(())
        };
        observed(run, || step.clone(), work)
            .map_err(|error| error.at(format_args!("{} {:?}", step.operator(), step.label())))
    }

    /// Gives new symbols their sizes, and checks the rest of a shape.
    fn learn_sizes(&mut self, dims: &[tindra_ir::Dim], shape: &[usize]) -> Result<()> {
        for (dim, &size) in dims.iter().zip(shape) {
            if let Some(symbol) = dim
                .as_symbol()
                .filter(|symbol| self.sizes.get(symbol).is_none())
            {
                self.sizes.set(symbol, size)?;
            }
        }
        let agrees = dims.len() == shape.len()
            && dims
                .iter()
                .zip(shape)
                .all(|(dim, &size)| self.sizes.size(dim) == Ok(size));
        if agrees {
            Ok(())
        } else {
            Err(Error::invalid(format!(
                "the result has shape {shape:?}, not {dims:?}"
            )))
        }
    }

    /// Finds each buffer, and makes the tensors that the segment gives. Returns the start of the
    /// arena.
    fn locate(&mut self, segment: &Segment, bound: &Bound, run: &Run<'_>) -> Result<*mut u8> {
        let arena = self
            .arena
            .reserve(bound.arena_bytes(), run.memory_limit())?;
        self.starts.0.clear();
        for buffer in &segment.buffers {
            let (start, bytes) = match &buffer.location {
                Location::Arena(data) => (
                    arena.wrapping_add(bound.placement.offset(*data).unwrap_or(0)),
                    usize::MAX,
                ),
                Location::Kernel => (std::ptr::null_mut(), usize::MAX),
                Location::Constant(block) => (block.start(), block.len()),
                Location::Input(register) => {
                    let bytes = self.registers[*register].tensor()?.bytes();
                    (bytes.as_ptr().cast_mut(), bytes.len())
                }
                Location::Output(register, shape) => {
                    let (register, shape) = (
                        &mut self.registers[*register],
                        &bound.numbers[shape.clone()],
                    );
                    match register {
                        Value::Tensor(old) => old.recycle(buffer.dtype, shape)?,
                        _ => *register = Tensor::zeros(buffer.dtype, shape)?.into(),
                    }
                    let Value::Tensor(tensor) = register else {
                        unreachable!("it was just made")
                    };
                    let bytes = tensor.bytes_mut()?;
                    (bytes.as_mut_ptr(), bytes.len())
                }
            };
            if bytes / (buffer.dtype.bits() / 8) < bound.numbers[buffer.length]
                && bytes != usize::MAX
            {
                return Err(Error::invalid("a tensor is smaller than its type says"));
            }
            self.starts.0.push(start);
        }
        Ok(arena)
    }

    fn run_segment(
        &mut self,
        program: &CpuProgram,
        segment: &Segment,
        bound: &mut Bound,
        run: &Run<'_>,
    ) -> Result<()> {
        let threads = run.parallel().threads().max(1);
        bound.update(segment, &self.sizes, threads, program.largest_tensor)?;
        let arena = self.locate(segment, bound, run)?;
        self.lanes.resize_with(threads, LaneLock::default);
        let (isa, lanes, sizes) = (program.isa, &self.lanes[..], &self.sizes);
        for (task, &scratch) in segment.tasks.iter().zip(&bound.scratch) {
            let Some(scratch) = scratch else { continue };
            let operands = bound.operands(segment, task, &self.starts.0);
            let scratch_start =
                arena.wrapping_add(bound.placement.offset(task.scratch).unwrap_or(0));
            let call = Call {
                isa,
                operands,
                threads,
                lanes,
                scratch_start,
                scratch,
                sizes,
                run,
            };
            let with_cost = || {
                let moved: usize = (0..operands.len())
                    .map(|k| operands.get(k).touched_bytes())
                    .sum();
                task.step.clone().with_cost(
                    task.kernel.operations(operands) as u64,
                    (moved + task.kernel.weight_bytes()) as u64,
                )
            };
            // SAFETY: lowering gave the kernel the operands that it states. Binding checked the
            // relations between their sizes and that each lies in its buffer, and the plan keeps
            // buffers that are alive together apart.
            observed(run, with_cost, || unsafe { task.kernel.run(&call) })
                .map_err(|error| error.at(task.describe()))?;
        }
        Ok(())
    }
}
