//! A worker's device, as a host sees it.
//!
//! A `Link` is a thread that keeps one `Connection` to the worker alive. A connection is one
//! session: requests go into its outbox from any thread, and the link's thread hands each reply to
//! its callback. Whatever may run a caller's code is then moved off that thread, which must stay
//! free to notice a lost worker.

mod backend;
mod calls;
mod connection;
mod instance;
mod link;
mod probe;
#[cfg(test)]
mod races;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use backend::RemoteBackend;
use connection::{Connection, ReceivedReply, RemoteHandle};
use instance::RemoteInstance;
use link::{Link, off_the_link};
use tindra_backend::device::{Device, DeviceInfo, Done, Instance, Resident};
use tindra_backend::{Backend, Program, Result};
use tindra_ir::Value;

use crate::connector::Dialer;
use crate::wire::proto::{self, request};
use crate::wire::{Packer, Urgency, size};
use crate::worker::allows;

/// One device of a worker, from [`Connector`](crate::Connector).
///
/// When the worker dies or falls silent, whatever is in flight fails with its address, and the
/// device [is lost](Device::is_lost). Once a worker answers there again, the programs are loaded
/// anew and the device is back. Resident values do not survive that.
pub struct RemoteDevice {
    name: String,
    link: Arc<Link>,
    backend: Arc<RemoteBackend>,
}

impl RemoteDevice {
    pub(crate) fn open(dialer: Dialer, index: usize) -> crate::Result<Self> {
        let link = Arc::new(Link::open(dialer, index)?);
        let name = match link.worker_devices {
            1 => link.address().to_owned(),
            _ => format!("{}/{}", link.address(), link.device.name),
        };
        Ok(Self {
            name,
            backend: Arc::new(RemoteBackend::new(link.clone())),
            link,
        })
    }

    /// How many devices its worker has.
    pub(crate) fn worker_devices(&self) -> usize {
        self.link.worker_devices
    }

    /// Gives it another name.
    #[must_use]
    pub fn with_name(self, name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ..self
        }
    }

    /// Asks the worker for the bytes that all its clients hold on the device.
    /// [`Device::memory_in_use`] counts only this client's.
    ///
    /// # Errors
    /// If the worker does not answer in time.
    pub fn memory_of_all_clients(&self) -> crate::Result<usize> {
        self.link
            .describe()
            .map(|device| size(device.memory_in_use))
    }
}

/// A request that copies a value to, from or between workers.
struct CopyRequest {
    connection: Arc<Connection>,
    kind: request::Kind,
    packer: Packer,
}

/// Sends `request`, and finishes `done` with what `read` makes of the reply. `source` is kept until
/// the reply, so that its release cannot overtake the request.
fn copy<T: Send + 'static>(
    request: Result<CopyRequest>,
    source: Option<Resident>,
    done: Done<T>,
    read: fn(ReceivedReply) -> Result<T>,
) {
    let CopyRequest {
        connection,
        kind,
        packer,
    } = match request {
        Ok(request) => request,
        Err(error) => return done.finish(Err(error)),
    };
    let then = move |answer: Result<ReceivedReply>| {
        drop(source);
        let copy = answer.and_then(read);
        off_the_link(move || done.finish(copy));
    };
    let id = connection.next_id();
    connection.call(id, Urgency::Priority(0), kind, packer, then);
}

impl Device for RemoteDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn backend(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    fn info(&self) -> DeviceInfo {
        let device = &self.link.device;
        let mut info = DeviceInfo::default()
            .with_keeps_values(true)
            .with_can_stop(device.can_stop);
        if let Some(bytes) = device.memory {
            info = info.with_memory(size(bytes));
        }
        // A device that does not know its speed reports zeros.
        if device.operations_per_second > 0.0 && device.bytes_per_second > 0.0 {
            info = info.with_speed(device.operations_per_second, device.bytes_per_second);
        }
        info
    }

    fn is_lost(&self) -> bool {
        self.link.is_lost()
    }

    fn load(&self, program: &Arc<dyn Program>) -> Result<Box<dyn Instance>> {
        Ok(Box::new(RemoteInstance::load(&self.link, program)?))
    }

    fn memory_in_use(&self) -> usize {
        self.link.connection().bytes_held()
    }

    fn upload(&self, value: Value, done: Done<Resident>) {
        let mut packer = Packer::default();
        let request = match packer.value(&value) {
            Ok(value) => Ok(CopyRequest {
                connection: self.link.connection(),
                kind: request::Kind::Put(value),
                packer,
            }),
            Err(error) => Err(error.into()),
        };
        copy(request, None, done, ReceivedReply::into_resident);
    }

    fn download(&self, value: &Resident, done: Done<Value>) {
        let request = value.record().map(|kept: &RemoteHandle| CopyRequest {
            connection: kept.connection.clone(),
            kind: request::Kind::Get(kept.number),
            packer: Packer::default(),
        });
        let source = Some(value.clone());
        copy(request, source, done, ReceivedReply::into_value);
    }

    fn reaches(&self, peer: &dyn Device) -> bool {
        let Some(peer) = (peer as &dyn Any).downcast_ref::<Self>() else {
            return false;
        };
        let address = peer.link.address();
        address == self.link.address() || allows(&self.link.connection().peers, address)
    }

    fn copy_from_peer(&self, _peer: &dyn Device, value: &Resident, done: Done<Resident>) {
        let pull = |kept: &RemoteHandle| {
            let from = &kept.connection;
            from.check()?;
            // An empty address means the worker itself.
            let address = if from.address == self.link.address() {
                String::new()
            } else {
                from.address.clone()
            };
            let source = Some(proto::Source {
                key: from.key.clone(),
                handle: kept.number,
            });
            Ok(CopyRequest {
                connection: self.link.connection(),
                kind: request::Kind::Pull(proto::Pull { address, source }),
                packer: Packer::default(),
            })
        };
        let request = value.record().and_then(pull);
        let source = Some(value.clone());
        copy(request, source, done, ReceivedReply::into_resident);
    }
}

impl fmt::Debug for RemoteDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteDevice")
            .field("name", &self.name)
            .field("is_lost", &self.is_lost())
            .finish()
    }
}
