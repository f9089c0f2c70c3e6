//! The rules that every plan must pass. Each can be called alone, on [`Outline`]s from any source.
//!
//! ```
//! use tindra_partitioner::{Backend, Device, Error, Footprint, Outline, validate};
//!
//! let devices = [Device::new("npu0", &Backend::new("npu")).with_memory(1000)];
//! let outlines = ["a", "b"].map(|name| Outline::new(name, "npu").with_footprint(Footprint::new(600, 0)));
//! assert!(validate::count(&outlines, &devices).is_ok());
//! assert!(matches!(validate::memory(&outlines, &devices, 1), Err(Error::OutOfMemory { needed: 1200, limit: 1000, .. })));
//! ```

mod resources;
mod shape;

pub use resources::{count, memory, peer_inputs};
pub use shape::shape;
pub(crate) use shape::topological_order;

use crate::{Device, Outline, Result};

/// Checks every rule.
pub fn all(outlines: &[Outline], devices: &[Device], slots: usize, peer_transfers: bool) -> Result<()> {
    shape(outlines)?;
    count(outlines, devices)?;
    memory(outlines, devices, slots)?;
    peer_inputs(outlines, devices, slots, peer_transfers)
}
