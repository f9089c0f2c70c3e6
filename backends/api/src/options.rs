use std::fmt;

use tindra_ir::Bindings;

use crate::{Parallel, Serial};

/// How to compile a graph.
#[derive(Clone)]
pub struct CompileOptions<'a> {
    optimize: bool,
    sizes: Bindings,
    parallel: &'a dyn Parallel,
    largest_tensor: usize,
}

impl Default for CompileOptions<'_> {
    fn default() -> Self {
        let largest_tensor = usize::try_from(16u64 << 30).unwrap_or(usize::MAX);
        Self {
            optimize: true,
            sizes: Bindings::new(),
            parallel: &Serial,
            largest_tensor,
        }
    }
}

impl fmt::Debug for CompileOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompileOptions")
            .field("optimize", &self.optimize)
            .field("sizes", &self.sizes)
            .field("threads", &self.parallel.threads())
            .finish_non_exhaustive()
    }
}

impl<'a> CompileOptions<'a> {
    /// Whether nodes may be fused. Without, each runs as written. The default is on.
    #[must_use]
    pub fn with_optimize(self, optimize: bool) -> Self {
        Self { optimize, ..self }
    }

    /// The sizes to tune and plan for. Others must still run.
    #[must_use]
    pub fn with_sizes(self, sizes: Bindings) -> Self {
        Self { sizes, ..self }
    }

    /// The threads that may pack weights. Runs are expected to have as many.
    #[must_use]
    pub fn with_parallel(self, parallel: &'a dyn Parallel) -> Self {
        Self { parallel, ..self }
    }

    /// The most bytes that one computed tensor may take. The default is 16 GiB.
    #[must_use]
    pub fn with_largest_tensor(self, largest_tensor: usize) -> Self {
        Self {
            largest_tensor,
            ..self
        }
    }

    /// See [`Self::with_optimize`].
    pub fn optimize(&self) -> bool {
        self.optimize
    }

    /// See [`Self::with_sizes`]. Any symbol may be missing.
    pub fn sizes(&self) -> &Bindings {
        &self.sizes
    }

    /// See [`Self::with_parallel`].
    pub fn parallel(&self) -> &'a dyn Parallel {
        self.parallel
    }

    /// See [`Self::with_largest_tensor`].
    pub fn largest_tensor(&self) -> usize {
        self.largest_tensor
    }
}
