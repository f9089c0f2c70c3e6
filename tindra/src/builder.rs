use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use tindra_backend::Backend;
use tindra_ir::{Bindings, Graph, Symbol};
use tindra_onnx::{ImportOptions, ModelFile, ModelLimits};
use tindra_runtime::{Batching, Device, Host, LoadOptions, LocalDevice};

use crate::source::{CompiledNetwork, ModelSource, check_axis_names};
use crate::{Cpu, CustomOperator, Error, Model, Result};

/// How many variants a model keeps, unless set.
const DEFAULT_VARIANTS: usize = 4;

/// Settings for loading a [`Model`].
///
/// A model runs on the process-wide host, unless it is given [another](Self::host), or gets one of
/// its own by asking for threads, a backend or devices.
#[derive(Clone, Default)]
#[must_use]
pub struct ModelBuilder {
    host: Option<Host>,
    threads: Option<usize>,
    devices: Vec<Arc<dyn Device>>,
    is_unoptimized: bool,
    dims: Vec<(String, usize)>,
    variants: Option<usize>,
    batching: Option<Batching>,
    import: ImportOptions,
    load: LoadOptions,
}

impl ModelBuilder {
    /// Runs on this host, sharing its threads and devices with the other models there.
    pub fn host(self, host: &Host) -> Self {
        Self {
            host: Some(host.clone()),
            ..self
        }
    }

    /// The most threads that compute at once, callers included. With 0, everything runs on the
    /// caller.
    pub fn threads(self, threads: usize) -> Self {
        Self {
            threads: Some(threads),
            ..self
        }
    }

    /// Adds a device that runs this backend in this process, with unlimited memory.
    pub fn backend(self, backend: impl Backend + 'static) -> Self {
        let name = format!("{}{}", backend.name(), self.devices.len());
        self.device(LocalDevice::new(&name, Arc::new(backend)))
    }

    /// Adds a device. Each node goes to the first whose backend supports it. Without any, there is
    /// one [`Cpu`].
    pub fn device(mut self, device: impl Device) -> Self {
        self.devices.push(Arc::new(device));
        self
    }

    /// Whether the graph is rewritten and its nodes are fused. The default is on.
    pub fn optimize(self, optimize: bool) -> Self {
        Self {
            is_unoptimized: !optimize,
            ..self
        }
    }

    /// Sets the size of a named input axis, such as `batch`. Memory is planned for this size, and a
    /// request with a larger one is refused.
    pub fn dim(mut self, name: &str, size: usize) -> Self {
        self.dims.push((name.to_owned(), size));
        self
    }

    /// The most [variants](Model#variants) that the model keeps, each with its own copy of the
    /// weights. The default is 4. With 0 none is ever compiled, and a request that would need one
    /// is refused.
    pub fn variants(self, most: usize) -> Self {
        Self {
            variants: Some(most),
            ..self
        }
    }

    /// Whether concurrent requests are joined into batches. The default is off.
    pub fn batching(self, batching: Batching) -> Self {
        Self {
            batching: Some(batching),
            ..self
        }
    }

    /// Makes the intermediate value of this name a further output.
    pub fn expose(self, name: &str) -> Self {
        Self {
            import: self.import.with_exposed(name),
            ..self
        }
    }

    /// Registers a custom operator, which computes the nodes of this domain and name.
    pub fn operator(
        self,
        domain: &str,
        name: &str,
        operator: impl CustomOperator + 'static,
    ) -> Self {
        Self {
            import: self.import.with_operator(domain, name, Arc::new(operator)),
            ..self
        }
    }

    /// Whether products with block-quantized weights round their other operand to 8 bits, which is
    /// faster. By default those do whose node has an `accuracy_level` of 4.
    pub fn int8_activations(self, allow: bool) -> Self {
        Self {
            import: self.import.with_int8_activations(allow),
            ..self
        }
    }

    /// How the file is imported. This replaces earlier calls of [`Self::expose`],
    /// [`Self::operator`] and [`Self::int8_activations`].
    pub fn import_options(self, import: ImportOptions) -> Self {
        Self { import, ..self }
    }

    /// Slots, partitioning, replication and limits. Sizes and optimization are set by this builder
    /// instead.
    pub fn load_options(self, load: LoadOptions) -> Self {
        Self { load, ..self }
    }

