//! Tensors that grow at their end without being copied.
//!
//! A tensor never changes, but several may be views of one buffer that end at different places. The
//! room after the longest belongs to nobody, and whoever claims it first may write there. So
//! appending to the latest tensor is done in place, and appending to any other copies it.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tindra_backend::Result;
use tindra_interpreter::shared::Charge;
use tindra_ir::{Element, Tensor};

use super::Pages;

/// Whether memory costs nothing until it is touched, and addresses are plentiful.
const IS_ROOM_FREE: bool = cfg!(all(
    target_os = "linux",
    target_pointer_width = "64",
    not(sanitized)
));
/// The least room of a buffer, where that is free.
const LEAST_ROOM: usize = 8 << 20;

struct Buffer {
    pages: Pages,
    /// The bytes that some view has, or had.
    claimed: AtomicUsize,
}

struct View<T> {
    buffer: Arc<Buffer>,
    length: usize,
    _charge: Option<Charge>,
    elements: PhantomData<T>,
}

impl<T> AsRef<[T]> for View<T> {
    fn as_ref(&self) -> &[T] {
        // SAFETY: these elements were written before the view became a tensor, and never again.
        unsafe { std::slice::from_raw_parts(self.buffer.pages.start().cast(), self.length) }
    }
}

/// Room for a tensor, whose first elements may be there already.
pub struct Extension<T> {
    view: View<T>,
    /// The elements that are there.
    pub present: usize,
}

impl<T: Element> Extension<T> {
    /// Room for `length` elements, of which the first `kept` are to be those of `old`.
    pub fn of(old: Option<&Tensor>, kept: usize, length: usize) -> Result<Self> {
        let [kept_bytes, bytes] = [kept, length].map(|count| count.saturating_mul(size_of::<T>()));
        let earlier = old.and_then(Tensor::shared_owner::<View<T>>);
        // Only the order of claims matters. The elements are published by whoever hands a tensor
        // on.
        let claim = |buffer: &Buffer| {
            let order = Ordering::Relaxed;
            bytes <= buffer.pages.len()
                && buffer
                    .claimed
                    .compare_exchange(kept_bytes, bytes, order, order)
                    .is_ok()
        };
        let (buffer, present) = match earlier {
            Some(view) if kept <= view.length && (length == kept || claim(&view.buffer)) => {
                (view.buffer.clone(), kept)
            }
            _ => (Arc::new(Buffer::new(bytes)?), 0),
        };
        let view = View {
            buffer,
            length,
            _charge: None,
            elements: PhantomData,
        };
        Ok(Self { view, present })
    }

    /// The elements from [`Self::present`] on may be written through this.
    pub fn start(&self) -> *mut T {
        self.view.buffer.pages.start().cast()
    }

    /// # Safety
    /// All elements must have been written, and none may be written again.
    pub unsafe fn finish(self, shape: &[usize], charge: Option<Charge>) -> Result<Tensor> {
        Ok(Tensor::from_shared(
            shape,
            View {
                _charge: charge,
                ..self.view
            },
        )?)
    }
}

impl Buffer {
    /// A buffer of which so many bytes are claimed.
    fn new(bytes: usize) -> Result<Self> {
        let modest = || Pages::small(bytes.saturating_add(bytes / 2));
        let pages = if IS_ROOM_FREE && bytes > 0 {
            Pages::small(bytes.saturating_mul(4).max(LEAST_ROOM)).or_else(|_| modest())?
        } else {
            modest()?
        };
        // A huge page would be mostly empty.
        pages.advise(0..pages.len(), false);
        Ok(Self {
            pages,
            claimed: AtomicUsize::new(bytes),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(old: Option<&Tensor>, kept: usize, new: f32) -> (Tensor, bool) {
        let extension = Extension::<f32>::of(old, kept, kept + 1).unwrap();
        let is_in_place = extension.present > 0;
        let mut elements = old.map_or(Vec::new(), |old| old.as_slice().unwrap()[..kept].to_vec());
        elements.push(new);
        for (at, &element) in elements.iter().enumerate().skip(extension.present) {
            // SAFETY: it is within the room.
            unsafe { extension.start().add(at).write(element) };
        }
        // SAFETY: all were written.
        (
            unsafe { extension.finish(&[kept + 1], None) }.unwrap(),
            is_in_place,
        )
    }

    #[test]
    fn only_the_first_to_append_does_so_in_place() {
        let (one, _) = append(None, 0, 1.0);
        let (two, _) = append(Some(&one), 1, 2.0);
        let (three, is_in_place) = append(Some(&two), 2, 3.0);
        assert!(is_in_place);
        let (fork, is_in_place) = append(Some(&two), 2, 4.0);
        assert!(!is_in_place);
        let (cut, is_in_place) = append(Some(&three), 1, 5.0);
        assert!(!is_in_place);
        assert_eq!(three.as_slice::<f32>().unwrap(), [1.0, 2.0, 3.0]);
        assert_eq!(fork.as_slice::<f32>().unwrap(), [1.0, 2.0, 4.0]);
        assert_eq!(cut.as_slice::<f32>().unwrap(), [1.0, 5.0]);
    }
}
