//! A model is compiled on two assumptions: inputs that share a symbol agree, and inputs that have
//! defaults are not fed. A request that breaks one is served by a variant that is compiled, from
//! the same file, without it.
//!
//! A request whose variant is not there is first [screened](screen), so that nothing is compiled
//! for one that cannot succeed. It is then deferred: the host keeps its deadline, while a thread
//! of this model compiles one variant at a time and passes the requests on.

mod compiling;
mod inference;
mod screen;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use screen::Screen;
use tindra_ir::{Signature, Value};
use tindra_runtime::{Context, Deferred, Network, Pending, RunOptions};

use crate::source::{CompiledNetwork, ModelSource, VariantKey, axis_symbols, input_symbols};
use crate::{Error, Result};

/// Nothing is left half changed under these locks, so poisoning carries no information.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether a request gives different sizes to two axes that have the same symbol.
fn sizes_disagree(signature: &Signature, context: &Context) -> bool {
    let mut sizes = HashMap::new();
    for port in signature.inputs() {
        // An input that is missing or has the wrong rank is left for the host to report.
        let Some(Ok(tensor)) = context.input(port.name()).map(Value::tensor) else {
            continue;
        };
        if tensor.shape().len() != axis_symbols(port).count() {
            continue;
        }
        for (symbol, &size) in axis_symbols(port).zip(tensor.shape()) {
            let Some(symbol) = symbol else {
                continue;
            };
            let first_size = *sizes.entry(symbol).or_insert(size);
            if size != first_size {
                return true;
            }
        }
    }
    false
}

/// Compiles a model's variants on demand, and keeps a few.
pub struct Variants {
    source: ModelSource,
    /// What the base network takes.
    base: Signature,
    most_kept: usize,
    screen: Screen,
    /// Whether the model is so small that screening a request takes a few milliseconds at most.
    screens_at_once: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The least recently used comes first.
    kept: Vec<KeptVariant>,
    waiting: Vec<Waiter>,
    /// The waiters that have not been passed on, those that the thread has taken included.
    unserved: usize,
    /// Whether a thread is serving `waiting`.
    is_serving: bool,
    /// Whether the model has been dropped.
    is_closed: bool,
    /// The variants that were dropped because the request that they were compiled for failed.
    on_probation: Vec<VariantKey>,
}

struct KeptVariant {
    key: VariantKey,
    compiled: Arc<CompiledNetwork>,
    /// Whether any request has come for it but the first.
    is_reused: bool,
}

/// A request whose variant was not there.
struct Waiter {
    request: Deferred,
    /// A copy of its inputs, which outlasts its deadline. The variant is compiled even so, or no
    /// request with a short deadline could ever run.
    inputs: Context,
    options: RunOptions,
    failure: Failure,
}

/// Gets the reason why a deferred request could not be passed on. Its answer has only as much of
/// that as a host's error can hold.
pub type Failure = Arc<OnceLock<Error>>;

/// Where a request goes.
pub enum Route {
    Base,
    Variant(Arc<CompiledNetwork>),
    /// Its variant is not there; see [`Variants::defer`].
    Later,
}

impl Variants {
    /// `None` if no request can need a variant: no symbol occurs twice, and no input has a default.
    pub fn if_needed(
        source: ModelSource,
        signature: &Signature,
        most_kept: usize,
        is_quick_to_import: bool,
    ) -> Option<Self> {
        let distinct_symbols: HashSet<_> = input_symbols(signature).collect();
        let shares_symbols = distinct_symbols.len() < input_symbols(signature).count();
        let has_defaults = signature.folded_inputs().next().is_some();
        if most_kept == 0 || (!shares_symbols && !has_defaults) {
            return None;
        }
        Some(Self {
            source: ModelSource {
                file: source.file.closed(),
                ..source
            },
            base: signature.clone(),
            most_kept,
            screen: Screen::default(),
            screens_at_once: is_quick_to_import,
            state: Mutex::default(),
        })
    }

    /// The assumptions that a request breaks, as far as the base network's signature shows.
    fn key_for(&self, context: &Context) -> VariantKey {
        let fed_defaults = self
            .base
            .folded_inputs()
            .filter(|name| context.input(name).is_some())
            .map(str::to_owned)
            .collect();
        VariantKey {
            fed_defaults,
            separate_symbols: sizes_disagree(&self.base, context),
        }
    }

    pub fn route(&self, context: &Context) -> Route {
        let key = self.key_for(context);
        if key.fed_defaults.is_empty() && !key.separate_symbols {
            return Route::Base;
        }
        // Only a variant's signature has the fed inputs' symbols, and they too may disagree.
        let serves = |variant: &KeptVariant| {
            variant.key.fed_defaults == key.fed_defaults
                && !sizes_disagree(&variant.compiled.signature, context)
        };
        let mut state = lock(&self.state);
        let candidates = state.kept.iter().enumerate().filter(|(_, x)| serves(x));
        // Shared symbols make for a better program.
        let best = candidates.min_by_key(|(_, variant)| variant.key.separate_symbols);
        let Some((position, _)) = best else {
            return Route::Later;
        };
        let mut variant = state.kept.remove(position);
        variant.is_reused = true;
        let compiled = variant.compiled.clone();
        state.kept.push(variant);
        Route::Variant(compiled)
    }

    /// Fails if a request cannot succeed, unless finding that out would take long.
    pub fn screen_quickly(&self, context: &Context, options: &RunOptions) -> Result<()> {
        if self.screens_at_once {
            self.screen(context, options)?;
        }
        Ok(())
    }

    /// The variant that a request needs, unless the request cannot succeed.
    fn screen(&self, context: &Context, options: &RunOptions) -> Result<VariantKey> {
        let key = self.key_for(context);
        self.screen
            .check(&self.source, &self.base, key, context, options)
    }

    /// Submits a request that has to wait for its variant. This does not block.
    pub fn defer(
        self: &Arc<Self>,
        base: &Network,
        context: Context,
        options: &RunOptions,
    ) -> (Pending, Failure) {
        let inputs = context
            .inputs()
            .map(|(name, x)| (name, x.clone()))
            .collect();
        let failure = Failure::default();
        let (pending, request) = base.defer(context, options);
        if let Some(request) = request {
            self.enqueue(Waiter {
                request,
                inputs,
                options: options.clone(),
                failure: failure.clone(),
            });
        }
        (pending, failure)
    }

    /// Lets go of the variants once no request waits for one. This does not block.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        release_if_unneeded(state);
    }
}

/// Unlocks, and drops the variants if neither the model nor a waiter is left to use them.
fn release_if_unneeded(mut state: MutexGuard<'_, State>) {
    if state.is_closed && state.unserved == 0 {
        let kept = std::mem::take(&mut state.kept);
        drop(state);
        drop(kept);
    }
}
