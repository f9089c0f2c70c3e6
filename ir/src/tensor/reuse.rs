//! What Tindra's own backends need to update tensors in place, and to account for their memory.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::storage::Storage;
use super::{DType, Tensor, byte_length};
use crate::error::{Error, Result};

/// Clearing or freeing this much takes a fraction of a millisecond.
pub(super) const STEP_BYTES: usize = 1 << 20;

/// The sizes that glibc may take from its heap and clear at one go, which takes up to 20 ms. Larger
/// ones get fresh pages, which the system clears as they are touched.
const CLEARED_BY_ALLOCATOR: Range<usize> = STEP_BYTES..33 << 20;

impl Tensor {
    /// Whether it can be written without being copied first.
    #[doc(hidden)]
    pub fn is_exclusive(&mut self) -> bool {
        self.sole_buffer().is_some()
    }

    /// The owner that was given to [`Self::from_shared`], if it is of this type.
    #[doc(hidden)]
    pub fn shared_owner<O: Any>(&self) -> Option<&O> {
        match &*self.storage {
            Storage::Shared(shared) => shared.owner().downcast_ref(),
            Storage::Owned(..) => None,
        }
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

    /// As [`Self::zeros`], but calls `pause` after each megabyte that it has to clear.
    #[doc(hidden)]
    pub fn zeros_gradually(dtype: DType, shape: &[usize], pause: &dyn Fn()) -> Result<Self> {
        if !CLEARED_BY_ALLOCATOR.contains(&byte_length(dtype, shape)?) {
            return Self::zeros(dtype, shape);
        }
        let mut tensor = Self::zeros(dtype, &[0])?;
        tensor.recycle_gradually(shape, pause)?;
        Ok(tensor)
    }

    /// As [`Self::recycle`] for the same element type, but calls `pause` after each megabyte that
    /// it has to clear.
    #[doc(hidden)]
    pub fn recycle_gradually(&mut self, shape: &[usize], pause: &dyn Fn()) -> Result<()> {
        if self.dtype == DType::String {
            return self.recycle(self.dtype, shape);
        }
        let bytes = byte_length(self.dtype, shape)?;
        let growth = bytes.saturating_sub(self.bytes().len());
        let is_recycled = match self.sole_buffer() {
            Some(buffer) if growth < STEP_BYTES => buffer.try_resize(bytes),
            Some(buffer) if growth < CLEARED_BY_ALLOCATOR.end => {
                if !buffer.try_lengthen_gradually(bytes, pause) {
                    // The old elements are gone.
                    self.shape = [0][..].into();
                    return Err(Error::TooLarge(format!("cannot allocate {bytes} bytes")));
                }
                true
            }
            _ => false,
        };
        if is_recycled {
            self.shape = shape.into();
        } else {
            let fresh = Self::zeros_gradually(self.dtype, shape, pause)?;
            std::mem::replace(self, fresh).free_gradually(pause);
        }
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
    let step = STEP_BYTES / size_of::<T>().max(1);
    let start = elements.as_ptr();
    // An allocator that moves the elements to shrink them would make this quadratic.
    while elements.len() > 4 * step && elements.as_ptr() == start {
        elements.truncate(elements.len() - step);
        elements.shrink_to_fit();
        pause();
    }
}
