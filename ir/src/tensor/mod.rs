//! Dense row-major arrays, and the handles through which graphs hold weights.

#[cfg(feature = "ndarray")]
mod arrays;
mod constant;
mod dtype;
mod reuse;
mod storage;
mod strings;

use std::{fmt, sync::Arc};

pub use constant::{ByteSource, Constant};
pub use dtype::{DType, Element};
pub use reuse::free_gradually;
use smallvec::SmallVec;
use storage::{Buffer, Storage};

use crate::error::{Error, Result, ensure, invalid};

/// A dense row-major array. Clones share their elements until one of them is written.
///
/// ```
/// let tensor = tindra_ir::Tensor::from_vec(&[2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
/// assert_eq!(tensor.as_slice::<f32>()?[2], 3.0);
/// # Ok::<(), tindra_ir::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: SmallVec<[usize; 4]>,
    storage: Arc<Storage>,
}

pub(crate) fn byte_length(dtype: DType, shape: &[usize]) -> Result<usize> {
    dtype
        .bytes_for(shape)
        .ok_or_else(|| Error::TooLarge(format!("a tensor of type {dtype}{shape:?} is too large")))
}

impl Tensor {
    fn with_storage(dtype: DType, shape: &[usize], storage: Storage) -> Result<Self> {
        let needed = byte_length(dtype, shape)?;
        let given = storage.bytes().len();
        let count = |bytes: usize| bytes * 8 / dtype.bits();
        ensure!(
            needed == given,
            "shape {shape:?} needs {} elements, but {} were given",
            count(needed),
            count(given)
        );
        Ok(Self {
            dtype,
            shape: shape.into(),
            storage: Arc::new(storage),
        })
    }

    /// Takes over a vector without copying it. Fails if the shape has another number of elements.
    pub fn from_vec<T: Element>(shape: &[usize], elements: Vec<T>) -> Result<Self> {
        Self::with_storage(T::DTYPE, shape, Storage::owned(T::into_buffer(elements)))
    }

    /// Copies a slice. Fails if the shape has another number of elements.
    pub fn from_slice<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self> {
        Self::from_vec(shape, elements.to_vec())
    }

    /// Shares a buffer, such as an `Arc<[f32]>` or a `&'static [i64]`, without copying it. Fails if
    /// the shape has another number of elements.
    pub fn from_shared<T: Element>(
        shape: &[usize],
        owner: impl AsRef<[T]> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::with_storage(T::DTYPE, shape, Storage::shared(owner))
    }

