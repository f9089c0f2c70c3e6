use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tindra_ir::{Port, Value};
use tindra_onnx::Metadata;
use tindra_runtime::{self as runtime, Context, Host, Network, Pending, RunOptions};

use crate::source::{CompiledNetwork, ModelSource};
use crate::variants::{Route, Variants};
use crate::{Error, ModelBuilder, Outputs, Request, Result};

/// A compiled model on a host. It is cheap to clone, and any number of threads can run it at once.
///
/// Dropping the last clone never blocks: the model goes once its requests have finished.
///
/// # Variants
///
/// A request may feed an input that has a default, or give different sizes to axes that the file
/// gives one name. Either needs a *variant*: the model, compiled again for requests of that kind.
/// That happens on another thread, while the first such requests wait until their deadlines. A
/// request whose shapes show that it cannot succeed is refused instead. The four variants used last
/// are kept, unless [set otherwise](ModelBuilder::variants).
///
/// A model keeps no file open. If its file has changed or is gone by the time that a variant is
/// needed, those requests may fail. A model that was loaded from bytes keeps them for its variants.
#[derive(Clone)]
pub struct Model(Arc<ModelState>);

struct ModelState {
    /// Serves every request that needs no variant.
    base: CompiledNetwork,
    host: Host,
    metadata: Metadata,
    /// `None` if no request can have one. Bytes that were handed over are then freed.
    variants: Option<Arc<Variants>>,
}

impl Drop for ModelState {
    fn drop(&mut self) {
        if let Some(variants) = &self.variants {
            variants.close();
        }
    }
}

impl Model {
    /// Loads and compiles a `.onnx` file for the CPU, on the process-wide host.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, is no valid model, exceeds a limit, or [uses what Tindra
    /// lacks](Error::is_unsupported).
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::builder().load(path)
    }

    /// As [`Self::load`], from a `Vec<u8>` or what `include_bytes!` gives. For external data, see
    /// [`ModelBuilder::load_file`].
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::builder().load_bytes(bytes)
    }

    /// Starts from the default settings.
    pub fn builder() -> ModelBuilder {
        ModelBuilder::default()
    }

    pub(crate) fn new(source: ModelSource, most_variants: usize) -> Result<Self> {
        let (base, is_quick_to_import) = source.compile()?;
        let host = source.host.clone();
        let metadata = source.file.metadata().clone();
        let variants =
            Variants::if_needed(source, &base.signature, most_variants, is_quick_to_import)
                .map(Arc::new);
        Ok(Self(Arc::new(ModelState {
            base,
            host,
            metadata,
            variants,
        })))
    }

    pub(crate) fn without_file(base: CompiledNetwork, host: Host) -> Self {
        Self(Arc::new(ModelState {
            base,
            host,
            metadata: Metadata::default(),
            variants: None,
        }))
    }

    pub(crate) fn has_effects(&self) -> bool {
        self.0.base.has_effects
    }

    /// The inputs that have no default.
    pub fn inputs(&self) -> &[Port] {
        self.0.base.signature.inputs()
    }

    /// The names of the inputs that have a default.
    pub fn inputs_with_defaults(&self) -> impl Iterator<Item = &str> {
        self.0.base.signature.folded_inputs()
    }

    /// The outputs, with the types that follow from the inputs'.
    pub fn outputs(&self) -> &[Port] {
        self.0.base.signature.outputs()
    }

    /// What the file says about the model.
    pub fn metadata(&self) -> &Metadata {
        &self.0.metadata
    }

    /// The host that it runs on.
    pub fn host(&self) -> &Host {
        &self.0.host
    }

    /// The model's network on its host, for listing partitions and for submitting with a callback.
    /// Requests made through it cannot use variants. It is removed when the model is dropped.
    pub fn network(&self) -> &Network {
        &self.0.base.network
    }

    /// Computes the outputs from inputs given by name. If the host is busy, it waits its turn.
    ///
    /// # Errors
    ///
    /// If an input is missing, unknown or of the wrong type or shape, or if an operator cannot take
    /// its operands.
    pub fn run(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
    ) -> Result<Outputs> {
        let mut context = inputs.into_iter().collect();
        self.run_with(&mut context, &RunOptions::new().with_wait_for_room(true))?;
        Ok(Outputs::new(context))
    }

    /// Prepares a run that can have a priority or a timeout, and can be awaited.
    pub fn request(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
    ) -> Request {
        Request::new(self.clone(), inputs.into_iter().collect())
    }

    /// Runs a request with a priority or a deadline, and blocks until its outputs are in `context`.
    /// A context that is used again lends the memory of its outputs to the next run.
    pub fn run_with(&self, context: &mut Context, options: &RunOptions) -> Result<()> {
        // Most requests suit the base network, so they are not examined until it refuses one.
        let refusal = match self.network().run(context, options) {
            Ok(()) => return Ok(()),
            Err(error) => error,
        };
        let sizes_disagree = matches!(
            refusal,
            runtime::Error::Ir(tindra_ir::Error::SymbolMismatch { .. })
        );
        let feeds_default = matches!(refusal, runtime::Error::FoldedInput(_));
        let variants = match &self.0.variants {
            Some(variants) if sizes_disagree || feeds_default => variants,
            _ => return Err(refusal.into()),
        };

        let result = match variants.route(context) {
            Route::Base => return Err(refusal.into()),
            Route::Variant(variant) => variant.network.run(context, options),
            Route::Later => {
                let options = options.starting_now();
                variants.screen_quickly(context, &options)?;
                let inputs = std::mem::take(context);
                let (pending, failure) = variants.defer(self.network(), inputs, &options);
                let completion = pending.wait();
                *context = completion.context;
                if let Some(error) = failure.get() {
                    return Err(error.clone());
                }
                completion.result
            }
        };
        result.map_err(|error| match error {
            runtime::Error::Device { .. } => Error::in_variant(Some(refusal), error),
            error => error.into(),
        })
    }

    /// Submits a request, to be waited for or awaited under any async runtime. Dropping the answer
    /// cancels it.
    ///
    /// This does not wait for a variant to be compiled, and never fails: every error comes as the
    /// answer.
    pub fn submit(&self, context: Context, options: &RunOptions) -> Result<Pending> {
        let base = self.network();
        let Some(variants) = &self.0.variants else {
            return Ok(base.submit(context, options));
        };
        Ok(match variants.route(&context) {
            Route::Base => base.submit(context, options),
            Route::Variant(variant) => variant.network.submit(context, options),
            Route::Later => {
                let options = options.starting_now();
                match variants.screen_quickly(&context, &options) {
                    Ok(()) => variants.defer(base, context, &options).0,
                    Err(error) => base.refuse(context, error.for_host()),
                }
            }
        })
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish()
    }
}