    /// Loads and compiles a `.onnx` file.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Model> {
        self.load_file(ModelFile::open(path, &ModelLimits::default())?)
    }

    /// As [`Self::load`], from a `Vec<u8>` or what `include_bytes!` gives.
    pub fn load_bytes(self, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Model> {
        self.load_file(ModelFile::from_bytes(bytes, &ModelLimits::default())?)
    }

    /// Compiles a model that was opened with other limits, or with a resolver for its external
    /// data.
    pub fn load_file(self, file: ModelFile) -> Result<Model> {
        let (import, variants) = (self.import.clone(), self.variants);
        let (host, load, sizes) = self.resolve()?;
        let source = ModelSource {
            file,
            host,
            import,
            load,
            sizes,
        };
        Model::new(source, variants.unwrap_or(DEFAULT_VARIANTS))
    }

    /// Compiles a graph, such as one [with caches](Graph::with_caches). The model has no metadata
    /// and no [variants](Model#variants).
    pub fn load_graph(self, graph: Graph) -> Result<Model> {
        let (host, load, sizes) = self.resolve()?;
        check_axis_names(&sizes, graph.signature())?;
        let base = CompiledNetwork::add(&host, "graph", graph, &load.with_sizes(sizes))?;
        Ok(Model::without_file(base, host))
    }

    /// For those who import a file themselves: its options, and whether to optimize.
    #[doc(hidden)]
    pub fn import_settings(&self) -> (&ImportOptions, bool) {
        (&self.import, !self.is_unoptimized)
    }

    /// The size that was [set](Self::dim) for an axis.
    #[doc(hidden)]
    pub fn size_of(&self, name: &str) -> Option<usize> {
        self.dims
            .iter()
            .rfind(|(own, _)| own == name)
            .map(|&(_, size)| size)
    }

    /// Whether some device's memory is limited, so that every axis needs a size.
    #[doc(hidden)]
    pub fn needs_sizes(&self) -> bool {
        let is_limited = |device: &dyn Device| device.info().memory().is_some();
        let mut own = self.devices.iter();
        let is_host_limited = |host: &Host| host.devices().any(|device| is_limited(&**device));
        own.any(|device| is_limited(&**device)) || self.host.as_ref().is_some_and(is_host_limited)
    }

    /// The host, how networks are added to it, and the sizes that were set.
    fn resolve(self) -> Result<(Host, LoadOptions, Bindings)> {
        let wants_own_host = self.threads.is_some() || !self.devices.is_empty();
        let host = match self.host {
            Some(_) if wants_own_host => {
                return Err(Error::settings(
                    "a host brings its threads and devices; set them there",
                ));
            }
            Some(host) => host,
            None if wants_own_host => start_host(self.threads, self.devices)?,
            None => shared_host()?,
        };

        let mut sizes = Bindings::new();
        for (name, size) in &self.dims {
            sizes.set(&Symbol::named(name), *size)?;
        }

        let mut load = self.load.with_optimize(!self.is_unoptimized);
        if !self.is_unoptimized {
            load = load.with_rewrite(|graph| Ok(crate::optimize(graph)));
        }
        if let Some(batching) = self.batching {
            load = load.with_batching(batching);
        }
        Ok((host, load, sizes))
    }
}

pub(crate) fn start_host(
    threads: Option<usize>,
    mut devices: Vec<Arc<dyn Device>>,
) -> Result<Host> {
    if devices.is_empty() {
        devices.push(Arc::new(LocalDevice::new("cpu0", Arc::new(Cpu::new()))));
    }
    let mut builder = Host::builder().devices(devices);
    if let Some(threads) = threads {
        builder = builder.threads(threads);
    }
    Ok(builder.build()?)
}

/// The process-wide host, which starts on first use. If it fails to start, the next call tries
/// again.
pub fn shared_host() -> Result<Host> {
    static SHARED: Mutex<Option<Host>> = Mutex::new(None);
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(host) = &*shared {
        return Ok(host.clone());
    }
    let host = start_host(None, Vec::new())?;
    *shared = Some(host.clone());
    Ok(host)
}

impl fmt::Debug for ModelBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelBuilder")
            .field("threads", &self.threads)
            .field("dims", &self.dims)
            .finish_non_exhaustive()
    }
}
