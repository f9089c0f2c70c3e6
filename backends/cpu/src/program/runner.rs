//! Runs a program's stages in turn.
#![allow(unsafe_code)]

use std::sync::Arc;

use tindra_backend::{Error, Program, Result, Run, Runner, Step};
use tindra_interpreter::shared::{Budget, NodeContext, take};
use tindra_ir::{Bindings, Dim, Value};

use super::arena::Arena;
use super::binding::SegmentBinding;
use super::boundary::BoundaryState;
use super::locate::{BufferStarts, Locator};
use super::{Boundary, CpuProgram, Segment, Source, Stage};
use crate::kernels::direct::DirectCall;
use crate::kernels::{Call, LaneLock, Operands, Scratch};

pub struct CpuRunner {
    program: Arc<CpuProgram>,
    state: RunState,
    /// For each stage, of which a segment uses the first and a boundary the second.
    stages: Vec<(SegmentBinding, BoundaryState)>,
}

#[derive(Default)]
struct RunState {
    sizes: Bindings,
    registers: Vec<Value>,
    arena: Arena,
    starts: BufferStarts,
    lanes: Vec<LaneLock>,
    /// Room for a boundary's operands.
    operands: Vec<Value>,
}

/// What one stage of a run needs to know of the rest.
struct StageContext<'a> {
    cx: &'a NodeContext<'a>,
    program: &'a CpuProgram,
    /// The registers that nothing reads after this stage.
    expiring: &'a [usize],
    /// Whether the program runs within a step of another.
    is_nested: bool,
}

impl CpuRunner {
    pub fn new(program: Arc<CpuProgram>) -> Self {
        let state = RunState {
            registers: vec![Value::None; program.registers],
            ..RunState::default()
        };
        let state_of = |stage: &Stage| match stage {
            Stage::Segment(_) => Default::default(),
            Stage::Boundary(boundary) => (SegmentBinding::default(), BoundaryState::new(boundary)),
        };
        Self {
            state,
            stages: program.stages.iter().map(state_of).collect(),
            program,
        }
    }

    /// Runs the program within a step of another, whose limits it shares. It takes the arguments.
    pub fn run_nested(
        &mut self,
        cx: &NodeContext<'_>,
        arguments: &mut [Value],
        results: &mut [Value],
    ) -> Result<()> {
        let signature = &self.program.signature;
        signature.bind_arguments(arguments, &mut self.state.sizes)?;
        self.run_stages(cx, arguments.iter_mut().map(take), results, true)
    }

    /// Runs the program on inputs that have been bound.
    fn run_stages(
        &mut self,
        cx: &NodeContext<'_>,
        inputs: impl ExactSizeIterator<Item = Value>,
        outputs: &mut [Value],
        is_nested: bool,
    ) -> Result<()> {
        // The caller's old results go where the new ones will be made, so their memory is reused.
        let registers = &mut self.state.registers;
        for (index, output) in outputs.iter_mut().enumerate() {
            let old = take(output);
            if let Some(register) = self.program.register_owned_by(index) {
                registers[register] = old;
            }
        }
        let input_count = inputs.len();
        for (register, input) in registers.iter_mut().zip(inputs) {
            *register = input;
        }

        let outcome = self.compute(cx, outputs, is_nested);

        // Nothing of the caller's may stay shared, or the caller could not write it without a copy.
        let registers = &mut self.state.registers;
        let held = if outcome.is_ok() {
            input_count
        } else {
            registers.len()
        };
        registers[..held].fill(Value::None);
        outcome
    }

    fn compute(
        &mut self,
        cx: &NodeContext<'_>,
        outputs: &mut [Value],
        is_nested: bool,
    ) -> Result<()> {
        let program = &*self.program;
        let state = &mut self.state;
        let threads = cx.run.parallel().threads().max(1);
        state.lanes.resize_with(threads, LaneLock::default);

        // Run the stages, and free each value after its last reader.
        for (index, (binding, boundary_state)) in self.stages.iter_mut().enumerate() {
            let stage = &StageContext {
                cx,
                program,
                expiring: &program.expiring[index],
                is_nested,
            };
            match &program.stages[index] {
                Stage::Segment(segment) => state.run_segment(stage, segment, binding)?,
                Stage::Boundary(boundary) => state.run_boundary(stage, boundary, boundary_state)?,
            }
            for &register in stage.expiring {
                cx.release(take(&mut state.registers[register]));
            }
        }

        // Hand over the results. The last output to use a register takes its value without a copy.
        for (index, output) in outputs.iter_mut().enumerate() {
            *output = match program.register_owned_by(index) {
                Some(register) => take(&mut state.registers[register]),
                None => state.read(&program.outputs[index])?,
            };
        }
        Ok(())
    }

    /// Whether any step falls back, in the nested programs and variants met so far too.
    pub fn falls_back(&mut self) -> bool {
        self.program.steps().iter().any(Step::is_fallback)
            || self.stages.iter_mut().any(|(_, state)| state.falls_back())
    }

