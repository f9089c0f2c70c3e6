use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tindra_ir::{Port, Value};
use tindra_onnx::Metadata;
use tindra_runtime::{self as runtime, Context, Host, Network, Pending, RunOptions};

use crate::variants::{CompiledNetwork, ModelSource, Variants};
use crate::{Error, ModelBuilder, Outputs, Result};

/// A compiled model on a host. It is cheap to clone, and any number of threads can run it at once.
///
/// Dropping the last clone never blocks: the model goes once its requests have finished.
///
/// A request may feed an input that has a default, or give different sizes to axes that the file
/// gives one name. Either needs a *variant*: the model, compiled again for requests of that kind.
/// The first such request waits for the compilation, and the four variants used last are kept. A
/// model that may need a variant keeps its file open, or its bytes in memory.
#[derive(Clone)]
pub struct Model(Arc<ModelState>);

struct ModelState {
    /// Serves every request that needs no variant.
    base: CompiledNetwork,
    host: Host,
    metadata: Metadata,
    /// `None` if no request can need one. The file is then closed, and bytes that were handed over
    /// are freed.
    variants: Option<Variants>,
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

    pub(crate) fn new(source: ModelSource) -> Result<Self> {
        let base = source.compile()?;
        let host = source.host.clone();
        let metadata = source.file.metadata().clone();
        let variants = Variants::if_needed(source, &base.signature);
        Ok(Self(Arc::new(ModelState {
            base,
            host,
            metadata,
            variants,
        })))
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
        let mut context: Context = inputs.into_iter().collect();
        self.run_with(&mut context, &RunOptions::new().with_wait_for_room(true))?;
        context.clear_inputs();
        Ok(Outputs(context))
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
        if !sizes_disagree && !feeds_default {
            return Err(refusal.into());
        }

        let Some(variant) = self.variant(context)? else {
            return Err(refusal.into());
        };
        match variant.network.run(context, options) {
            // An operator's failure is probably due to the sizes, so the error names both.
            Err(cause @ runtime::Error::Device { .. }) if sizes_disagree => {
                Err(Error::Disagreement {
                    mismatch: Box::new(refusal),
                    cause: Box::new(cause.into()),
                })
            }
            result => Ok(result?),
        }
    }

    /// Submits a request, to be waited for or awaited under any async runtime. Dropping the answer
    /// cancels it.
    ///
    /// This blocks, or fails, only if a variant has to be compiled.
    pub fn submit(&self, context: Context, options: &RunOptions) -> Result<Pending> {
        let variant = self.variant(&context)?;
        let compiled = variant.as_deref().unwrap_or(&self.0.base);
        Ok(compiled.network.submit(context, options))
    }

    /// The variant that these inputs need, or `None` if the base network serves them.
    fn variant(&self, context: &Context) -> Result<Option<Arc<CompiledNetwork>>> {
        match &self.0.variants {
            Some(variants) => variants.for_request(&self.0.base.signature, context),
            None => Ok(None),
        }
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
