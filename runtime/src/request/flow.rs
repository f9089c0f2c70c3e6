//! Where a request's values go: from its inputs, between its stages by their routes, and to its
//! outputs.

use smallvec::SmallVec;
use tindra_backend::device::{Datum, Operands, Resident};
use tindra_ir::{DType, Tensor, Value};

use super::HostRequest;
use super::carrying::{Carrying, resident_input};
use super::executor::Execution;
use crate::clock::Instant;
use crate::context::OutputDemand;
use crate::deployment::{Consumers, StageInput};
use crate::{Context, Route};

/// One output of one stage.
#[derive(Clone, Copy)]
pub(super) struct StageOutput {
    stage: usize,
    output: usize,
}

/// Work for a device. It is listed under the request's lock, and handed over after that.
pub(super) enum Launch {
    Stage {
        stage: usize,
        replica_set: usize,
        operands: Operands,
    },
    /// From one device to another, or else to the host.
    Copy {
        origin: StageOutput,
        value: Resident,
        from: usize,
        to: Option<usize>,
    },
}

pub(super) type Launches = SmallVec<[Launch; 1]>;

/// Moves the values of a request that is still going, under its lock, and lists what can then be
/// launched.
pub(super) struct Dataflow<'a> {
    pub(super) request: &'a HostRequest,
    pub(super) execution: &'a mut Execution,
    pub(super) context: &'a mut Context,
    pub(super) launches: &'a mut Launches,
}

impl<'a> Dataflow<'a> {
    /// Sets up the slot for a new request, and launches the stages that wait for no other.
    pub(super) fn begin(&mut self) {
        if let Some(state) = &self.context.state {
            let deployment = &self.request.deployment;
            let devices = &self.request.host.devices;
            match Carrying::plan(
                deployment,
                devices,
                &mut self.execution.slot,
                self.context,
                state,
            ) {
                Ok(carrying) => self.execution.carrying = Some(Box::new(carrying)),
                Err(error) => return self.execution.fail(error),
            }
        }
        self.mark_needed_stages();
        self.hand_out_inputs();
        self.hand_out_sizes();
        for (index, stage) in self.request.deployment.stages.iter().enumerate() {
            if stage.awaited == 0 && self.execution.slot[index].needed {
                self.launch(index);
            }
        }
    }

    /// Finds the stages that this request has to run. It goes backwards, because a stage is needed
    /// if one that reads from it is.
    fn mark_needed_stages(&mut self) {
        for (index, stage) in self.request.deployment.stages.iter().enumerate().rev() {
            let needed =
                stage.has_effect || stage.outputs.iter().any(|output| self.is_needed(output));
            let state = &mut self.execution.slot[index];
            state.needed = needed;
            state.missing_inputs = stage.awaited;
        }
    }

    /// Gives the request's inputs to the stages that read them, and to outputs that return them.
    fn hand_out_inputs(&mut self) {
        for (input, consumers) in self.request.deployment.inputs.iter().enumerate() {
            let value = std::mem::replace(&mut self.context.bound_inputs[input], Value::None);
            let port = &self.request.deployment.ports.signature.inputs()[input];
            let resident = resident_input(self.context, port.name());
            for &reader in &consumers.readers {
                let datum = resident
                    .clone()
                    .unwrap_or_else(|| Datum::Host(value.clone()));
                self.set_input(reader, datum);
            }
            self.store_results(consumers, &value);
        }
    }

    /// Tells stages the sizes of symbols that their other inputs do not show. Each size travels as
    /// an empty tensor of shape `[0, size]`.
    fn hand_out_sizes(&mut self) {
        for (symbol, reader) in &self.request.deployment.size_readers {
            // An empty tensor can always be made; failing that, the stage refuses the missing
            // input.
            let size = self.context.sizes.get(symbol);
            let carrier = size.and_then(|size| Tensor::zeros(DType::F32, &[0, size]).ok());
            let value = carrier.map_or(Value::None, Value::from);
            self.set_input(*reader, Datum::Host(value));
        }
    }

    fn set_input(&mut self, reader: StageInput, datum: Datum) {
        self.execution.slot[reader.stage].operands.inputs[reader.input] = datum;
    }

    /// Whether a value has to be computed, for the caller or for a stage that is needed.
    fn is_needed(&self, consumers: &Consumers) -> bool {
        let is_demanded = |&result: &usize| self.context.demands[result] != OutputDemand::Nothing;
        consumers.results.iter().any(is_demanded) || self.needed_readers(consumers).next().is_some()
    }

    /// Whether the caller wants a value back.
    fn is_fetched(&self, consumers: &Consumers) -> bool {
        consumers
            .results
            .iter()
            .any(|&result| self.context.demands[result] == OutputDemand::Fetch)
    }

    /// The readers of a value among the stages that are needed.
    fn needed_readers(&self, consumers: &Consumers) -> impl Iterator<Item = StageInput> {
        consumers
            .readers
            .iter()
            .copied()
            .filter(|reader| self.execution.slot[reader.stage].needed)
    }