    /// Frees its arena and those of all programs nested in it.
    fn free_arenas(&mut self) {
        self.state.arena = Arena::default();
        for (_, boundary_state) in &mut self.stages {
            boundary_state.runners().for_each(Self::free_arenas);
        }
    }
}

impl Runner for CpuRunner {
    fn run(&mut self, inputs: &[Value], outputs: &mut [Value], run: &Run<'_>) -> Result<()> {
        let program = &*self.program;
        program.signature.bind(inputs, &mut self.state.sizes)?;
        if outputs.len() != program.outputs.len() {
            return Err(Error::invalid(format!(
                "expected room for {} outputs, but got {}",
                program.outputs.len(),
                outputs.len()
            )));
        }
        let budget = Budget::new(run.memory_limit());
        let cx = NodeContext::new(program.largest_tensor, *run, &budget);
        let outcome = self.run_stages(&cx, inputs.iter().cloned(), outputs, false);

        // A device cannot foresee how large the arenas get if data decides, so under a limit an
        // idle runner must not keep them.
        self.state.arena.end_run();
        if budget.is_limited() && self.program.has_boundaries() {
            self.free_arenas();
        }
        outcome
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

    /// A call without operands or scratch.
    fn bare_call<'a>(&'a self, program: &CpuProgram, cx: &'a NodeContext<'a>) -> Call<'a> {
        Call {
            isa: program.isa,
            operands: Operands::NONE,
            threads: self.lanes.len(),
            lanes: &self.lanes,
            scratch_start: std::ptr::null_mut(),
            scratch: Scratch::default(),
            sizes: &self.sizes,
            run: &cx.run,
            budget: cx.budget,
        }
    }

    fn run_boundary(
        &mut self,
        stage: &StageContext<'_>,
        boundary: &Boundary,
        state: &mut BoundaryState,
    ) -> Result<()> {
        // The observer sees the node as one step, whatever is nested in it.
        let run = &stage.cx.run;
        let cx = &NodeContext::new(
            stage.cx.largest_tensor,
            run.with_observer(None),
            stage.cx.budget,
        );
        let falls_back = run.observer().is_some() && state.falls_back();
        let work = || {
            // The node gets the only reference to what it reads last, and so may update it in
            // place.
            let mut operands = std::mem::take(&mut self.operands);
            for source in &boundary.operands {
                operands.push(self.read(source)?);
            }
            for &register in stage.expiring {
                self.registers[register] = Value::None;
            }

            let call = self.bare_call(stage.program, cx);
            let values = boundary.run(state, &mut operands, &DirectCall { call, cx })?;
            operands.drain(..).for_each(|operand| cx.release(operand));
            self.operands = operands;
            // Nested arenas are kept for the next turn of a loop, unless memory is short.
            if cx.budget.is_half_used() {
                state.runners().for_each(CpuRunner::free_arenas);
            }

            for ((register, ty), value) in boundary.results.iter().zip(values) {
                if let (Some(dims), Value::Tensor(tensor)) = (ty.shape(), &value) {
                    self.learn_sizes(dims, tensor.shape())?;
                }
                self.registers[*register] = value;
            }
            Ok(())
        };
        let step = &boundary.step;
        let marked = || step.clone().with_fallback(falls_back || step.is_fallback());
        observed(run, marked, work)
            .map_err(|error| error.at(format_args!("{} {:?}", step.operator(), step.label())))
    }

    /// Gives new symbols their sizes, and checks the rest of a shape.
    fn learn_sizes(&mut self, dims: &[Dim], shape: &[usize]) -> Result<()> {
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

    fn run_segment(
        &mut self,
        stage: &StageContext<'_>,
        segment: &Segment,
        binding: &mut SegmentBinding,
    ) -> Result<()> {
        let StageContext { cx, program, .. } = *stage;
        let threads = self.lanes.len();
        binding.update(segment, &self.sizes, threads, program.largest_tensor)?;
        let arena = self.arena.reserve(binding.arena_bytes(), cx.budget)?;
        let mut locator = Locator {
            cx,
            segment,
            binding,
            registers: &mut self.registers,
            expiring: stage.expiring,
            is_planned: &|register| !stage.is_nested && program.is_planned_output[register],
        };
        locator.locate(arena, &mut self.starts.0)?;

        for (task, &scratch) in segment.tasks.iter().zip(&binding.scratch) {
            // A task whose outputs are all empty has nothing to do.
            let Some(scratch) = scratch else { continue };
            let operands = binding.operands(segment, task, &self.starts.0);
            let scratch_start =
                arena.wrapping_add(binding.placement.offset(task.scratch).unwrap_or(0));
            let call = Call {
                operands,
                scratch_start,
                scratch,
                ..self.bare_call(program, cx)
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
            observed(&cx.run, with_cost, || unsafe { task.kernel.run(&call) })
                .map_err(|error| error.at(task.describe()))?;
        }
        Ok(())
    }
}
