use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use tindra_backend::Backend;
use tindra_ir::{Bindings, Symbol};
use tindra_onnx::{ImportOptions, ModelFile, ModelLimits};
use tindra_runtime::{Device, Host, LoadOptions, LocalDevice};

use crate::variants::Recipe;
use crate::{Cpu, CustomOperator, Error, Model, Result};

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
    import: ImportOptions,
    load: LoadOptions,
}

impl ModelBuilder {
    /// Runs on this host, beside its other networks.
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

    /// The size to plan for along the inputs' axes of this name, which is also the most that a
    /// request may have.
    pub fn dim(mut self, name: &str, size: usize) -> Self {
        self.dims.push((name.to_owned(), size));
        self
    }

    /// Makes the intermediate value of this name a further output.
    pub fn expose(self, name: &str) -> Self {
        Self {
            import: self.import.with_exposed(name),
            ..self
        }
    }

    /// Has the nodes of this domain and name computed by an operator of the caller's.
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

    /// How the file is imported. This replaces earlier calls of [`Self::expose`] and
    /// [`Self::operator`].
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
        let has_own = self.threads.is_some() || !self.devices.is_empty();
        let host = match self.host {
            Some(_) if has_own => {
                return Err(Error::settings(
                    "a host brings its threads and devices; set them there",
                ));
            }
            Some(host) => host,
            None if has_own => start_host(self.threads, self.devices)?,
            None => shared_host()?,
        };
        let mut sizes = Bindings::new();
        self.dims
            .iter()
            .try_for_each(|(name, size)| sizes.set(&Symbol::named(name), *size))?;
        let load = match self.is_unoptimized {
            true => self.load.with_optimize(false),
            false => self
                .load
                .with_optimize(true)
                .with_rewrite(|graph| Ok(crate::optimize(graph))),
        };
        Model::new(Recipe {
            file,
            host,
            import: self.import,
            load,
            sizes,
        })
    }
}

fn start_host(threads: Option<usize>, mut devices: Vec<Arc<dyn Device>>) -> Result<Host> {
    if devices.is_empty() {
        devices.push(Arc::new(LocalDevice::new("cpu0", Arc::new(Cpu::new()))));
    }
    let builder = Host::builder().devices(devices);
    Ok(threads
        .into_iter()
        .fold(builder, |builder, threads| builder.threads(threads))
        .build()?)
}

pub fn shared_host() -> Result<Host> {
    static SHARED: Mutex<Option<Host>> = Mutex::new(None);
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    let host = shared
        .take()
        .map_or_else(|| start_host(None, Vec::new()), Ok)?;
    Ok(shared.insert(host).clone())
}

impl fmt::Debug for ModelBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelBuilder")
            .field("threads", &self.threads)
            .field("dims", &self.dims)
            .finish_non_exhaustive()
    }
}
