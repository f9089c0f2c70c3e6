//! Carries a [`State`]'s values through one request: decides where they will be, and collects the
//! new ones. The state itself changes only once the request has succeeded.

use std::sync::Arc;

use tindra_backend::device::{Datum, Resident};
use tindra_ir::{Bindings, Type, Value};
use tindra_pool::memory::Charge;

use crate::context::{BoundLink, OutputDemand};
use crate::deployment::{Consumers, Deployment, Slot};
use crate::devices::Devices;
use crate::state::{HeldValue, Residence};
use crate::{Context, Error, Result, State};

pub(super) struct Carrying {
    /// By the network's output.
    link_from: Vec<Option<usize>>,
    /// By link: where its new value is to stay, unless on the host.
    residences: Vec<Option<Residence>>,
    /// By link.
    new_values: Vec<Option<HeldValue>>,
    charges: Vec<Charge>,
}

impl Carrying {
    /// Chooses the device of each stage, and reserves the memory of the values that will stay.
    pub(super) fn plan(
        deployment: &Deployment,
        devices: &Devices,
        slot: &mut Slot,
        context: &Context,
        state: &State,
    ) -> Result<Self> {
        pin_stages(deployment, devices, slot, &context.links, state)?;
        let mut carrying = Self {
            link_from: vec![None; context.demands.len()],
            residences: vec![None; context.links.len()],
            new_values: vec![None; context.links.len()],
            charges: Vec::new(),
        };
        for (index, link) in context.links.iter().enumerate() {
            carrying.link_from[link.output] = Some(index);
        }

        // A value stays on the device that computes it, if all that will read it run there.
        let device_of = |stage: usize| deployment.replica_set(slot, stage).device;
        for (index, stage) in deployment.stages.iter().enumerate() {
            let device = &devices.all[device_of(index)];
            let results = stage.outputs.iter().flat_map(|output| &output.results);
            for link in results.filter_map(|&result| carrying.link_from[result]) {
                let BoundLink { input, output } = context.links[link];
                let next = &deployment.inputs[input];
                let is_read_here = next.results.is_empty()
                    && next
                        .readers
                        .iter()
                        .all(|reader| device_of(reader.stage) == device_of(index));
                let signature = &deployment.ports.signature;
                let ty = signature.outputs()[output].ty();
                let shape = foreseen_shape(ty, &context.sizes);
                let is_sequence = matches!(ty, Type::Sequence(_));
                let cache_bytes = state
                    .cache_bytes(link, context.growth)
                    .filter(|_| is_sequence);
                let tensor_bytes = || ty.dtype().bytes_for(shape.as_ref()?);
                // What cannot be measured beforehand goes to the host.
                let Some(bytes) = cache_bytes.or_else(tensor_bytes) else {
                    continue;
                };
                let is_optional = matches!(signature.inputs()[input].ty(), Type::Optional(_));
                if !is_read_here || is_optional || !device.info.keeps_values() {
                    continue;
                }
                if let Some(budget) = &device.budget {
                    let charge = budget.charge(bytes).map_err(|cause| device.error(cause))?;
                    carrying.charges.push(charge);
                }
                carrying.residences[link] = Some(Residence {
                    device: device.device.clone(),
                    shape,
                });
            }
        }
        Ok(carrying)
    }

    fn links_from<'a>(&'a self, consumers: &'a Consumers) -> impl Iterator<Item = usize> + 'a {
        consumers
            .results
            .iter()
            .filter_map(|&result| self.link_from[result])
    }

    /// Whether the state wants a value on the device that computes it.
    pub(super) fn wants_resident(&self, consumers: &Consumers) -> bool {
        self.links_from(consumers)
            .any(|link| self.residences[link].is_some())
    }

    pub(super) fn wants_on_host(&self, consumers: &Consumers) -> bool {
        self.links_from(consumers)
            .any(|link| self.residences[link].is_none())
    }

    pub(super) fn offer_resident(&mut self, consumers: &Consumers, value: &Resident) {
        for link in consumers
            .results
            .iter()
            .filter_map(|&result| self.link_from[result])
        {
            if let Some(residence) = &self.residences[link] {
                self.new_values[link] = Some(HeldValue::Resident(value.clone(), residence.clone()));
            }
        }
    }

    /// A value that has stayed on its device may come to the host later, and is then not taken.
    pub(super) fn offer(&mut self, consumers: &Consumers, value: &Value) {
        for link in consumers
            .results
            .iter()
            .filter_map(|&result| self.link_from[result])
        {
            self.new_values[link].get_or_insert_with(|| HeldValue::Host(value.clone()));
        }
    }

    /// Gives the state the values of a request that has succeeded.
    pub(super) fn commit(self, context: &mut Context) {
        for link in &context.links {
            if context.demands[link.output] != OutputDemand::Fetch {
                context.outputs[link.output] = Value::None;
            }
        }
        let values = self.new_values.into_iter().collect::<Option<_>>();
        let values = values.expect("every linked output is computed");
        if let Some(state) = &mut context.state {
            state.advance(values, self.charges, context.growth);
        }
    }
}

/// The resident value that feeds one of the network's inputs, if one does.
pub(super) fn resident_input(context: &Context, name: &str) -> Option<Datum> {
    let state = context.state.as_ref()?;
    match state.values.get(state.link_to(name)?)? {
        HeldValue::Resident(value, _) => Some(Datum::Device(value.clone())),
        HeldValue::Host(_) => None,
    }
}

fn foreseen_shape(ty: &Type, sizes: &Bindings) -> Option<Vec<usize>> {
    ty.shape()?
        .iter()
        .map(|size| sizes.size(size).ok())
        .collect()
}

/// Sends each stage that reads a resident value to the device that holds it.
fn pin_stages(
    deployment: &Deployment,
    devices: &Devices,
    slot: &mut Slot,
    links: &[BoundLink],
    state: &State,
) -> Result<()> {
    if !deployment.binds_slots() {
        for (stage, own) in deployment.stages.iter().zip(slot.iter_mut()) {
            own.replica_set = stage.choose_replica_set(devices);
        }
    }
    for (link, value) in links.iter().zip(&state.values) {
        let HeldValue::Resident(_, residence) = value else {
            continue;
        };
        let misplaced = || {
            let name = deployment.ports.signature.inputs()[link.input].name();
            let device = residence.device.name();
            let problem =
                format!("has its state on device {device:?}, where the model does not read it");
            Error::input(name, problem)
        };
        let consumers = &deployment.inputs[link.input];
        if !consumers.results.is_empty() {
            return Err(misplaced());
        }
        for reader in &consumers.readers {
            let mut sets = deployment.stages[reader.stage].replica_sets.iter();
            let holder = sets
                .position(|set| Arc::ptr_eq(&devices.all[set.device].device, &residence.device));
            slot[reader.stage].replica_set = holder.ok_or_else(misplaced)?;
        }
    }
    Ok(())
}
