//! What Tindra's own backends need to update tensors in place, and to account for their memory.

use std::any::Any;
use std::sync::Arc;

use super::storage::Storage;
use super::{Tensor, byte_length};
use crate::error::{Error, Result};

impl Tensor {
    /// Whether it can be written without being copied first.
    #[doc(hidden)]
    pub fn is_exclusive(&mut self) -> bool {
        self.sole_buffer().is_some()
    }

    /// Gives it a shape with more elements. The old ones stay first, and the new ones are zero.
    /// Growing again and again takes amortized linear time.
    #[doc(hidden)]
    pub fn grow(&mut self, shape: &[usize]) -> Result<()> {
        let bytes = byte_length(self.dtype, shape)?;
        self.bytes_mut()?;
        let buffer = self.sole_buffer().expect("writing made it exclusive");
        if !buffer.try_set_length(bytes) {
            return Err(Error::TooLarge(format!("cannot allocate {bytes} bytes")));
        }
        self.shape = shape.into();
        Ok(())
    }

    /// Has an exclusive tensor hold `guard` until its elements are freed, in place of any other.
    #[doc(hidden)]
    pub fn set_guard(&mut self, guard: Option<Box<dyn Any + Send + Sync>>) {
        if let Some(Storage::Owned(_, held)) = Arc::get_mut(&mut self.storage) {
            *held = guard;
        }
    }

    /// Drops it, as [`free_gradually`] does a vector.
    #[doc(hidden)]
    pub fn free_gradually(mut self, pause: &dyn Fn()) {
        if let Some(buffer) = self.sole_buffer() {
            buffer.free_gradually(pause);
        }
    }
}

/// Frees most of a large vector a megabyte at a time, and calls `pause` in between. The system
/// takes tens of milliseconds to unmap a gigabyte.
#[doc(hidden)]
pub fn free_gradually<T>(elements: &mut Vec<T>, pause: &dyn Fn()) {
    let step = (1 << 20) / size_of::<T>().max(1);
    let start = elements.as_ptr();
    // An allocator that moves the elements to shrink them would make this quadratic.
    while elements.len() > 4 * step && elements.as_ptr() == start {
        elements.truncate(elements.len() - step);
        elements.shrink_to_fit();
        pause();
    }
}