    fn consumers(&self, origin: StageOutput) -> &'a Consumers {
        &self.request.deployment.stages[origin.stage].outputs[origin.output]
    }

    /// The position of the device that runs `stage` for this request.
    fn device(&self, stage: usize) -> usize {
        let slot = &self.execution.slot;
        self.request.deployment.replica_set(slot, stage).device
    }

    /// How a value gets from the stage `from` to `reader`.
    fn route(&self, from: usize, reader: StageInput) -> Route {
        let devices = &self.request.host.devices;
        let slot = &self.execution.slot;
        self.request
            .deployment
            .route(devices, slot, from, reader.stage)
    }

    /// The device on which `reader` expects a value that comes by `route`; `None` for the host.
    fn destination(&self, route: Route, reader: StageInput) -> Option<usize> {
        if route == Route::Host {
            return None;
        }
        Some(self.device(reader.stage))
    }

    /// Lists a stage for launching, now that all its inputs are there.
    fn launch(&mut self, index: usize) {
        let deployment = &self.request.deployment;
        let devices = &self.request.host.devices;
        let stage = &deployment.stages[index];
        // A request with a state has chosen its devices already.
        if !deployment.binds_slots() && self.execution.carrying.is_none() {
            self.execution.slot[index].replica_set = stage.choose_replica_set(devices);
        }

        let mut operands = std::mem::take(&mut self.execution.slot[index].operands);
        for (output, consumers) in stage.outputs.iter().enumerate() {
            // An output stays on the device if the state or some reader takes it from there.
            let carrying = self.execution.carrying.as_ref();
            operands.stays[output] = carrying.is_some_and(|it| it.wants_resident(consumers))
                || self
                    .needed_readers(consumers)
                    .any(|reader| self.route(index, reader) != Route::Host);
            // Offer the memory of the context's previous result for reuse. That needs it to have no
            // other owner, so take it out of every output that returned it.
            for &result in consumers.results.iter().rev() {
                let earlier = std::mem::replace(&mut self.context.outputs[result], Value::None);
                operands.outputs[output] = Datum::Host(earlier);
            }
        }

        devices.all[self.device(index)].run_began();
        let state = &mut self.execution.slot[index];
        state.launched = Some(Instant::now());
        self.launches.push(Launch::Stage {
            stage: index,
            replica_set: state.replica_set,
            operands,
        });
    }

    /// Sends on the outputs of a stage that has succeeded.
    pub(super) fn pass_on(&mut self, stage: usize) {
        let from = self.device(stage);
        for output in 0..self.request.deployment.stages[stage].outputs.len() {
            let origin = StageOutput { stage, output };
            let operands = &mut self.execution.slot[stage].operands;
            let datum = std::mem::take(&mut operands.outputs[output]);
            // Record what really happened: a device may put in host memory what it was asked to
            // keep. Every reader then takes it from there.
            operands.stays[output] = matches!(datum, Datum::Device(_));

            let Datum::Device(value) = &datum else {
                self.hand_out(origin, &datum, None);
                // The slot keeps the value, so that the next run can reuse its memory.
                self.execution.slot[stage].operands.outputs[output] = datum;
                continue;
            };
            let consumers = self.consumers(origin);
            if let Some(carrying) = &mut self.execution.carrying {
                carrying.offer_resident(consumers, value);
            }
            for to in self.destinations(origin) {
                if to == Some(from) {
                    self.hand_out(origin, &datum, to);
                } else {
                    self.launches.push(Launch::Copy {
                        origin,
                        value: value.clone(),
                        from,
                        to,
                    });
                }
            }
        }
    }

    /// Each device on which an output is wanted, once; `None` stands for the host.
    fn destinations(&self, origin: StageOutput) -> SmallVec<[Option<usize>; 4]> {
        let consumers = self.consumers(origin);
        let mut destinations = SmallVec::new();
        for reader in self.needed_readers(consumers) {
            let route = self.route(origin.stage, reader);
            destinations.push(self.destination(route, reader));
        }
        let carrying = self.execution.carrying.as_ref();
        if self.is_fetched(consumers) || carrying.is_some_and(|it| it.wants_on_host(consumers)) {
            destinations.push(None);
        }
        destinations.sort_unstable();
        destinations.dedup();
        destinations
    }

    /// Gives an output that has arrived on a device, or else on the host, to everyone who waits for
    /// it there, and launches the stages that then have all their inputs.
    pub(super) fn hand_out(
        &mut self,
        origin: StageOutput,
        datum: &Datum,
        arrived_on: Option<usize>,
    ) {
        let consumers = self.consumers(origin);
        let stayed = self.execution.slot[origin.stage].operands.stays[origin.output];
        for &reader in &consumers.readers {
            let planned_route = self.route(origin.stage, reader);
            // An output that did not stay on its device serves every reader from host memory.
            let waits_here = !stayed || self.destination(planned_route, reader) == arrived_on;
            let state = &mut self.execution.slot[reader.stage];
            if !state.needed || !waits_here {
                continue;
            }
            let route = if arrived_on.is_some() {
                planned_route
            } else {
                Route::Host
            };
            self.execution.routes[route as usize] += 1;
            state.operands.inputs[reader.input] = datum.clone();
            state.missing_inputs -= 1;
            if state.missing_inputs == 0 {
                self.launch(reader.stage);
            }
        }
        if let Datum::Host(value) = datum {
            self.store_results(consumers, value);
        }
    }

    /// Puts a value in the context, as each of the network's outputs that returns it.
    fn store_results(&mut self, consumers: &Consumers, value: &Value) {
        if let Some(carrying) = &mut self.execution.carrying {
            carrying.offer(consumers, value);
        }
        for &result in &consumers.results {
            self.context.outputs[result] = value.clone();
        }
    }
}
