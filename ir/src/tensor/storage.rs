//! The memory behind a tensor: a vector that it owns, or a buffer that a caller shares.

use std::any::Any;
use std::marker::PhantomData;

use bytemuck::allocation::try_zeroed_vec;

use super::reuse::STEP_BYTES;
use super::{DType, Element, free_gradually};

/// A vector of words as wide as the elements, so that any `Vec<T>` converts without a copy and
/// stays aligned.
#[derive(Clone)]
pub enum Buffer {
    Words1(Vec<u8>),
    Words2(Vec<u16>),
    Words4(Vec<u32>),
    Words8(Vec<u64>),
}

macro_rules! with_words {
    ($buffer:expr, $words:ident => $body:expr) => {
        match $buffer {
            Buffer::Words1($words) => $body,
            Buffer::Words2($words) => $body,
            Buffer::Words4($words) => $body,
            Buffer::Words8($words) => $body,
        }
    };
}

impl Buffer {
    pub fn zeroed(dtype: DType, bytes: usize) -> Option<Self> {
        match dtype.bits() {
            64 => try_zeroed_vec(bytes / 8).map(Self::Words8),
            32 => try_zeroed_vec(bytes / 4).map(Self::Words4),
            16 => try_zeroed_vec(bytes / 2).map(Self::Words2),
            _ => try_zeroed_vec(bytes).map(Self::Words1),
        }
        .ok()
    }

    pub fn bytes(&self) -> &[u8] {
        with_words!(self, words => bytemuck::cast_slice(words))
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        with_words!(self, words => bytemuck::cast_slice_mut(words))
    }

    /// Changes the length without giving up the allocation, unless most of it would lie idle.
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        with_words!(self, words => !is_mostly_idle(words, bytes) && set_length(words, bytes))
    }

    /// Changes the length. Words that are added are zero.
    pub fn try_set_length(&mut self, bytes: usize) -> bool {
        with_words!(self, words => set_length(words, bytes))
    }

    /// Makes it longer, with arbitrary words, and calls `pause` between steps.
    pub fn try_lengthen_gradually(&mut self, bytes: usize, pause: &dyn Fn()) -> bool {
        with_words!(self, words => lengthen_gradually(words, bytes, pause))
    }

    pub fn free_gradually(&mut self, pause: &dyn Fn()) {
        with_words!(self, words => free_gradually(words, pause));
    }

    pub fn into_vec<T: Element + bytemuck::Pod>(self) -> Vec<T> {
        with_words!(self, words => bytemuck::cast_vec(words))
    }
}

fn is_mostly_idle<W>(words: &Vec<W>, bytes: usize) -> bool {
    const IDLE_WORDS_ALLOWED: usize = 1024;
    words.capacity() / 4 > bytes / size_of::<W>() + IDLE_WORDS_ALLOWED / 4
}

fn set_length<W: bytemuck::Pod>(words: &mut Vec<W>, bytes: usize) -> bool {
    let length = bytes / size_of::<W>();
    if words
        .try_reserve(length.saturating_sub(words.len()))
        .is_err()
    {
        return false;
    }
    words.resize(length, W::zeroed());
    true
}

fn lengthen_gradually<W: bytemuck::Pod>(
    words: &mut Vec<W>,
    bytes: usize,
    pause: &dyn Fn(),
) -> bool {
    let length = bytes / size_of::<W>();
    if words.capacity() < length {
        // Reserving more would copy the old words, which nobody needs.
        free_gradually(words, pause);
        *words = Vec::new();
        if words.try_reserve_exact(length).is_err() {
            return false;
        }
    }
    while words.len() < length {
        let step = STEP_BYTES / size_of::<W>();
        words.resize(length.min(words.len() + step), W::zeroed());
        pause();
    }
    true
}

pub enum Storage {
    /// With something to drop when the buffer is.
    Owned(Buffer, Option<Box<dyn Any + Send + Sync>>),
    Shared(Box<dyn SharedBytes>),
}

impl Storage {
    pub fn owned(buffer: Buffer) -> Self {
        Self::Owned(buffer, None)
    }

    pub fn shared<T: Element>(owner: impl AsRef<[T]> + Send + Sync + 'static) -> Self {
        Self::Shared(Box::new(SharedElements(owner, PhantomData)))
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(buffer, _) => buffer.bytes(),
            Self::Shared(owner) => owner.bytes(),
        }
    }
}

pub trait SharedBytes: Send + Sync {
    fn bytes(&self) -> &[u8];

    fn owner(&self) -> &dyn Any;
}

struct SharedElements<O, T>(O, PhantomData<T>);

impl<T: Element, O: AsRef<[T]> + Send + Sync + 'static> SharedBytes for SharedElements<O, T> {
    fn bytes(&self) -> &[u8] {
        T::cast_to_bytes(self.0.as_ref())
    }

    fn owner(&self) -> &dyn Any {
        &self.0
    }
}
