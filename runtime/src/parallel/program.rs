//! Whole graphs on a parallel device. A single operator is a graph too, and runs the same way.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use tindra_backend::Program;
use tindra_backend::device::Instance;
use tindra_ir::{Bindings, Dim, Graph, Op, Port, Signature, TensorType};
use tindra_pool::memory::MemoryHistory;

use super::{Operand, ParallelDevice, ParallelTensor};
use crate::devices::Reservation;
use crate::error::{catch_panic, ignore_panic};
use crate::metering::MemoryPlan;
use crate::provision::{compile, supports};
use crate::{Error, LoadOptions, Result};

/// A graph that is loaded on every component. Clones are cheap; it is unloaded once they and their
/// runs are gone.
#[derive(Clone)]
pub struct ParallelProgram {
    device: ParallelDevice,
    components: Vec<Arc<ComponentProgram>>,
}

pub(super) struct CompiledGraph {
    program: Arc<dyn Program>,
    /// With any sizes that were compiled in.
    signature: Signature,
    memory: Option<Arc<MemoryPlan>>,
}

/// A graph on one component.
pub(super) struct ComponentProgram {
    pub(super) instance: Arc<dyn Instance>,
    /// Present if some component's memory is limited.
    pub(super) memory: Option<Arc<MemoryPlan>>,
    pub(super) signature: Signature,
    _reservation: Option<Reservation>,
}

impl Drop for ComponentProgram {
    fn drop(&mut self) {
        ignore_panic(|| self.instance.evict());
    }
}

impl ParallelProgram {
    /// What it takes and gives on each component.
    pub fn signature(&self) -> &Signature {
        &self.components[0].signature
    }

    /// Queues a run on every component. Inputs and outputs are in the order of the signature, and
    /// each component gives the symbols its own sizes. The run has the priority and timeout of the
    /// handle that compiled the graph.
    pub fn run(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Operand>>,
    ) -> Result<Vec<ParallelTensor>> {
        self.device
            .run(&self.components, &self.device.operands(inputs)?)
    }
}

impl fmt::Debug for ParallelProgram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParallelProgram")
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}

impl ParallelDevice {
    /// Compiles a graph once for each backend, and loads all of it on every component, where its
    /// weights are reserved. Its inputs and outputs must be tensors.
    ///
    /// Of the options, only [`with_rewrite`](LoadOptions::with_rewrite),
    /// [`with_optimize`](LoadOptions::with_optimize),
    /// [`with_largest_tensor`](LoadOptions::with_largest_tensor) and
    /// [`with_sizes`](LoadOptions::with_sizes) apply. The sizes are no bound here, but a backend
    /// that wants fixed shapes takes no others.
    ///
    /// # Errors
    /// If some device does not run the whole graph, has no room for its weights, or fails.
    pub fn compile(&self, graph: Graph, options: &LoadOptions) -> Result<ParallelProgram> {
        let graph = match &options.rewrite {
            Some(rewrite) => (rewrite.0)(graph)?,
            None => graph,
        };
        let weights = graph.constant_bytes();
        let mut by_backend = HashMap::new();
        let mut components = Vec::new();
        for (component, &device) in self.queue.devices.iter().enumerate() {
            let reservation = self
                .queue
                .host
                .devices
                .reserve(device, weights, "the graph")?;
            let backend = self.queue.device(component).backend.name();
            if !by_backend.contains_key(backend) {
                let compiled = self.compile_for(component, graph.clone(), options)?;
                by_backend.insert(backend, compiled);
            }
            components.push(self.load(component, &by_backend[backend], Some(reservation))?);
        }
        Ok(ParallelProgram {
            device: self.clone(),
            components,
        })
    }

    /// Checks that a component's device can run the whole graph, and compiles it for that.
    pub(super) fn compile_for(
        &self,
        component: usize,
        graph: Graph,
        options: &LoadOptions,
    ) -> Result<CompiledGraph> {
        let device = self.queue.device(component);
        let signature = graph.signature();
        let mut ports = signature.inputs().iter().chain(signature.outputs());
        if let Some(port) = ports.find(|port| port.ty().tensor().is_err()) {
            let name = port.name();
            let ty = port.ty();
            return Err(Error::Unsupported(format!(
                "{name:?} is {ty}, but a parallel device holds only tensors"
            )));
        }

        // Asking a backend and compiling take long, and may block.
        tindra_pool::step_aside();
        for node in graph.nodes() {
            if matches!(graph.op(node), Op::Constant(_) | Op::Dims(_)) {
                continue;
            }
            supports(&*device.backend, &graph, node, &options.sizes).map_err(|reason| {
                let name = device.device.name();
                let node = graph.describe(node);
                Error::Unsupported(format!("device {name:?} cannot run {node}: {reason}"))
            })?;
        }

        // Set the sizes here already, so that the signature shows them.
        let graph = if device.backend.wants_fixed_shapes() {
            graph.with_sizes(&options.sizes)?
        } else {
            graph
        };
        let signature = graph.signature().clone();

        // Nothing is reserved for a run, so it borrows all that it uses.
        let components = 0..self.queue.devices.len();
        let limits = components.filter_map(|at| self.queue.device(at).info.memory());
        let memory = limits.min().map(|limit| {
            Arc::new(MemoryPlan {
                slot_bytes: 0,
                port_bytes: 0,
                signature: None,
                history: MemoryHistory::new(&graph, false, limit),
            })
        });
        Ok(CompiledGraph {
            memory,
            program: compile(&self.queue.host, device, graph, options, &mut Vec::new())?,
            signature,
        })
    }

