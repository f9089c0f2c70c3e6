//! A run's inputs as they come from its request, and its outputs as they go into its reply.

use std::sync::Arc;
use std::time::Duration;

use tindra_backend::device::Datum;
use tindra_backend::{Error, Result};
use tindra_ir::{Bindings, Value};
use tindra_pool::memory::{Charge, value_bytes};

use super::call::PackedReply;
use super::program::ServedProgram;
use super::session::Session;
use super::values::{KeptValue, TensorCharges, bytes_of_all};
use crate::wire::proto::{self, Failure, reply, value};
use crate::wire::{Packer, Unpacker};

/// A program, with inputs that fit its signature.
pub struct BoundInputs {
    pub program: Arc<ServedProgram>,
    pub inputs: Vec<Value>,
    pub sizes: Bindings,
    /// The inputs that were named by handles.
    pub kept_inputs: Vec<Arc<KeptValue>>,
}

pub fn bind(
    session: &Session,
    run: &proto::Run,
    mut tensors: Unpacker,
) -> Result<BoundInputs, Failure> {
    let program = session.program(run.program)?;
    let mut inputs = Vec::with_capacity(run.inputs.len());
    let mut kept_inputs = Vec::new();
    for input in &run.inputs {
        if let Some(value::Kind::Kept(proto::Kept { handle, .. })) = input.kind {
            let kept = session.value(handle)?;
            inputs.push(kept.value.clone());
            kept_inputs.push(kept);
        } else {
            inputs.push(tensors.value(input)?);
        }
    }
    let mut sizes = Bindings::new();
    program.signature.bind(&inputs, &mut sizes)?;
    Ok(BoundInputs {
        program,
        inputs,
        sizes,
        kept_inputs,
    })
}

pub fn host_values(outputs: Vec<Datum>) -> Result<Vec<Value>> {
    let on_host = |output| match output {
        Datum::Host(value) => Ok(value),
        Datum::Device(_) => Err(Error::Failed(
            "the device kept an output that it was to hand over".into(),
        )),
    };
    outputs.into_iter().map(on_host).collect()
}

/// Keeps some of the outputs and sends the rest. Nothing is kept unless all can be charged.
pub fn deliver(
    session: &Session,
    values: Vec<Value>,
    keep: &[bool],
    mut memory: Charge,
    busy: Duration,
) -> Result<PackedReply, Failure> {
    // Charge for the outputs as they turned out.
    session.device.resize(&mut memory, bytes_of_all(&values))?;
    let mut all_records = Vec::with_capacity(values.len());
    for value in &values {
        let count = 1 + value.parts().count();
        all_records.push(session.charge_records(count, 0)?);
    }

    // Each output takes its part of the charge along, into the session or into the reply.
    let mut packer = Packer::default();
    let mut outputs = Vec::new();
    let mut sent_charges = Vec::new();
    for (index, (value, records)) in values.into_iter().zip(all_records).enumerate() {
        let charges = TensorCharges {
            memory: memory.split(value_bytes(&value)),
            records,
        };
        if keep.get(index) == Some(&true) {
            outputs.push(session.keep_value(KeptValue { value, charges }));
        } else {
            sent_charges.push(charges);
            outputs.push(packer.value(&value)?);
        }
    }
    let kind = reply::Kind::Ran(proto::Ran {
        outputs,
        busy_nanos: busy.as_nanos() as u64,
    });
    Ok(PackedReply {
        kind,
        packer,
        held: Some(Box::new(sent_charges)),
    })
}
