//! The limits on a node's memory and time, and allocation within them.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt::Display;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use tindra_backend::{Error, Parallel, Result, Run};
use tindra_ir::{DType, Tensor, Value};

use crate::budget::{Budget, Charge};

/// The work between two checkpoints. A unit is about one element of a simple loop, so that this
/// takes some 50 to 200 µs.
const WORK_PER_CHECKPOINT: usize = 16 << 10;

/// Working memory up to this size is not worth counting.
const UNCOUNTED_BYTES: usize = 64 << 10;

/// The limits under which nodes are evaluated.
pub struct NodeContext<'a> {
    /// The most bytes in one value.
    pub largest_tensor: usize,
    /// The threads. Its memory limit is in the budget.
    pub run: Run<'a>,
    /// What the whole run may hold.
    pub budget: &'a Budget,
    /// Whether results count against the budget. Those of a known size that go to the caller don't.
    counts_results: bool,
    /// The work since the last checkpoint.
    work: Cell<usize>,
}

impl<'a> NodeContext<'a> {
    /// A context in which results count against the budget.
    pub fn new(largest_tensor: usize, run: Run<'a>, budget: &'a Budget) -> Self {
        Self {
            largest_tensor,
            run,
            budget,
            counts_results: true,
            work: Cell::new(0),
        }
    }

    /// The same limits, with or without results counting against the budget.
    pub fn counting_results(&self, counts_results: bool) -> Self {
        Self {
            counts_results,
            ..Self::new(self.largest_tensor, self.run, self.budget)
        }
    }

    /// Gives way to more urgent requests, and fails if this one was stopped.
    pub fn checkpoint(&self) -> Result<()> {
        self.work.set(0);
        self.run.parallel().checkpoint()
    }

    /// Counts some work, and makes a [checkpoint](Self::checkpoint) when enough has been done.
    /// Every loop whose length comes from a model must call it.
    #[inline]
    pub fn tick(&self, work: usize) -> Result<()> {
        self.work.set(self.work.get().saturating_add(work));
        if self.work.get() < WORK_PER_CHECKPOINT {
            return Ok(());
        }
        self.checkpoint()
    }