    /// Copies little-endian bytes, which need no alignment. Any `bool` that is not zero is true.
    /// Fails if the shape takes another number of bytes.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        if dtype == DType::String {
            return Self::from_string_bytes(shape, bytes);
        }
        let needed = byte_length(dtype, shape)?;
        ensure!(
            needed == bytes.len(),
            "{dtype}{shape:?} needs {needed} bytes, but {} were given",
            bytes.len()
        );
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.bytes_mut()?.copy_from_slice(bytes);
        tensor.with_clean_bools()
    }

    /// Makes every `bool` 0 or 1, as Rust requires.
    fn with_clean_bools(mut self) -> Result<Self> {
        if self.dtype == DType::Bool {
            for byte in self.bytes_mut()? {
                *byte = u8::from(*byte != 0);
            }
        }
        Ok(self)
    }

    /// A tensor whose bits are all zero. Memory that cannot be had is an error.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = byte_length(dtype, shape)?;
        let buffer = Buffer::zeroed(dtype, bytes).ok_or_else(|| {
            Error::TooLarge(format!(
                "cannot allocate {bytes} bytes for {dtype}{shape:?}"
            ))
        })?;
        Self::with_storage(dtype, shape, Storage::owned(buffer))
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self {
            shape: SmallVec::new(),
            ..Self::vector(vec![value])
        }
    }

    /// A tensor of rank 1 that takes over the vector.
    pub fn vector<T: Element>(elements: Vec<T>) -> Self {
        let shape = SmallVec::from_slice(&[elements.len()]);
        Self {
            dtype: T::DTYPE,
            shape,
            storage: Arc::new(Storage::owned(T::into_buffer(elements))),
        }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether some axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The elements as little-endian bytes. A string is its length as a `u32`, and then its text.
    pub fn bytes(&self) -> &[u8] {
        self.storage.bytes()
    }

    /// The bytes for writing, copied first if they are shared. Fails if that copy cannot be
    /// allocated, and for strings.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        ensure!(
            self.dtype != DType::String,
            "strings cannot be written in place"
        );
        if self.sole_buffer().is_none() {
            *self = Self::from_bytes(self.dtype, &self.shape, self.bytes())?;
        }
        Ok(self
            .sole_buffer()
            .expect("a fresh copy has one owner")
            .bytes_mut())
    }

    /// The buffer, if no other tensor and no caller shares it.
    fn sole_buffer(&mut self) -> Option<&mut Buffer> {
        match Arc::get_mut(&mut self.storage)? {
            Storage::Owned(buffer, _) => Some(buffer),
            Storage::Shared(_) => None,
        }
    }

    fn expect_dtype<T: Element>(&self) -> Result<()> {
        ensure!(
            self.dtype == T::DTYPE,
            "the tensor holds {}, not {}",
            self.dtype,
            T::DTYPE
        );
        Ok(())
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect_dtype::<T>()?;
        T::cast_from_bytes(self.bytes())
            .ok_or_else(|| invalid!("the tensor holds invalid {}", T::DTYPE))
    }

    /// The elements for writing, if they are of type `T`; copied first if they are shared.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect_dtype::<T>()?;
        T::cast_from_bytes_mut(self.bytes_mut()?)
            .ok_or_else(|| invalid!("the tensor holds invalid {}", T::DTYPE))
    }

    /// The elements as a vector, without a copy unless they are shared. Fails if they are not of
    /// type `T`.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>> {
        self.expect_dtype::<T>()?;
        match self.sole_buffer() {
            Some(buffer) => {
                let taken = std::mem::replace(buffer, Buffer::Words1(Vec::new()));
                Ok(T::from_buffer(taken))
            }
            None => self.as_slice().map(<[T]>::to_vec),
        }
    }

    /// The same elements under another shape. Fails if their number differs.
    pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        byte_length(self.dtype, shape)?;
        ensure!(
            shape.iter().product::<usize>() == self.len(),
            "cannot reshape {:?} to {shape:?}",
            self.shape
        );
        self.shape = shape.into();
        Ok(self)
    }

    /// Makes this a tensor of the given type, with arbitrary elements, in the memory that it has if
    /// it alone owns it.
    ///
    /// This is how a backend reuses the outputs of an earlier run. It fails as [`Self::zeros`]
    /// does.
    pub fn recycle(&mut self, dtype: DType, shape: &[usize]) -> Result<()> {
        let bytes = byte_length(dtype, shape)?;
        if self.dtype == dtype
            && dtype != DType::String
            && let Some(buffer) = self.sole_buffer()
            && buffer.try_resize(bytes)
        {
            self.shape = shape.into();
        } else {
            *self = Self::zeros(dtype, shape)?;
        }
        Ok(())
    }

    /// The elements of an `i64`, `i32` or `bool` tensor, as `i64`. Any other type is an error.
    pub fn to_ints(&self) -> Result<Vec<i64>> {
        match self.dtype {
            DType::I64 => Ok(self.as_slice::<i64>()?.to_vec()),
            DType::I32 => Ok(self.as_slice::<i32>()?.iter().map(|&x| x.into()).collect()),
            DType::Bool => Ok(self.bytes().iter().map(|&x| x.into()).collect()),
            other => Err(invalid!("expected i64 or i32 elements, but found {other}")),
        }
    }

    /// The elements of a tensor of 16-bit or wider floats, or of integers of a byte or more, as
    /// `f64`. Any other type is an error.
    pub fn to_floats(&self) -> Result<Vec<f64>> {
        match self.dtype {
            DType::F32 => self.map_elements::<f32>(f64::from),
            DType::F64 => self.map_elements::<f64>(f64::from),
            DType::F16 => self.map_elements::<half::f16>(f64::from),
            DType::BF16 => self.map_elements::<half::bf16>(f64::from),
            DType::I64 => self.map_elements::<i64>(|x| x as f64),
            DType::I32 => self.map_elements::<i32>(f64::from),
            DType::I16 => self.map_elements::<i16>(f64::from),
            DType::I8 => self.map_elements::<i8>(f64::from),
            DType::U64 => self.map_elements::<u64>(|x| x as f64),
            DType::U32 => self.map_elements::<u32>(f64::from),
            DType::U16 => self.map_elements::<u16>(f64::from),
            DType::U8 => self.map_elements::<u8>(f64::from),
            DType::Bool => self.map_elements::<bool>(f64::from),
            other => Err(invalid!(
                "cannot read {other} elements as numbers without a cast"
            )),
        }
    }

    fn map_elements<T: Element>(&self, convert: impl Fn(T) -> f64) -> Result<Vec<f64>> {
        Ok(self.as_slice()?.iter().copied().map(convert).collect())
    }
}

/// Equality is of bits: a NaN equals itself, and 0.0 differs from -0.0.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape && self.bytes() == other.bytes()
    }
}

impl Eq for Tensor {}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_SHOWN: usize = 16;
        write!(f, "{}{:?}", self.dtype, self.shape)?;
        if self.len() > MOST_SHOWN {
            Ok(())
        } else if let Ok(strings) = self.strings() {
            write!(f, " {:?}", Vec::from_iter(strings))
        } else if let Ok(floats) = self.as_slice::<f32>() {
            write!(f, " {floats:?}")
        } else if let Ok(ints) = self.to_ints() {
            write!(f, " {ints:?}")
        } else if let Ok(numbers) = self.to_floats() {
            write!(f, " {numbers:?}")
        } else {
            write!(f, " {:02x?}", self.bytes())
        }
    }
}
