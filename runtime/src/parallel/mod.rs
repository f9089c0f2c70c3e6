//! Drives several of a host's devices as one.
//!
//! A [`ParallelDevice`]'s tensors have a component on each device, and its operations run on all of
//! them at once. A call only queues its work and gives handles to the results;
//! [`unpack`](ParallelDevice::unpack) waits for them.
//!
//! ```
//! use std::sync::Arc;
//! use tindra_interpreter::Interpreter;
//! use tindra_ir::{Tensor, op::BinaryOp};
//! use tindra_runtime::{Host, LocalDevice, parallel::ParallelDevice};
//!
//! let device = |name| LocalDevice::new(name, Arc::new(Interpreter::new()));
//! let host = Host::builder().device(device("a")).device(device("b")).build()?;
//! let both = ParallelDevice::new(&host, ["a", "b"])?;
//!
//! let v = both.pack([Tensor::scalar(3f32), Tensor::scalar(-2f32)])?;
//! let squares = both.binary(BinaryOp::Mul, &v, &v)?;
//! assert_eq!(both.unpack(&squares)?, [Tensor::scalar(9f32), Tensor::scalar(4f32)]);
//! let total = both.sum(&squares)?;
//! assert_eq!(both.unpack(&total)?, [Tensor::scalar(13f32), Tensor::scalar(13f32)]);
//! # Ok::<(), tindra_runtime::Error>(())
//! ```

mod call;
mod future;
mod operators;
mod program;
mod queue;
mod steps;
mod tensor;
mod variable;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use call::ParallelCall;
use future::FutureDatum;
use operators::OperatorCache;
pub use program::ParallelProgram;
use queue::CallQueue;
pub use tensor::{Operand, ParallelTensor};
use tindra_backend::device::{Datum, Device};
use tindra_ir::{Tensor, TensorType};
pub use variable::Variable;

use crate::clock::Instant;
use crate::{Error, Host, Result};

/// An ordered list of local or remote devices, which work as one. Clones share its queue.
///
/// Operations run in the order of their calls on every component, on the host's threads if it is
/// local. With 256 calls unfinished, the next waits for room. A failure stops the other components'
/// share of its call, and is the error of every tensor that depends on it; other calls go on.
/// Dropping the device neither waits for calls nor stops them.
///
/// A call is refused, and changes nothing, if its operands do not suit it or belong to another
/// parallel device, if the host has been shut down, or if its timeout passes while it waits for
/// room.
#[derive(Clone)]
pub struct ParallelDevice {
    /// One for each component.
    caches: Arc<[OperatorCache]>,
    queue: Arc<CallQueue>,
    priority: i32,
    timeout: Option<Duration>,
}

impl ParallelDevice {
    /// Has a component on each of the host's devices with these names. They go on serving the
    /// host's networks.
    ///
    /// # Errors
    /// If there are no names, or one is unknown or repeated.
    pub fn new(host: &Host, devices: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let names: Vec<_> = host.devices().map(|device| device.name()).collect();
        let mut positions = Vec::new();
        for name in devices {
            let name = name.as_ref();
            let Some(position) = names.iter().position(|known| *known == name) else {
                return Err(Error::Settings(format!(
                    "there is no device named {name:?}; the host has {names:?}"
                )));
            };
            if positions.contains(&position) {
                return Err(Error::Settings(format!("device {name:?} is listed twice")));
            }
            positions.push(position);
        }
        if positions.is_empty() {
            return Err(Error::Settings(
                "a parallel device needs at least one device".into(),
            ));
        }
        let caches = positions.iter().map(|_| OperatorCache::default()).collect();
        Ok(Self {
            caches,
            queue: Arc::new(CallQueue::new(host.shared.clone(), positions)),
            priority: 0,
            timeout: None,
        })
    }

