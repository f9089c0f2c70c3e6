//! Settings for admission, for loading and for one request.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tindra_backend::Observer;
use tindra_ir::{Bindings, Graph};
use tindra_partitioner::Mode;

use crate::clock::Instant;
use crate::{Batching, Error, Result};

/// How many requests may run and wait. The rest are refused, unless they
/// [wait for room](RunOptions::with_wait_for_room).
///
/// The default is 48 running and 100 waiting, with 8 places reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct RequestLimits {
    pub(crate) max_active: usize,
    pub(crate) max_queue: usize,
    pub(crate) reserved: usize,
}

impl Default for RequestLimits {
    fn default() -> Self {
        Self::new(48, 100).with_reserved(8)
    }
}

impl RequestLimits {
    pub(crate) const NONE: Self = Self {
        max_active: usize::MAX,
        max_queue: usize::MAX,
        reserved: 0,
    };

    /// At most `max_active` running, which must be at least 1, and `max_queue` waiting. Nothing is
    /// reserved.
    pub fn new(max_active: usize, max_queue: usize) -> Self {
        Self {
            max_active,
            max_queue,
            reserved: 0,
        }
    }

    /// Adds places that only a request that outranks a running one may take.
    pub fn with_reserved(self, reserved: usize) -> Self {
        Self { reserved, ..self }
    }

    pub(crate) fn check(self) -> Result<Self> {
        if self.max_active == 0 {
            return Err(Error::Settings(
                "the limits must let at least one request run".into(),
            ));
        }
        Ok(self)
    }
}

#[derive(Clone)]
pub(crate) struct Rewrite(pub(crate) Arc<dyn Fn(Graph) -> tindra_ir::Result<Graph> + Send + Sync>);

impl fmt::Debug for Rewrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<function>")
    }
}

/// How to load a network.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoadOptions {
    pub(crate) optimize: bool,
    pub(crate) sizes: Bindings,
    pub(crate) largest_tensor: Option<usize>,
    pub(crate) limits: RequestLimits,
    pub(crate) slots: Option<usize>,
    pub(crate) replication: usize,
    pub(crate) saturation: Option<usize>,
    pub(crate) resident: bool,
    pub(crate) peer: bool,
    pub(crate) mode: Mode,
    pub(crate) rewrite: Option<Rewrite>,
    pub(crate) measure: bool,
    pub(crate) batching: Batching,
    /// Operators, by backend.
    pub(crate) allowed: BTreeMap<String, Vec<String>>,
    pub(crate) denied: BTreeMap<String, Vec<String>>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            optimize: true,
            sizes: Bindings::new(),
            largest_tensor: None,
            limits: RequestLimits::NONE,
            slots: None,
            replication: 1,
            saturation: None,
            resident: false,
            peer: false,
            mode: Mode::Automatic,
            rewrite: None,
            measure: false,
            batching: Batching::off(),
            allowed: BTreeMap::new(),
            denied: BTreeMap::new(),
        }
    }
}

