//! Indices that come from data, and so are checked as they are used.

use std::sync::{Mutex, PoisonError};

use tindra_backend::{Error, Result};

/// Turns indices into positions, and remembers the least that was out of range.
#[derive(Default)]
pub struct IndexCheck(Mutex<Option<(i64, usize)>>);

impl IndexCheck {
    /// The position of an index, which counts from the end if it is negative. `None` if an axis of
    /// this size does not have it.
    #[inline(always)]
    pub fn position(&self, index: i64, size: usize) -> Option<usize> {
        // Negative indices are rare, so one comparison clears nearly all.
        if (index as u64) < size as u64 {
            return Some(index as usize);
        }
        let position = index.wrapping_add(size as i64) as u64;
        if index < 0 && position < size as u64 {
            return Some(position as usize);
        }
        self.refuse(index, size);
        None
    }

    #[cold]
    fn refuse(&self, index: i64, size: usize) {
        let mut least = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *least = Some(least.map_or((index, size), |other| other.min((index, size))));
    }

    /// Fails if any index so far was out of range.
    pub fn outcome(&self) -> Result<()> {
        match *self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            None => Ok(()),
            Some((index, size)) => Err(Error::invalid(format!(
                "index {index} is out of range for an axis of size {size}"
            ))),
        }
    }
}

/// Calls a function whose only generic parameter is an unsigned integer of so many bytes.
macro_rules! by_width {
    ($bytes:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match $bytes {
            1 => $function::<u8>($($argument),*),
            2 => $function::<u16>($($argument),*),
            4 => $function::<u32>($($argument),*),
            _ => $function::<u64>($($argument),*),
        }
    };
}

pub(crate) use by_width;
