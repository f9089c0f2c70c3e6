//! Weights stay in their file until a backend wants them. It can then read them a piece at a time
//! straight into its own layout, so that they never exist twice.

use std::{fmt, io, sync::Arc};

use smallvec::SmallVec;

use super::{DType, Tensor, byte_length};
use crate::error::{Error, Result, ensure};

/// Bytes that can be read at any offset, from any thread: an open file, or a model in memory.
pub trait ByteSource: Send + Sync {
    /// Fills all of `into` from `offset` on.
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
}

/// A shared handle to a tensor that is known at load time, in memory or still in its source.
#[derive(Clone)]
pub struct Constant(Arc<ConstantData>);

enum ConstantData {
    Memory(Tensor),
    Source {
        dtype: DType,
        shape: SmallVec<[usize; 4]>,
        source: Arc<dyn ByteSource>,
        offset: u64,
    },
}

/// The source of a [placeholder](Constant::placeholder).
struct Taken;

impl ByteSource for Taken {
    fn read_at(&self, _: u64, _: &mut [u8]) -> io::Result<()> {
        Err(io::Error::other(
            "the constant was already taken out of its graph",
        ))
    }
}

impl Constant {
    /// A constant whose little-endian bytes start at `offset` in `source`. Nothing is read yet.
    /// Fails if its size or its end cannot be addressed.
    pub fn deferred(
        dtype: DType,
        shape: &[usize],
        source: Arc<dyn ByteSource>,
        offset: u64,
    ) -> Result<Self> {
        ensure!(dtype != DType::String, "strings cannot be left in a file");
        let length = byte_length(dtype, shape)?;
        ensure!(
            offset.checked_add(length as u64).is_some(),
            "offset {offset} lies beyond any file"
        );
        Ok(Self(Arc::new(ConstantData::Source {
            dtype,
            shape: shape.into(),
            source,
            offset,
        })))
    }

    /// A constant of the same type that cannot be read.
    pub(crate) fn placeholder(&self) -> Self {
        Self(Arc::new(ConstantData::Source {
            dtype: self.dtype(),
            shape: self.shape().into(),
            source: Arc::new(Taken),
            offset: 0,
        }))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        match &*self.0 {
            ConstantData::Memory(tensor) => tensor.dtype(),
            ConstantData::Source { dtype, .. } => *dtype,
        }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        match &*self.0 {
            ConstantData::Memory(tensor) => tensor.shape(),
            ConstantData::Source { shape, .. } => shape,
        }
    }

    /// The bytes that the elements take.
    pub fn byte_length(&self) -> usize {
        if let Some(tensor) = self.in_memory() {
            return tensor.bytes().len();
        }
        self.dtype()
            .bytes_for(self.shape())
            .expect("checked when the constant was made")
    }

    /// The tensor, if it is in memory.
    pub fn in_memory(&self) -> Option<&Tensor> {
        match &*self.0 {
            ConstantData::Memory(tensor) => Some(tensor),
            ConstantData::Source { .. } => None,
        }
    }

    /// The whole tensor. One that is not in memory is read anew by each call. Fails if its source
    /// or the allocation does.
    pub fn load(&self) -> Result<Tensor> {
        if let Some(tensor) = self.in_memory() {
            return Ok(tensor.clone());
        }
        let mut tensor = Tensor::zeros(self.dtype(), self.shape())?;
        self.read(0, tensor.bytes_mut()?)?;
        tensor.with_clean_bools()
    }

    /// Fills `into` with the bytes from byte `start` on. They come as stored, so a true `bool` may
    /// be any byte but 0. Fails beyond the end, or if the source does.
    pub fn read(&self, start: usize, into: &mut [u8]) -> Result<()> {
        let end = start.saturating_add(into.len());
        ensure!(
            end <= self.byte_length(),
            "bytes {start} to {end} lie outside {self:?}"
        );
        match &*self.0 {
            ConstantData::Memory(tensor) => into.copy_from_slice(&tensor.bytes()[start..end]),
            ConstantData::Source { source, offset, .. } => {
                source
                    .read_at(offset + start as u64, into)
                    .map_err(|error| Error::Read(error.to_string()))?;
            }
        }
        Ok(())
    }

    /// The same elements under another shape, without reading them. Fails if their number differs.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        match &*self.0 {
            ConstantData::Memory(tensor) => tensor.clone().reshape(shape).map(Self::from),
            ConstantData::Source {
                dtype,
                shape: old,
                source,
                offset,
            } => {
                let reshaped = Self::deferred(*dtype, shape, source.clone(), *offset)?;
                let same_count = shape.iter().product::<usize>() == old.iter().product();
                ensure!(same_count, "cannot reshape {old:?} to {shape:?}");
                Ok(reshaped)
            }
        }
    }

    /// A number that clones of this handle share, and no other live constant has.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl From<Tensor> for Constant {
    fn from(tensor: Tensor) -> Self {
        Self(Arc::new(ConstantData::Memory(tensor)))
    }
}

/// Constants are equal if they are one handle, or both in memory with the same bits. Nothing is
/// read to decide.
impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || self
                .in_memory()
                .is_some_and(|tensor| other.in_memory() == Some(tensor))
    }
}

impl fmt::Debug for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.in_memory() {
            Some(tensor) => tensor.fmt(f),
            None => write!(f, "{}{:?}", self.dtype(), self.shape()),
        }
    }
}
