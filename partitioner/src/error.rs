/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a graph cannot be partitioned, or a plan is not valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or an entry of a configuration is wrong; the text names it.
    #[error("{0}")]
    Settings(String),
    /// No backend that may take these nodes does. Each entry names a node and gives every backend's
    /// reason.
    #[error("no backend runs {}", abridged(.0, "; "))]
    Unsupported(Vec<String>),
    /// Memory must be known, but this symbol has no bound.
    #[error(
        "the memory needed depends on {0:?}, which has no bound; give the largest size that it may \
         have"
    )]
    Unbounded(String),
    /// A backend could not say how much memory a partition needs.
    #[error("cannot tell how much memory backend {backend:?} needs: {reason}")]
    #[non_exhaustive]
    Unmeasurable {
        /// The backend's name.
        backend: String,
        /// Why not.
        reason: String,
    },
    /// Something does not fit.
    #[error(
        "{what} needs {needed} bytes, but the limit is {limit} bytes; use more or larger devices, \
         fewer slots or smaller sizes"
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The node, partition, logical device or model.
        what: String,
        /// The bytes that it needs.
        needed: usize,
        /// The bytes that there are.
        limit: usize,
    },
    /// More logical devices than physical ones.
    #[error(
        "the plan needs {needed} devices of backend {backend:?}, but there are {limit}; let \
         partitions share a logical device"
    )]
    #[non_exhaustive]
    Count {
        /// The backend's name.
        backend: String,
        /// Its distinct logical devices.
        needed: usize,
        /// Its physical devices.
        limit: usize,
    },
    /// A logical device has partitions of two backends.
    #[error(
        "logical device {device} has partitions of both {first:?} and {second:?}; give each \
         backend its own"
    )]
    #[non_exhaustive]
    MixedBackends {
        /// The logical device.
        device: usize,
        /// One backend.
        first: String,
        /// The other.
        second: String,
    },
    /// A logical device receives too many tensors from other partitions.
    #[error(
        "logical device {device} needs {needed} peer inputs, but the limit is {limit}; use fewer \
         slots or cut fewer tensors"
    )]
    #[non_exhaustive]
    PeerInputs {
        /// The logical device.
        device: usize,
        /// Its inputs from other partitions, times the slots.
        needed: usize,
        /// Its backend's limit.
        limit: usize,
    },
    /// There are no partitions.
    #[error("the plan has no partitions")]
    Empty,
    /// These partitions wait for one another.
    #[error(
        "partitions {} form a cycle; move nodes so that tensors flow one way",
        abridged(.0, ", ")
    )]
    Cycle(Vec<String>),
    /// This partition is no entry and has no edges.
    #[error(
        "partition {0:?} is isolated: it is no entry and has no edges; give it nodes or remove it"
    )]
    Isolated(String),
    /// No entry leads to this partition.
    #[error("partition {0:?} is not reachable from an entry")]
    Unreachable(String),
    /// [`place`](crate::place::Placer::place) found no device with room for this node.
    #[error(
        "no device can take node {0}: it runs on none, or there is no room for it and the nodes \
         tied to it"
    )]
    Unplaceable(usize),
    /// A graph could not be built or rewritten.
    #[error(transparent)]
    Ir(#[from] tindra_ir::Error),
}

/// Joins the first few items, and counts the rest.
fn abridged(items: &[String], separator: &str) -> String {
    const SHOWN: usize = 10;
    match items.len().saturating_sub(SHOWN) {
        0 => items.join(separator),
        more => format!(
            "{}{separator}and {more} more",
            items[..SHOWN].join(separator)
        ),
    }
}

/// Says that `name` is no `kind`, and suggests the nearest that is.
pub(crate) fn unknown<'a>(
    kind: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    // Comparing takes the product of two lengths, and names can be of any length. Their ends differ
    // most, so only those are compared.
    let tail = |text: &str| text.chars().rev().take(128).collect::<String>();
    let wanted = tail(name);
    let distance = |other: &&str| strsim::osa_distance(&wanted, &tail(other));
    match known.into_iter().min_by_key(distance) {
        Some(nearest) => format!("there is no {kind} {name:?}; did you mean {nearest:?}?"),
        None => format!("there is no {kind} {name:?}"),
    }
}
