//! Where a request's values go: from its inputs, between its stages by their routes, and to its
//! outputs.


use smallvec::SmallVec;
use tindra_backend::device::{Datum, Operands, Resident};
use tindra_ir::{DType, Tensor, Value};

use super::Request;
use super::executor::Execution;
use crate::clock::Instant;
use crate::context::Want;
use crate::deployment::{Outlet, Reader};
use crate::{Context, Route};

/// One output of one stage.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    stage: usize,
    output: usize,
}

pub(super) enum Launch {
    Stage {
        stage: usize,
        site: usize,
        operands: Operands,
    },
    /// From one device to another, or else to the host.
    Copy {
        origin: Origin,
        value: Resident,
        from: usize,
        to: Option<usize>,
    },
}

pub(super) type Launches = SmallVec<[Launch; 1]>;

/// A request that is still going, under its lock.
pub(super) struct Flow<'a> {
    pub(super) request: &'a Request,
    pub(super) execution: &'a mut Execution,
    pub(super) context: &'a mut Context,
    pub(super) launches: &'a mut Launches,
}

impl<'a> Flow<'a> {
    /// Finds the stages that are needed, gives out the inputs, and launches those stages that wait
    /// for no other.
    pub(super) fn begin(&mut self) {
        let deployment = &self.request.deployment;
        for (index, stage) in deployment.stages.iter().enumerate().rev() {
            let needed =
                stage.has_effect || stage.outputs.iter().any(|outlet| self.is_needed(outlet));
            let berth = &mut self.execution.slot[index];
            (berth.needed, berth.missing_inputs) = (needed, stage.awaited);
        }
        for (input, outlet) in deployment.inputs.iter().enumerate() {
            let value = std::mem::replace(&mut self.context.bound_inputs[input], Value::None);
            for reader in &outlet.readers {
                self.execution.slot[reader.stage].operands.inputs[reader.input] =
                    Datum::Host(value.clone());
            }
            self.fetch(outlet, &value);
        }
        for (symbol, reader) in &deployment.size_readers {
            // An empty tensor can always be made; failing that, the stage would refuse the missing
            // input.
            let carrier = self
                .context
                .sizes
                .get(symbol)
                .and_then(|size| Tensor::zeros(DType::F32, &[0, size]).ok());
            self.execution.slot[reader.stage].operands.inputs[reader.input] =
                Datum::Host(carrier.map_or(Value::None, Value::from));
        }
        for (index, stage) in deployment.stages.iter().enumerate() {
            if stage.awaited == 0 && self.execution.slot[index].needed {
                self.launch(index);
            }
        }
    }

    fn is_needed(&self, outlet: &Outlet) -> bool {
        outlet
            .results
            .iter()
            .any(|&result| self.context.wants[result] != Want::Nothing)
            || self.readers(outlet).next().is_some()
    }

    fn is_fetched(&self, outlet: &Outlet) -> bool {
        outlet
            .results
            .iter()
            .any(|&result| self.context.wants[result] == Want::Fetch)
    }

    fn readers(&self, outlet: &Outlet) -> impl Iterator<Item = Reader> {
        outlet
            .readers
            .iter()
            .copied()
            .filter(|reader| self.execution.slot[reader.stage].needed)
    }

    fn outlet(&self, origin: Origin) -> &'a Outlet {
        &self.request.deployment.stages[origin.stage].outputs[origin.output]
    }

    fn device(&self, stage: usize) -> usize {
        self.request
            .deployment
            .site(&self.execution.slot, stage)
            .device
    }

    /// The route to a reader, and the device that it must find the value on; `None` for the host.
    fn route(&self, from: usize, reader: Reader) -> (Route, Option<usize>) {
        let route = self.request.deployment.route(
            &self.request.host.devices,
            &self.execution.slot,
            from,
            reader.stage,
        );
        (
            route,
            (route != Route::Host).then(|| self.device(reader.stage)),
        )
    }

    fn launch(&mut self, index: usize) {
        let (deployment, devices) = (&self.request.deployment, &self.request.host.devices);
        let stage = &deployment.stages[index];
        if !deployment.binds_slots() {
            self.execution.slot[index].site =
                devices.choose(stage.sites.iter().map(|site| site.device));
        }
        let mut operands = std::mem::take(&mut self.execution.slot[index].operands);
        for (output, outlet) in stage.outputs.iter().enumerate() {
            operands.stays[output] = self
                .readers(outlet)
                .any(|reader| self.route(index, reader).0 != Route::Host);
            // The last result's memory is offered for reuse, which needs it to have no other owner.
            for &result in outlet.results.iter().rev() {
                let earlier = std::mem::replace(&mut self.context.outputs[result], Value::None);
                operands.outputs[output] = Datum::Host(earlier);
            }
        }
        devices.all[self.device(index)].run_began();
        let berth = &mut self.execution.slot[index];
        berth.launched = Some(Instant::now());
        self.launches.push(Launch::Stage {
            stage: index,
            site: berth.site,
            operands,
        });
    }

    /// Sends on the outputs of a stage that has succeeded.
    pub(super) fn pass_on(&mut self, stage: usize) {
        let from = self.device(stage);
        for output in 0..self.request.deployment.stages[stage].outputs.len() {
            let origin = Origin { stage, output };
            let datum = std::mem::take(&mut self.execution.slot[stage].operands.outputs[output]);
            // A device may leave in host memory what it was asked to keep. Every reader then takes
            // it from there.
            self.execution.slot[stage].operands.stays[output] = matches!(datum, Datum::Device(_));
            let Datum::Device(value) = &datum else {
                self.hand_out(origin, &datum, None);
                self.execution.slot[stage].operands.outputs[output] = datum;
                continue;
            };
            let outlet = self.outlet(origin);
            let mut places: SmallVec<[_; 4]> = self
                .readers(outlet)
                .map(|reader| self.route(stage, reader).1)
                .collect();
            places.extend(self.is_fetched(outlet).then_some(None));
            places.sort_unstable();
            places.dedup();
            for to in places {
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

    /// Gives a value to everyone who waits for it on that device, or else on the host.
    pub(super) fn hand_out(&mut self, origin: Origin, datum: &Datum, place: Option<usize>) {
        let outlet = self.outlet(origin);
        let stayed = self.execution.slot[origin.stage].operands.stays[origin.output];
        for &reader in &outlet.readers {
            let (route, wanted) = self.route(origin.stage, reader);
            let berth = &mut self.execution.slot[reader.stage];
            if berth.needed && (wanted == place || !stayed) {
                self.execution.routes
                    [if place.is_none() { Route::Host } else { route } as usize] += 1;
                berth.operands.inputs[reader.input] = datum.clone();
                berth.missing_inputs -= 1;
                if berth.missing_inputs == 0 {
                    self.launch(reader.stage);
                }
            }
        }
        if let Datum::Host(value) = datum {
            self.fetch(outlet, value);
        }
    }

    fn fetch(&mut self, outlet: &Outlet, value: &Value) {
        for &result in &outlet.results {
            self.context.outputs[result] = value.clone();
        }
    }
}
