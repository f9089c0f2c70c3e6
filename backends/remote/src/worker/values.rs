//! Values that the worker keeps for a client, and what they are charged.

use std::sync::Arc;

use tindra_ir::Value;
use tindra_pool::memory::{Charge, value_bytes};

use super::call::PackedReply;
use crate::wire::Packer;
use crate::wire::proto::{Failure, reply};

/// A value that a session keeps. It stays in the worker's own memory, whatever the device.
pub struct KeptValue {
    pub value: Value,
    pub charges: TensorCharges,
}

/// What some tensors are charged while the worker holds them.
pub struct TensorCharges {
    /// Their bytes, against the device's budget.
    pub memory: Charge,
    /// Their records, as [bookkeeping](super::session::Session::charge_bookkeeping).
    pub records: Charge,
}

impl KeptValue {
    /// The reply that sends the value. It stays charged until that has been sent.
    pub fn into_reply(self: Arc<Self>) -> Result<PackedReply, Failure> {
        let mut packer = Packer::default();
        let value = packer.value(&self.value)?;
        Ok(PackedReply {
            kind: reply::Kind::Value(value),
            packer,
            held: Some(Box::new(self)),
        })
    }
}

pub fn bytes_of_all(values: &[Value]) -> usize {
    values
        .iter()
        .map(value_bytes)
        .fold(0, usize::saturating_add)
}