    /// A handle whose calls have this priority among the host's requests. They still keep their
    /// order.
    #[must_use]
    pub fn with_priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// A handle whose calls fail with [`Error::Timeout`] if they have not ended this long after
    /// they were made.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    /// Its devices, in the order of the components.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = &Arc<dyn Device>> {
        self.components()
            .map(|component| &self.queue.device(component).device)
    }

    /// Places one plain tensor on each device. They must have one element type.
    pub fn pack(
        &self,
        tensors: impl IntoIterator<Item = impl Into<Operand>>,
    ) -> Result<ParallelTensor> {
        let plain = |operand: Operand| match operand {
            Operand::Plain(tensor) => Ok(tensor),
            Operand::Parallel(_) => Err(Error::invalid(
                "a parallel tensor cannot be copied to one device; unpack it",
            )),
        };
        let tensors: Vec<_> = tensors
            .into_iter()
            .map(|tensor| plain(tensor.into()))
            .collect::<Result<_>>()?;
        let wanted = self.components().len();
        let given = tensors.len();
        if given != wanted {
            return Err(Error::invalid(format!(
                "pack takes a tensor for each of {wanted} devices, but got {given}"
            )));
        }
        let dtype = tensors[0].dtype();
        if let Some(other) = tensors
            .iter()
            .map(Tensor::dtype)
            .find(|&other| other != dtype)
        {
            return Err(Error::invalid(format!(
                "pack takes tensors of one element type, but got {dtype} and {other}"
            )));
        }

        let call = self.call()?;
        let mut components = Vec::with_capacity(tensors.len());
        for (component, tensor) in tensors.into_iter().enumerate() {
            let ty = TensorType::from(&tensor);
            let uploaded = call.upload(component, FutureDatum::on_host(tensor));
            components.push((ty, uploaded));
        }
        Ok(self.tensor(components))
    }

    /// Places the same tensor on each device. A plain operand is sent anew by each call; this sends
    /// it once.
    pub fn broadcast(&self, tensor: Tensor) -> Result<ParallelTensor> {
        self.pack(self.components().map(|_| &tensor))
    }

    /// Each component's position, as an `i64` scalar.
    pub fn indices(&self) -> Result<ParallelTensor> {
        self.pack(
            self.components()
                .map(|component| Tensor::scalar(component as i64)),
        )
    }

    /// Waits for a tensor to be computed, and copies its components to the host. The error is the
    /// first cause.
    pub fn unpack(&self, tensor: &ParallelTensor) -> Result<Vec<Tensor>> {
        self.check_owns(tensor)?;
        let call = self.call()?;
        let copies = self
            .components()
            .map(|component| call.download(component, tensor.future(component)))
            .collect();
        let read = |datum| match datum {
            Datum::Host(value) => Ok(value.into_tensor()?),
            Datum::Device(_) => unreachable!("a download ends in host memory"),
        };
        call.wait_for(copies)?.into_iter().map(read).collect()
    }

    /// Waits for every call so far. It gives the first failure since it was last called, whether or
    /// not that was read.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.synchronize(self.deadline())
    }

    /// Fails every unfinished call with [`Error::Cancelled`]. A run stops at its next operator.
    pub fn cancel(&self) {
        self.queue.cancel();
    }

    /// Unloads the single operators that are kept for later calls.
    pub fn release_idle_memory(&self) {
        for cache in self.caches.iter() {
            cache.truncate(0);
        }
    }

    fn components(&self) -> Range<usize> {
        0..self.queue.devices.len()
    }

    /// The deadline of a call that is made now.
    fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.timeout?)
    }

    /// Waits for room in the queue, and begins a call with this handle's priority and timeout.
    fn call(&self) -> Result<Arc<ParallelCall>> {
        self.queue.accept(self.priority, self.deadline())
    }

    fn tensor(&self, components: Vec<(TensorType, FutureDatum)>) -> ParallelTensor {
        ParallelTensor {
            components: components.into(),
            queue: self.queue.clone(),
        }
    }

    /// Converts operands, and refuses those of another parallel device.
    fn operands(
        &self,
        operands: impl IntoIterator<Item = impl Into<Operand>>,
    ) -> Result<Vec<Operand>> {
        let checked = |operand| match &operand {
            Operand::Parallel(tensor) => self.check_owns(tensor).map(|()| operand),
            Operand::Plain(_) => Ok(operand),
        };
        operands.into_iter().map(Into::into).map(checked).collect()
    }

    /// Refuses a tensor that another parallel device made.
    fn check_owns(&self, tensor: &ParallelTensor) -> Result<()> {
        if !Arc::ptr_eq(&self.queue, &tensor.queue) {
            return Err(Error::invalid(
                "the tensor belongs to another parallel device; unpack it there first",
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for ParallelDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.devices().map(|device| device.name()).collect();
        f.debug_tuple("ParallelDevice").field(&names).finish()
    }
}
