//! Runs a program's stages in turn.
#![allow(unsafe_code)]

use std::sync::Arc;

use tindra_backend::{Error, Result, Run, Runner, Step};
use tindra_ir::{Bindings, Tensor, Value};

use super::arena::Arena;
use super::binding::SegmentBinding;
use super::{Boundary, CpuProgram, Location, Segment, Source, Stage};
use crate::kernels::{Call, LaneLock};

pub struct CpuRunner {
    program: Arc<CpuProgram>,
    state: RunState,
    /// For each stage: a segment's binding, and a boundary's runners for its nested graphs.
    stages: Vec<(SegmentBinding, Vec<CpuRunner>)>,
}

#[derive(Default)]
struct RunState {
    sizes: Bindings,
    registers: Vec<Value>,
    arena: Arena,
    starts: BufferStarts,
    lanes: Vec<LaneLock>,
}

/// The start of each buffer of the segment that is running.
#[derive(Default)]
struct BufferStarts(Vec<*mut u8>);

// SAFETY: the pointers are written anew by each segment before it uses them.
unsafe impl Send for BufferStarts {}

impl CpuRunner {
    pub fn new(program: Arc<CpuProgram>) -> Self {
        let state = RunState {
            registers: vec![Value::None; program.registers],
            ..RunState::default()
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
                .map(|stage| (SegmentBinding::default(), nested(stage)))
                .collect(),
            program,
        }
    }

    fn run_stages(&mut self, inputs: &[Value], outputs: &mut [Value], run: &Run<'_>) -> Result<()> {
        let program = &*self.program;
        let state = &mut self.state;
        program.signature.bind(inputs, &mut state.sizes)?;
        if outputs.len() != program.outputs.len() {
            return Err(Error::invalid(format!(
                "expected room for {} outputs, but got {}",
                program.outputs.len(),
                outputs.len()
            )));
        }

        // The caller's old results go where the new ones will be made, so their memory is reused.
        for (index, output) in outputs.iter_mut().enumerate() {
            let old = std::mem::replace(output, Value::None);
            if let Some(register) = program.register_owned_by(index) {
                state.registers[register] = old;
            }
        }
        state.registers[..inputs.len()].clone_from_slice(inputs);

        // Run the stages, and free each value after its last reader.
        for (index, (binding, nested)) in self.stages.iter_mut().enumerate() {
            match &program.stages[index] {
                Stage::Segment(segment) => state.run_segment(program, segment, binding, run)?,
                Stage::Boundary(boundary) => state.run_boundary(program, boundary, nested, run)?,
            }
            for &register in &program.expiring[index] {
                state.registers[register] = Value::None;
            }
        }

        // Hand over the results. The last output to use a register takes its value without a copy.
        for (index, output) in outputs.iter_mut().enumerate() {
            *output = match program.register_owned_by(index) {
                Some(register) => std::mem::replace(&mut state.registers[register], Value::None),
                None => state.read(&program.outputs[index])?,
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

impl RunState {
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
        // The observer sees the node as one step, whatever is nested in it.
        let quiet = run.with_observer(None);
        let largest = program.largest_tensor;
        let work = || {
            let operands = operands
                .iter()
                .map(|source| self.read(source))
                .collect::<Result<Vec<_>>>()?;
            let values = if nested.is_empty() {
                tindra_interpreter::evaluate(op, &operands, &self.sizes, largest, &quiet)?
            } else {
                let mut run_body = |body: usize, arguments: &[Value]| {
                    let mut results = vec![Value::None; nested[body].program.outputs.len()];
                    nested[body].run(arguments, &mut results, &quiet)?;
                    Ok(results)
                };
                tindra_interpreter::run_nested(op, &operands, largest, &quiet, &mut run_body)?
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
            if let Some(symbol) = dim.as_symbol()
                && self.sizes.get(symbol).is_none()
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
    fn locate(
        &mut self,
        segment: &Segment,
        binding: &SegmentBinding,
        run: &Run<'_>,
    ) -> Result<*mut u8> {
        let arena = self
            .arena
            .reserve(binding.arena_bytes(), run.memory_limit())?;
        self.starts.0.clear();
        for buffer in &segment.buffers {
            let elements = binding.numbers[buffer.length];
            // The arena was planned for these sizes, but other memory has a length of its own.
            let if_long_enough = |start: *mut u8, bytes: usize| {
                if bytes / (buffer.dtype.bits() / 8) < elements {
                    return Err(Error::invalid("a tensor is smaller than its type says"));
                }
                Ok(start)
            };
            let start = match &buffer.location {
                Location::Arena(data) => {
                    arena.wrapping_add(binding.placement.offset(*data).unwrap_or(0))
                }
                Location::Kernel => std::ptr::null_mut(),
                Location::Constant(block) => if_long_enough(block.start(), block.len())?,
                Location::Input(register) => {
                    let bytes = self.registers[*register].tensor()?.bytes();
                    if_long_enough(bytes.as_ptr().cast_mut(), bytes.len())?
                }
                Location::Output(register, shape) => {
                    let register = &mut self.registers[*register];
                    let shape = &binding.numbers[shape.clone()];
                    match register {
                        Value::Tensor(old) => old.recycle(buffer.dtype, shape)?,
                        _ => *register = Tensor::zeros(buffer.dtype, shape)?.into(),
                    }
                    let Value::Tensor(tensor) = register else {
                        unreachable!("it was just made")
                    };
                    let bytes = tensor.bytes_mut()?;
                    if_long_enough(bytes.as_mut_ptr(), bytes.len())?
                }
            };
            self.starts.0.push(start);
        }
        Ok(arena)
    }

    fn run_segment(
        &mut self,
        program: &CpuProgram,
        segment: &Segment,
        binding: &mut SegmentBinding,
        run: &Run<'_>,
    ) -> Result<()> {
        let threads = run.parallel().threads().max(1);
        binding.update(segment, &self.sizes, threads, program.largest_tensor)?;
        let arena = self.locate(segment, binding, run)?;
        self.lanes.resize_with(threads, LaneLock::default);

        for (task, &scratch) in segment.tasks.iter().zip(&binding.scratch) {
            // A task whose outputs are all empty has nothing to do.
            let Some(scratch) = scratch else { continue };
            let operands = binding.operands(segment, task, &self.starts.0);
            let scratch_start =
                arena.wrapping_add(binding.placement.offset(task.scratch).unwrap_or(0));
            let call = Call {
                isa: program.isa,
                operands,
                threads,
                lanes: &self.lanes,
                scratch_start,
                scratch,
                sizes: &self.sizes,
                run,
            };
            #[cfg(sanitized)]
            // SAFETY: the call was just made from this arena.
            unsafe {
                super::poison::all_but_task(arena, segment, binding, task, &call);
            }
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
