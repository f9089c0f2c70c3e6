//! The thread that compiles a model's variants. It exists only while requests wait for one.

use std::sync::Arc;
use std::{io, thread};

use tindra_runtime as runtime;

use super::{KeptVariant, Route, Variants, Waiter, lock, release_if_unneeded};
use crate::source::{CompiledNetwork, VariantKey};
use crate::{Error, Result};

/// Importing recurses into nested graphs and functions.
const STACK_BYTES: usize = 8 << 20;
/// For so many variants it is remembered that their first request failed.
const MOST_ON_PROBATION: usize = 16;

/// The variants that could not be compiled for some of a batch of requests.
type Failures = Vec<(VariantKey, Error)>;

impl Waiter {
    fn fail(self, error: Error) {
        let answer = error.for_host();
        _ = self.failure.set(error);
        self.request.fail(answer);
    }
}

impl Variants {
    /// Adds a waiter, and sees to it that a thread serves it.
    pub(super) fn enqueue(self: &Arc<Self>, waiter: Waiter) {
        let mut state = lock(&self.state);
        // Requests that have given up must neither pile up nor each have a variant compiled.
        let is_over = |waiter: &mut Waiter| waiter.request.is_answered();
        let over: Vec<_> = state.waiting.extract_if(.., is_over).collect();
        state.waiting.push(waiter);
        state.unserved = state.unserved + 1 - over.len();
        let is_served = std::mem::replace(&mut state.is_serving, true);
        drop(state);
        drop(over);
        if is_served {
            return;
        }

        let variants = self.clone();
        let thread = thread::Builder::new()
            .name("tindra-variants".into())
            .stack_size(STACK_BYTES)
            .spawn(move || variants.serve());
        match thread {
            Ok(_) => {}
            // The platform has no threads, so everything runs on the caller.
            Err(error) if error.kind() == io::ErrorKind::Unsupported => self.serve(),
            Err(error) => {
                let problem = format!("cannot start the thread that compiles variants: {error}");
                while let Some(waiters) = self.next_batch() {
                    for waiter in waiters {
                        self.note_served();
                        waiter.fail(Error::settings(&problem));
                    }
                }
            }
        }
    }

    /// Takes the waiters. If there are none, serving is over.
    fn next_batch(&self) -> Option<Vec<Waiter>> {
        let mut state = lock(&self.state);
        state.is_serving = !state.waiting.is_empty();
        state.is_serving.then(|| std::mem::take(&mut state.waiting))
    }

    fn serve(self: &Arc<Self>) {
        while let Some(waiters) = self.next_batch() {
            let mut failures = Failures::new();
            for waiter in waiters {
                // A panic, as in a custom operator, drops the waiter, which fails its request.
                let serve = || self.serve_one(waiter, &mut failures);
                drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(
                    serve,
                )));
            }
        }
    }

    fn serve_one(self: &Arc<Self>, waiter: Waiter, failures: &mut Failures) {
        if waiter.request.is_answered() && lock(&self.state).is_closed {
            return self.note_served();
        }
        let found = match self.route(&waiter.inputs) {
            Route::Variant(variant) => Ok((variant, None)),
            Route::Base | Route::Later => {
                let compiled = self.compile_for(&waiter, failures);
                compiled.map(|(variant, key)| (variant, Some(key)))
            }
        };
        self.note_served();
        let (variant, new_key) = match found {
            Ok(found) => found,
            Err(error) => return waiter.fail(error),
        };

        // The request keeps its variant, even if the model is dropped or the variant evicted.
        let network = variant.network.clone();
        let variants = Arc::downgrade(self);
        drop(waiter.inputs);
        waiter.request.submit_to(&network, move |result| {
            if let (Some(key), Err(runtime::Error::Device { .. })) = (new_key, result)
                && let Some(variants) = variants.upgrade()
            {
                variants.put_on_probation(key);
            }
            drop(variant);
        });
    }

    fn note_served(&self) {
        let mut state = lock(&self.state);
        state.unserved -= 1;
        release_if_unneeded(state);
    }

    fn compile_for(
        &self,
        waiter: &Waiter,
        failures: &mut Failures,
    ) -> Result<(Arc<CompiledNetwork>, VariantKey)> {
        let key = self.screen(&waiter.inputs, &waiter.options)?;
        if let Some((_, error)) = failures.iter().find(|(failed, _)| *failed == key) {
            return Err(error.clone());
        }
        match self.compile(&key) {
            Ok(variant) => Ok((variant, key)),
            Err(error) => {
                failures.push((key, error.clone()));
                Err(error)
            }
        }
    }

    fn compile(&self, key: &VariantKey) -> Result<Arc<CompiledNetwork>> {
        // Make room first, but evict no variant that could never be compiled again.
        self.source.file.check_unchanged()?;
        let mut state = lock(&self.state);
        let evicted = (state.kept.len() >= self.most_kept).then(|| state.kept.remove(0));
        drop(state);
        drop(evicted);

        let compiled = Arc::new(self.source.compile_variant(key, &self.base)?);
        lock(&self.state).kept.push(KeptVariant {
            key: key.clone(),
            compiled: compiled.clone(),
            is_reused: false,
        });
        Ok(compiled)
    }

    /// Drops a variant whose only request has failed, for a reason that shapes did not show. If it
    /// is compiled again it stays, so that repeating that request does not compile each time.
    fn put_on_probation(&self, key: VariantKey) {
        let mut state = lock(&self.state);
        if state.on_probation.contains(&key) || state.on_probation.len() == MOST_ON_PROBATION {
            return;
        }
        let is_unused = |variant: &KeptVariant| variant.key == key && !variant.is_reused;
        let Some(position) = state.kept.iter().position(is_unused) else {
            return;
        };
        let dropped = state.kept.remove(position);
        state.on_probation.push(key);
        drop(state);
        drop(dropped);
    }
}
