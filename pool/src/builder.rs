//! A pool's settings.

use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::sync::Arc;

use crate::os;
use crate::pool::Pool;
use crate::ranking::Searcher;
use crate::shared::SharedPool;

const MAX_THREADS: usize = 4096;

/// Settings for a [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    threads: Option<usize>,
    intra_threads: usize,
    sub_pools: Vec<(usize, Range<f64>)>,
    handles: usize,
    nice: u8,
}

impl Default for PoolBuilder {
    fn default() -> Self {
        Self {
            threads: None,
            intra_threads: 0,
            sub_pools: Vec::new(),
            handles: 128,
            nice: 0,
        }
    }
}

impl PoolBuilder {
    /// The most threads that compute at once, callers included: at most 4096. By default, as many
    /// as the process may use, which respects its cgroup quota and affinity. With 0 there are no
    /// workers, and callers run everything. That is also the default on a platform without
    /// threads, such as WebAssembly in a browser.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// How many of the threads take only [intra tasks and pieces](crate#terms), which are short.
    /// The others are *general*. None by default.
    pub fn intra_threads(mut self, threads: usize) -> Self {
        self.intra_threads = threads;
        self
    }

    /// Makes `threads` of the general threads look first at one `share` of the ranked requests,
    /// from 0 (the most urgent) to 1. A sub-pool for the lower ranks keeps them moving: what it
    /// takes there gives way to nobody.
    pub fn sub_pool(mut self, threads: usize, share: Range<f64>) -> Self {
        self.sub_pools.push((threads, share));
        self
    }

    /// The most requests that can be active at once. The default is 128.
    pub fn handles(mut self, handles: usize) -> Self {
        self.handles = handles;
        self
    }

    /// Raises the workers' nice value by this much, on Linux. Other threads, such as those that
    /// serve a network, then get a busy processor sooner. So do other programs. The default is 0.
    pub fn nice(mut self, increment: u8) -> Self {
        self.nice = increment;
        self
    }

    /// Starts the workers.
    ///
    /// # Errors
    /// [`InvalidInput`](io::ErrorKind::InvalidInput) if the settings contradict each other, or the
    /// system's error if a thread cannot start.
    pub fn build(self) -> io::Result<Pool> {
        if let Some(threads) = self.threads {
            return self.start(threads);
        }
        let available = std::thread::available_parallelism().map_or(1, NonZero::get);
        match self.start(available) {
            // The platform has no threads, so callers run everything.
            Err(error) if error.kind() == io::ErrorKind::Unsupported => self.start(0),
            started => started,
        }
    }

    /// Makes a pool with this many worker threads.
    fn start(&self, workers: usize) -> io::Result<Pool> {
        let searchers = self
            .searchers(workers)
            .map_err(|why| io::Error::new(io::ErrorKind::InvalidInput, why))?;
        let mut shared = SharedPool::new(searchers, workers > 0, self.handles);
        // Workers start each other, so it is settled here, or the increments would add up.
        shared.nice = (self.nice > 0).then(|| os::nice_value() + i32::from(self.nice));
        let pool = Pool {
            shared: Arc::new(shared),
        };
        for _ in 0..workers {
            pool.shared.lock().start_worker(&pool.shared)?;
        }
        Ok(pool)
    }

    /// Checks the settings, and gives each place its way of searching for tasks: sub-pools first,
    /// then the other general places, then the intra ones.
    fn searchers(&self, workers: usize) -> Result<Vec<Searcher>, String> {
        if workers > MAX_THREADS {
            return Err(format!(
                "a pool has at most {MAX_THREADS} threads, not {workers}"
            ));
        }
        if self.handles == 0 {
            return Err("a pool needs at least one handle".into());
        }
        // A pool without workers still has one place, for its callers.
        let places = workers.max(1);
        let intra = self.intra_threads;
        let general = places.saturating_sub(intra);
        if general == 0 {
            return Err(format!(
                "{intra} intra threads leave no general one among {workers}"
            ));
        }

        let mut searchers = Vec::with_capacity(places);
        for (threads, share) in &self.sub_pools {
            if !(0.0 <= share.start && share.start < share.end && share.end <= 1.0) {
                return Err(format!(
                    "a sub-pool's share must be a part of 0..1, not {share:?}"
                ));
            }
            if *threads > general - searchers.len() {
                return Err(format!(
                    "the sub-pools have more threads than the {general} general ones"
                ));
            }
            let searcher = Searcher::sub_pool(share.clone());
            searchers.resize(searchers.len() + threads, searcher);
        }
        searchers.resize(general, Searcher::general());
        searchers.resize(places, Searcher::intra());
        Ok(searchers)
    }
}
