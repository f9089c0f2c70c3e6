//! The rules that every plan must pass. Each can be called alone, on [`Outline`]s from any source.
//!
//! ```
//! use tindra_partitioner::{BackendSpec, DeviceSpec, Error, Footprint, Outline, validate};
//!
//! let devices = [DeviceSpec::new("npu0", &BackendSpec::new("npu")).with_memory(1000)];
//! let footprint = Footprint::new(600, 0);
//! let outlines = ["a", "b"].map(|name| Outline::new(name, "npu").with_footprint(footprint));
//! assert!(validate::count(&outlines, &devices).is_ok());
//!
//! // Both are on logical device 0, where they do not fit together.
//! let refused = validate::memory(&outlines, &devices, 1);
//! assert!(matches!(refused, Err(Error::OutOfMemory { needed: 1200, limit: 1000, .. })));
//! ```

mod resources;
mod shape;

pub use resources::{count, memory, peer_inputs};
pub use shape::shape;
pub(crate) use shape::topological_order;

use crate::{DeviceSpec, Outline, Result};

/// Checks every rule.
pub fn all(
    outlines: &[Outline],
    devices: &[DeviceSpec],
    slots: usize,
    peer_transfers: bool,
) -> Result<()> {
    shape(outlines)?;
    count(outlines, devices)?;
    memory(outlines, devices, slots)?;
    peer_inputs(outlines, devices, slots, peer_transfers)
}
