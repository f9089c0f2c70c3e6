//! What both ends of a stream share.
//!
//! A message describes its tensors, and carries their bytes if they are few. The other bytes follow
//! in chunks. The sender's [`Packer`] sets them aside, and its [`Outbox`] interleaves them with
//! other messages by urgency. The receiver collects them in [`IncomingTensors`].

mod failure;
mod incoming;
mod outbox;
mod packer;

use std::time::Duration;

pub use incoming::{IncomingTensors, Manifest, Unpacker, layout};
pub use outbox::{Outbox, OutboxKey, OutboxStream, OutgoingMessage, Urgency};
pub use packer::Packer;

#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod proto {
    tonic::include_proto!("tindra.worker.v1");
}

/// gRPC's usual limit on a message. Tensors never reach it, since they travel in chunks.
pub const LARGEST_REQUEST: usize = 4 << 20;
/// Replies can list every step of a program.
pub const LARGEST_REPLY: usize = 256 << 20;
/// The bytes of tensors that travel inside a message.
const MOST_INLINE: usize = 64 << 10;
const CHUNK: usize = 256 << 10;
/// HTTP/2's flow-control window: the bytes that may be under way on a connection. An urgent message
/// never waits behind more than this.
pub const WINDOW: u32 = 4 << 20;
/// Room for a chunk with its envelope.
pub const LARGEST_FRAME: u32 = 2 * CHUNK as u32;

/// When to ping a silent connection, and how long to wait for the answer.
pub struct Keepalive {
    pub interval: Duration,
    pub timeout: Duration,
}

impl Keepalive {
    /// Settings that notice a dead connection after at most `patience`.
    pub fn within(patience: Duration) -> Self {
        let patience = patience.clamp(Duration::from_millis(10), Duration::from_secs(86_400));
        Self {
            interval: patience / 4,
            timeout: patience - patience / 4,
        }
    }

    pub fn patience(&self) -> Duration {
        self.interval + self.timeout
    }
}

/// A size from the wire. One that cannot be addressed exceeds every limit anyway.
pub fn size(number: u64) -> usize {
    usize::try_from(number).unwrap_or(usize::MAX)
}
