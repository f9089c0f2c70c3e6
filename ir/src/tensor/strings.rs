//! Tensors of strings. Their bytes are each string's length, as a little-endian `u32`, and then its
//! text. So bytes that are all zero are empty strings.

use std::sync::Arc;

use super::storage::{Buffer, Storage};
use super::{DType, Tensor, byte_length};
use crate::error::{Error, Result, ensure, invalid};

/// The text of the first string, and the bytes after it.
fn split_first(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*length) as usize)
}

impl Tensor {
    /// A tensor of [strings](DType::String). Fails if the shape has another number of elements, or
    /// a string has 4 GiB.
    ///
    /// ```
    /// let tensor = tindra_ir::Tensor::from_strings(&[2, 1], ["Zürich", "東京"])?;
    /// assert_eq!(tensor.strings()?.last(), Some("東京"));
    /// # Ok::<(), tindra_ir::Error>(())
    /// ```
    pub fn from_strings(
        shape: &[usize],
        strings: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        byte_length(DType::String, shape)?;
        let too_large = || Error::TooLarge(format!("the strings of {shape:?} are too long"));
        let mut bytes = Vec::new();
        let mut given = 0;
        for string in strings {
            let text = string.as_ref().as_bytes();
            let length = u32::try_from(text.len()).map_err(|_| too_large())?;
            bytes
                .try_reserve(size_of::<u32>() + text.len())
                .map_err(|_| too_large())?;
            bytes.extend(length.to_le_bytes());
            bytes.extend(text);
            given += 1;
        }
        let needed: usize = shape.iter().product();
        ensure!(
            needed == given,
            "shape {shape:?} needs {needed} elements, but {given} were given"
        );
        Ok(Self {
            dtype: DType::String,
            shape: shape.into(),
            storage: Arc::new(Storage::owned(Buffer::Words1(bytes))),
        })
    }

    pub(super) fn from_string_bytes(shape: &[usize], mut bytes: &[u8]) -> Result<Self> {
        let mut problem = None;
        let strings = std::iter::from_fn(|| {
            let Some((text, rest)) = split_first(bytes) else {
                problem = (!bytes.is_empty()).then_some("a string is cut short");
                return None;
            };
            bytes = rest;
            let text = str::from_utf8(text).ok();
            problem = text.is_none().then_some("a string is not UTF-8");
            text
        });
        let tensor = Self::from_strings(shape, strings);
        problem.map_or(tensor, |problem| Err(invalid!("{problem}")))
    }

    /// The elements in row-major order, if they are strings.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &str> + Clone> {
        ensure!(
            self.dtype == DType::String,
            "the tensor holds {}, not strings",
            self.dtype
        );
        let mut bytes = self.bytes();
        Ok((0..self.len()).map(move |_| {
            let (text, rest) = split_first(bytes).unwrap_or_default();
            bytes = rest;
            str::from_utf8(text).unwrap_or_default()
        }))
    }
}