    /// Loads a compiled graph on a component. `reservation` lasts until it is unloaded.
    pub(super) fn load(
        &self,
        component: usize,
        compiled: &CompiledGraph,
        reservation: Option<Reservation>,
    ) -> Result<Arc<ComponentProgram>> {
        let device = self.queue.device(component);
        let instance = catch_panic(|| device.device.load(&compiled.program))
            .map_err(|cause| device.error(cause))?;
        Ok(Arc::new(ComponentProgram {
            instance: instance.into(),
            memory: compiled.memory.clone(),
            signature: compiled.signature.clone(),
            _reservation: reservation,
        }))
    }

    /// Queues one program on each component. Nothing is queued unless the operands suit them all.
    pub(super) fn run(
        &self,
        programs: &[Arc<ComponentProgram>],
        operands: &[Operand],
    ) -> Result<Vec<ParallelTensor>> {
        let mut result_types = Vec::with_capacity(programs.len());
        for (component, program) in programs.iter().enumerate() {
            let input_types: Vec<_> = operands
                .iter()
                .map(|operand| operand.ty(component))
                .collect();
            result_types.push(output_types(&program.signature, &input_types)?);
        }

        // Each run gives one component of every result.
        let call = self.call()?;
        let mut results = vec![Vec::new(); result_types[0].len()];
        let turns = self.queue.take_turns(programs.len());
        for (component, (turn, types)) in turns.into_iter().zip(result_types).enumerate() {
            let inputs = operands
                .iter()
                .map(|operand| operand.future(component))
                .collect();
            let outputs = call.run(component, programs[component].clone(), inputs, turn);
            for (result, typed_output) in results.iter_mut().zip(types.into_iter().zip(outputs)) {
                result.push(typed_output);
            }
        }
        Ok(results
            .into_iter()
            .map(|components| self.tensor(components))
            .collect())
    }
}

/// The types of a graph's outputs, given those of its inputs. It checks the inputs as far as their
/// types are known; the device checks the rest when it has the values.
pub(super) fn output_types(
    signature: &Signature,
    inputs: &[TensorType],
) -> Result<Vec<TensorType>> {
    let wanted = signature.inputs().len();
    if inputs.len() != wanted {
        return Err(Error::invalid(format!(
            "the graph takes {wanted} inputs, but was given {}",
            inputs.len()
        )));
    }
    let mut sizes = Bindings::new();
    for (port, given) in signature.inputs().iter().zip(inputs) {
        check_and_bind(port, given, &mut sizes)?;
    }
    let resolve = |_, dim: &Dim| sizes.size(dim).map_or(Dim::UNKNOWN, Dim::from);
    signature
        .outputs()
        .iter()
        .map(|port| Ok(port.ty().clone().map_dims(resolve).tensor()?.clone()))
        .collect()
}

/// Checks one input's type against the type that the graph declares for it in `port`.
///
/// `sizes` holds the symbols that earlier inputs have bound. This input must agree with those, and
/// binds any others: `f32[3, 4]` given for `f32[n, 4]` sets `n` to 3.
fn check_and_bind(port: &Port, given: &TensorType, sizes: &mut Bindings) -> Result<()> {
    let wanted = port.ty().tensor()?;
    let mut agrees = wanted.dtype() == given.dtype();
    if let Some((wanted, given)) = wanted.shape().zip(given.shape()) {
        agrees &= wanted.len() == given.len();
        for (dim, given_dim) in wanted.iter().zip(given) {
            let Some(size) = given_dim.size() else {
                continue;
            };
            match (sizes.size(dim), dim.as_symbol()) {
                (Ok(expected), _) => agrees &= size == expected,
                // The first axis that has a symbol binds it.
                (Err(_), Some(symbol)) => sizes.set(symbol, size)?,
                // An expression in symbols that have no size yet is left for the device to check.
                (Err(_), None) => {}
            }
        }
    }
    if agrees {
        return Ok(());
    }
    let known = if sizes.iter().next().is_some() {
        format!(" where {sizes}")
    } else {
        String::new()
    };
    Err(Error::input(
        port.name(),
        format!("is {given}, but the graph takes {wanted}{known}"),
    ))
}