impl LoadOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether backends may fuse nodes. The default is on.
    pub fn with_optimize(self, optimize: bool) -> Self {
        Self { optimize, ..self }
    }

    /// The sizes of symbols to plan for, which are also the most that a request may have. Limited
    /// memory needs all those of the inputs. So does a backend that wants fixed shapes, and
    /// requests must then have exactly these.
    pub fn with_sizes(self, sizes: Bindings) -> Self {
        Self { sizes, ..self }
    }

    /// The most bytes that one computed tensor may take.
    pub fn with_largest_tensor(self, bytes: usize) -> Self {
        Self {
            largest_tensor: Some(bytes),
            ..self
        }
    }

    /// Limits for this network alone. The host's apply as well.
    pub fn with_limits(self, limits: RequestLimits) -> Self {
        Self { limits, ..self }
    }

    /// Whether concurrent requests are joined. The default is off.
    pub fn with_batching(self, batching: Batching) -> Self {
        Self { batching, ..self }
    }

    /// How many of its requests can be in flight, from 1 to 4096; the rest wait. A *slot* is the
    /// set of buffers for one of them. By default slots are made on demand, or number 2 where
    /// device memory is limited or a transfer mode is on.
    pub fn with_slots(self, slots: usize) -> Self {
        Self {
            slots: Some(slots),
            ..self
        }
    }

    /// Loads this many instances of each partition on each of its devices, from 1 to 4096. They
    /// share code and weights, and take turns.
    pub fn with_replication(self, replication: usize) -> Self {
        Self {
            replication,
            ..self
        }
    }

    /// Whether to copy the network across as many devices as there are. The default is off.
    pub fn with_saturation(self, saturate: bool) -> Self {
        Self {
            saturation: saturate.then_some(usize::MAX),
            ..self
        }
    }

    /// Copies the network across at most this many devices.
    pub fn with_saturation_up_to(self, devices: usize) -> Self {
        Self {
            saturation: Some(devices),
            ..self
        }
    }

    /// Whether values between partitions on one device stay there, rather than passing through the
    /// host.
    pub fn with_resident_transfers(self, resident: bool) -> Self {
        Self { resident, ..self }
    }

    /// Whether values between devices that reach each other go directly, rather than through the
    /// host.
    pub fn with_peer_transfers(self, peer: bool) -> Self {
        Self { peer, ..self }
    }

    /// How to cut the graph over the devices. By default it is cut only where a backend or its
    /// memory demands it.
    pub fn with_partitioning(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Has the graph rewritten by a function that keeps its inputs and outputs: as a whole before
    /// it is cut or, where the cuts are [configured](Mode::Configured) by the names in the graph as
    /// written, each partition afterwards.
    pub fn with_rewrite(
        self,
        rewrite: impl Fn(Graph) -> tindra_ir::Result<Graph> + Send + Sync + 'static,
    ) -> Self {
        Self {
            rewrite: Some(Rewrite(Arc::new(rewrite))),
            ..self
        }
    }

    /// Whether to measure and reserve each partition's *footprint*, which is its weights and the
    /// memory of its slots, even where memory is unlimited. That needs every size.
    pub fn with_measured_footprints(self, measure: bool) -> Self {
        Self { measure, ..self }
    }

    /// Gives a backend only operators of these names, such as `Conv`.
    pub fn with_allowed(
        mut self,
        backend: &str,
        operators: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.allowed
            .entry(backend.to_owned())
            .or_default()
            .extend(operators.into_iter().map(Into::into));
        self
    }

    /// Keeps operators of these names from a backend.
    pub fn with_denied(
        mut self,
        backend: &str,
        operators: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.denied
            .entry(backend.to_owned())
            .or_default()
            .extend(operators.into_iter().map(Into::into));
        self
    }
}

/// How to run one request. By default it has priority 0 and no deadline, and fetches every output.
#[derive(Clone, Default)]
#[must_use]
pub struct RunOptions {
    pub(crate) priority: i32,
    deadline: Option<Instant>,
    timeout: Option<Duration>,
    pub(crate) wait_for_room: bool,
    /// Whether even a request with a callback waits for room beyond the end of the queue.
    pub(crate) never_blocks: bool,
    pub(crate) fetch: Option<Vec<String>>,
    pub(crate) also_run: Vec<String>,
    pub(crate) observer: Option<Arc<dyn Observer + Send>>,
}

impl RunOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// A higher number is more urgent.
    pub fn with_priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// When to give up, whether waiting or running.
    pub fn with_deadline(self, deadline: Instant) -> Self {
        Self {
            deadline: Some(deadline),
            ..self
        }
    }

    /// A deadline this long after each submission. If both are set, the earlier holds.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    /// Whether to wait when the queue is full, rather than be refused. A request with a callback
    /// does so by blocking its submitter; any other waits its turn beyond the end of the queue.
    pub fn with_wait_for_room(self, wait_for_room: bool) -> Self {
        Self {
            wait_for_room,
            ..self
        }
    }

    /// Fetches only these outputs. Partitions that nothing needs are not run, unless they have an
    /// effect.
    pub fn with_fetch(self, outputs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            fetch: Some(outputs.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// Computes these outputs even if they are not [fetched](Self::with_fetch).
    pub fn with_also_run(self, outputs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            also_run: outputs.into_iter().map(Into::into).collect(),
            ..self
        }
    }

    /// Has `observer` wrap each step that runs on the host's threads, for instance to time it.
    pub fn with_observer(self, observer: Arc<dyn Observer + Send>) -> Self {
        Self {
            observer: Some(observer),
            ..self
        }
    }

    /// See [`Self::with_priority`].
    pub fn priority(&self) -> i32 {
        self.priority
    }

    /// The same options, with a timeout that counts from now.
    #[doc(hidden)]
    pub fn starting_now(&self) -> Self {
        Self {
            deadline: self.deadline_from(Instant::now()),
            timeout: None,
            ..self.clone()
        }
    }

    /// The deadline of a request that is submitted at this time: the earlier of the two settings.
    pub fn deadline_from(&self, submitted: Instant) -> Option<Instant> {
        // A timeout too long for the clock is as good as none.
        let from_timeout = self
            .timeout
            .and_then(|timeout| submitted.checked_add(timeout));
        match (from_timeout, self.deadline) {
            (Some(from_timeout), Some(deadline)) => Some(from_timeout.min(deadline)),
            _ => from_timeout.or(self.deadline),
        }
    }
}

impl fmt::Debug for RunOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOptions")
            .field("priority", &self.priority)
            .field("deadline", &self.deadline)
            .field("timeout", &self.timeout)
            .field("fetch", &self.fetch)
            .finish_non_exhaustive()
    }
}
