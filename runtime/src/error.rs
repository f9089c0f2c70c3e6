use std::panic::{AssertUnwindSafe, catch_unwind};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a host refused or failed something.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No network has this name, or it is being removed.
    #[error("there is no network named {0:?}")]
    NotFound(String),
    /// A network with this name exists, or is being added or removed.
    #[error("the name {0:?} is taken; remove or replace that network, or choose another name")]
    Duplicate(String),
    /// Too many requests are running and waiting.
    #[error("the queue is full; try again later, wait for room, or raise the limits")]
    QueueFull,
    /// The deadline passed.
    #[error("the request's deadline passed")]
    Timeout,
    /// The request was cancelled.
    #[error("the request was cancelled")]
    Cancelled,
    /// The host has been shut down.
    #[error("the host has been shut down")]
    ShutDown,
    /// A graph or its inputs break a rule. A request's input that is missing, unknown, or of the
    /// wrong type or shape is an [`Input`](tindra_ir::Error::Input) error.
    #[error(transparent)]
    Ir(#[from] tindra_ir::Error),
    /// The request feeds an input whose default the network holds as a constant.
    #[error("input {0:?} was compiled as a constant, so it cannot be fed")]
    FoldedInput(String),
    /// There is no such output to fetch or read.
    #[error("output {name:?} {problem}")]
    #[non_exhaustive]
    NoOutput {
        /// The name that was asked for.
        name: String,
        /// Why there is none, as the rest of a sentence.
        problem: String,
    },
    /// A network or a request needs more of a device's memory than it may have.
    #[error(
        "{what} needs {needed} bytes of device memory, but the limit is {limit}; \
         use more or larger devices, fewer slots or smaller sizes"
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// What needs the memory.
        what: String,
        /// The bytes needed.
        needed: usize,
        /// The bytes that it may have.
        limit: usize,
    },
    /// The graph cannot be cut to suit the devices.
    #[error(transparent)]
    Partition(tindra_partitioner::Error),
    /// No backend runs some node. The text names it and gives the reason.
    #[error("{0}")]
    Unsupported(String),
    /// A device or its backend failed: in starting, compiling, loading, copying or running.
    #[error("{cause} (on device {device:?})")]
    #[non_exhaustive]
    Device {
        /// The device's name.
        device: String,
        /// What it reported.
        cause: tindra_backend::Error,
    },
    /// Settings that are out of range or contradict each other, or a thread that could not start.
    #[error("{0}")]
    Settings(String),
}

impl From<tindra_partitioner::Error> for Error {
    fn from(error: tindra_partitioner::Error) -> Self {
        match error {
            tindra_partitioner::Error::Unsupported(_) => Self::Unsupported(error.to_string()),
            tindra_partitioner::Error::OutOfMemory {
                what,
                needed,
                limit,
                ..
            } => Self::OutOfMemory {
                what,
                needed,
                limit,
            },
            tindra_partitioner::Error::Ir(error) => Self::Ir(error),
            error => Self::Partition(error),
        }
    }
}

impl Error {
    /// Whether a device was lost, so that the same request may succeed if it is made again.
    pub fn is_lost_device(&self) -> bool {
        matches!(
            self,
            Self::Device {
                cause: tindra_backend::Error::Lost(_),
                ..
            }
        )
    }

    /// A backend's error as the host reports it, with the name of the device.
    pub(crate) fn on_device(device: &str, cause: tindra_backend::Error) -> Self {
        match cause {
            tindra_backend::Error::Unsupported(reason) => {
                Self::Unsupported(format!("{reason} (on device {device:?})"))
            }
            tindra_backend::Error::OutOfMemory { needed, limit, .. } => Self::OutOfMemory {
                what: format!("the work on device {device:?}"),
                needed,
                limit,
            },
            cause => Self::Device {
                device: device.to_owned(),
                cause,
            },
        }
    }

    pub(crate) fn input(name: &str, problem: String) -> Self {
        Self::Ir(tindra_ir::Error::input(name, problem))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::Ir(tindra_ir::Error::Invalid(message.into()))
    }
}

pub(crate) fn wrong_outputs() -> tindra_backend::Error {
    tindra_backend::Error::Failed("the device returned a wrong number of outputs".into())
}

/// Calls code that is not ours, turning its panic into a failure. The panic hook has printed the
/// message.
pub(crate) fn catch_panic<T>(
    call: impl FnOnce() -> tindra_backend::Result<T>,
) -> tindra_backend::Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| {
        Err(tindra_backend::Error::Failed(
            "the backend or device panicked".into(),
        ))
    })
}

/// Calls code that is not ours, where a panic has nobody to be reported to but the panic hook.
pub(crate) fn ignore_panic(call: impl FnOnce()) {
    drop(catch_unwind(AssertUnwindSafe(call)));
}
