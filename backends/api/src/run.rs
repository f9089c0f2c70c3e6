use std::fmt;
use std::sync::Arc;

use crate::{Parallel, Serial};

/// What a runner is lent for one request.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    parallel: &'a dyn Parallel,
    observer: Option<&'a dyn Observer>,
    memory_limit: usize,
}

impl Default for Run<'_> {
    fn default() -> Self {
        Self::new(&Serial)
    }
}

impl fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run")
            .field("threads", &self.parallel.threads())
            .finish_non_exhaustive()
    }
}

impl<'a> Run<'a> {
    /// A run on these threads, unobserved and without a memory limit.
    pub fn new(parallel: &'a dyn Parallel) -> Self {
        Self {
            parallel,
            observer: None,
            memory_limit: usize::MAX,
        }
    }

    /// Has each step reported to `observer`.
    #[must_use]
    pub fn with_observer(self, observer: Option<&'a dyn Observer>) -> Self {
        Self { observer, ..self }
    }

    /// Limits the bytes of intermediates and scratch.
    #[must_use]
    pub fn with_memory_limit(self, memory_limit: usize) -> Self {
        Self {
            memory_limit,
            ..self
        }
    }

    /// The threads that the request may use.
    pub fn parallel(&self) -> &'a dyn Parallel {
        self.parallel
    }

    /// Whoever wants to hear of each step.
    pub fn observer(&self) -> Option<&'a dyn Observer> {
        self.observer
    }

    /// The most bytes of intermediates and scratch. A runner that needs more returns
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory).
    pub fn memory_limit(&self) -> usize {
        self.memory_limit
    }
}

/// Hears of each step of a run, on the thread that drives it, for profiles and traces.
pub trait Observer: Sync {
    /// Calls `work`, which does the step, exactly once.
    fn step(&self, step: &Step, work: &mut dyn FnMut());
}

/// One unit of a program: a node, or several that were fused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    operator: Arc<str>,
    label: Arc<str>,
    is_fallback: bool,
    operations: u64,
    bytes: u64,
}

impl Step {
    /// A step of a kind such as `Conv+Relu`, at the node that users know as `label`.
    pub fn new(operator: &str, label: &str) -> Self {
        Self {
            operator: operator.into(),
            label: label.into(),
            is_fallback: false,
            operations: 0,
            bytes: 0,
        }
    }

    /// Whether the backend hands the step to slower, general code. By default it does not.
    #[must_use]
    pub fn with_fallback(self, is_fallback: bool) -> Self {
        Self {
            is_fallback,
            ..self
        }
    }

    /// Adds the arithmetic operations of the plain algorithm and the bytes read and written, at one
    /// request's sizes.
    #[must_use]
    pub fn with_cost(self, operations: u64, bytes: u64) -> Self {
        Self {
            operations,
            bytes,
            ..self
        }
    }

    /// The kind of step.
    pub fn operator(&self) -> &str {
        &self.operator
    }

    /// The name of its main node; it may be empty.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// See [`Self::with_fallback`].
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }

    /// See [`Self::with_cost`]; 0 if unknown.
    pub fn operations(&self) -> u64 {
        self.operations
    }

    /// See [`Self::with_cost`]; 0 if unknown.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}