    /// A zeroed result, if it is within the limits.
    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let charge = self.charge_result(dtype, shape)?;
        let mut tensor = Tensor::zeros_gradually(dtype, shape, &|| self.pause())?;
        hold(&mut tensor, charge);
        Ok(tensor)
    }

    /// As [`Self::zeros`], but `overhead` more bytes are counted for as long as it exists.
    pub(crate) fn zeros_with_overhead(
        &self,
        dtype: DType,
        shape: &[usize],
        overhead: usize,
    ) -> Result<Tensor> {
        let charges = [
            self.charge_result(dtype, shape)?,
            self.budget.charge(overhead)?,
        ];
        let mut tensor = Tensor::zeros_gradually(dtype, shape, &|| self.pause())?;
        if self.budget.is_limited() {
            tensor.set_guard(Some(Box::new(charges)));
        }
        Ok(tensor)
    }

    /// A result of strings, if it is within the limits. `string` gives the pieces of each element.
    pub(crate) fn strings<'s, const N: usize>(
        &self,
        shape: &[usize],
        string: impl Fn(usize) -> [&'s str; N],
    ) -> Result<Tensor> {
        drop(self.charge_result(DType::String, shape)?);
        let count: usize = shape.iter().product();
        let mut bytes = count * size_of::<u32>();
        for index in 0..count {
            self.tick(1)?;
            bytes = bytes.saturating_add(string(index).iter().map(|piece| piece.len()).sum());
        }
        self.check_size(bytes, format_args!("a result of type string{shape:?}"))?;
        let charge = self.budget.charge(bytes)?;
        let joined = (0..count).map(|index| {
            let joined = match string(index)[..] {
                [whole] => Cow::Borrowed(whole),
                ref pieces => Cow::Owned(pieces.concat()),
            };
            drop(self.tick(2 + joined.len() / 16));
            joined
        });
        let mut tensor = Tensor::from_strings(shape, joined)?;
        hold(&mut tensor, charge);
        Ok(tensor)
    }

    /// [`Tensor::grow`], within the limits.
    pub fn grow(&self, tensor: &mut Tensor, shape: &[usize]) -> Result<()> {
        self.resize(tensor, shape, Tensor::grow)
    }

    /// [`Tensor::recycle`] for the same element type, within the limits.
    pub fn recycle(&self, tensor: &mut Tensor, shape: &[usize]) -> Result<()> {
        self.resize(tensor, shape, |tensor, shape| {
            tensor.recycle_gradually(shape, &|| self.pause())
        })
    }

    fn resize(
        &self,
        tensor: &mut Tensor,
        shape: &[usize],
        resize: impl FnOnce(&mut Tensor, &[usize]) -> tindra_ir::Result<()>,
    ) -> Result<()> {
        if self.budget.is_limited() {
            tensor.set_guard(None);
        }
        let charge = self.charge_result(tensor.dtype(), shape)?;
        resize(tensor, shape)?;
        hold(tensor, charge);
        Ok(())
    }

    fn charge_result(&self, dtype: DType, shape: &[usize]) -> Result<Option<Charge>> {
        let bytes = dtype
            .bytes_for(shape)
            .ok_or_else(|| too_large(format!("{dtype}{shape:?} is too large")))?;
        self.check_largest(bytes, format_args!("a result of type {dtype}{shape:?}"))?;
        if self.counts_results {
            self.budget.charge(bytes)
        } else {
            Ok(None)
        }
    }

    /// Fails unless one more value may take so many bytes.
    pub fn check_size(&self, bytes: usize, what: impl Display) -> Result<()> {
        self.check_largest(bytes, what)?;
        self.budget.check(bytes)
    }

    fn check_largest(&self, bytes: usize, what: impl Display) -> Result<()> {
        let largest = self.largest_tensor;
        if bytes > largest {
            return Err(too_large(format!(
                "{what} exceeds the limit of {largest} bytes"
            )));
        }
        Ok(())
    }

    /// Makes working memory whose size comes from a model. Memory that cannot be had is an error,
    /// not an abort.
    pub fn scratch<T>(
        &self,
        length: usize,
        mut element: impl FnMut(usize) -> T,
    ) -> Result<Scratch<'a, T>> {
        let mut scratch = self.scratch_with_capacity(length)?;
        for start in (0..length).step_by(WORK_PER_CHECKPOINT / 4) {
            let end = length.min(start + WORK_PER_CHECKPOINT / 4);
            scratch.extend((start..end).map(&mut element));
            self.tick(end - start)?;
        }
        Ok(scratch)
    }

    /// As [`Self::scratch`], but empty, for at most `capacity` elements to be pushed.
    pub fn scratch_with_capacity<T>(&self, capacity: usize) -> Result<Scratch<'a, T>> {
        let bytes = capacity.saturating_mul(size_of::<T>());
        let charge = if bytes > UNCOUNTED_BYTES {
            self.budget.charge(bytes)?
        } else {
            None
        };
        let mut elements = Vec::new();
        elements
            .try_reserve_exact(capacity)
            .map_err(|_| too_large(format!("cannot allocate {capacity} working elements")))?;
        Ok(Scratch {
            elements,
            parallel: self.run.parallel(),
            _charge: charge,
        })
    }

    /// Gives way. A request that was stopped finds that out at its next checkpoint.
    fn pause(&self) {
        drop(self.checkpoint());
    }

    /// Drops a value, and gives way meanwhile if that frees much.
    #[inline]
    pub fn release(&self, value: Value) {
        let pause = || self.pause();
        match value {
            Value::Tensor(tensor) => tensor.free_gradually(&pause),
            Value::Sequence(_, tensors) => {
                for tensor in Arc::into_inner(tensors).unwrap_or_default() {
                    drop(self.tick(16 + tensor.bytes().len() / 64));
                    tensor.free_gradually(&pause);
                }
            }
            _ => {}
        }
    }
}

/// Keeps a tensor's bytes counted for as long as they exist, wherever the tensor goes.
fn hold(tensor: &mut Tensor, charge: Option<Charge>) {
    if let Some(charge) = charge {
        tensor.set_guard(Some(Box::new(charge)));
    }
}

pub fn too_large(message: String) -> Error {
    tindra_ir::Error::TooLarge(message).into()
}

/// Moves a value out of its place.
pub fn take(value: &mut Value) -> Value {
    std::mem::replace(value, Value::None)
}

/// Working memory that counts against a run's budget.
pub struct Scratch<'a, T> {
    elements: Vec<T>,
    parallel: &'a dyn Parallel,
    _charge: Option<Charge>,
}

impl<T> Deref for Scratch<'_, T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.elements
    }
}

impl<T> DerefMut for Scratch<'_, T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.elements
    }
}

impl<T> Drop for Scratch<'_, T> {
    fn drop(&mut self) {
        tindra_ir::free_gradually(&mut self.elements, &|| drop(self.parallel.checkpoint()));
    }
}
