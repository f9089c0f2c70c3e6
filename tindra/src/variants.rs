//! A model is compiled on two assumptions: inputs that share a symbol agree, and inputs that have
//! defaults are not fed. A request that breaks one is served by a variant that is compiled, from
//! the same file, without it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use tindra_ir::{Bindings, Dim, Graph, Port, Signature, Symbol, Value};
use tindra_onnx::{ImportOptions, ModelFile};
use tindra_runtime::{Context, Host, LoadOptions, Network};

use crate::{Error, Result};

/// How many variants a model keeps. Each holds its own copy of the weights.
const MAX_VARIANTS: usize = 4;

/// A model's file and settings: all that it takes to compile the model again.
pub struct ModelSource {
    pub file: ModelFile,
    pub host: Host,
    pub import: ImportOptions,
    pub load: LoadOptions,
    pub sizes: Bindings,
}

/// A network that is retired, without waiting, when it is dropped.
pub struct CompiledNetwork {
    pub network: Network,
    pub signature: Signature,
}

impl Drop for CompiledNetwork {
    fn drop(&mut self) {
        self.network.retire();
    }
}

impl ModelSource {
    /// Compiles the base network, which makes both assumptions.
    pub fn compile(&self) -> Result<CompiledNetwork> {
        let graph = self.file.import(&self.import)?;
        self.check_axis_names(graph.signature())?;
        self.add_to_host(graph, self.sizes.clone())
    }

    /// Fails if a size was set for an axis that no input has.
    fn check_axis_names(&self, signature: &Signature) -> Result<()> {
        let mut known: Vec<&Symbol> = input_symbols(signature).collect();
        known.sort();
        known.dedup();
        for (symbol, _) in self.sizes.iter() {
            if !known.contains(&symbol) {
                let names: Vec<_> = known.iter().filter_map(|symbol| symbol.name()).collect();
                return Err(Error::settings(format!(
                    "no input has an axis named {symbol}; the model has {names:?}"
                )));
            }
        }
        Ok(())
    }

    fn compile_variant(&self, key: &VariantKey, base: &Signature) -> Result<CompiledNetwork> {
        let mut import = self.import.clone();
        for name in &key.fed_defaults {
            import = import.with_fed(name);
        }
        let import = import.with_separate_symbols(key.separate_symbols);
        let graph = self.file.import(&import)?;
        let sizes = self.variant_sizes(graph.signature(), base)?;
        self.add_to_host(graph, sizes)
    }

    /// The size that was set for a symbol holds for each symbol that a variant splits it into.
    fn variant_sizes(&self, variant: &Signature, base: &Signature) -> Result<Bindings> {
        let base_inputs: HashMap<&str, &Port> = base
            .inputs()
            .iter()
            .map(|port| (port.name(), port))
            .collect();
        let mut sizes = Bindings::new();
        for port in variant.inputs() {
            // An input that has a default is not among the base network's inputs.
            let base_port = base_inputs.get(port.name()).copied().unwrap_or(port);
            for symbols in axis_symbols(port).zip(axis_symbols(base_port)) {
                let (Some(symbol), Some(base_symbol)) = symbols else {
                    continue;
                };
                if let Some(size) = self.sizes.get(base_symbol) {
                    sizes.set(symbol, size)?;
                }
            }
        }
        Ok(sizes)
    }

    fn add_to_host(&self, graph: Graph, sizes: Bindings) -> Result<CompiledNetwork> {
        // Names on a host must be unique, and one file may be loaded many times.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let name = format!("{}#{id}", self.file.metadata().name());

        let signature = graph.signature().clone();
        let options = self.load.clone().with_sizes(sizes);
        let network = self.host.add(&name, graph, &options)?;
        Ok(CompiledNetwork { network, signature })
    }
}

/// For each axis, its symbol if it has one.
fn axis_symbols(port: &Port) -> impl Iterator<Item = Option<&Symbol>> {
    let shape = port.ty().shape().unwrap_or_default();
    shape.iter().map(Dim::as_symbol)
}

/// The symbols in the inputs' shapes, each as often as it occurs.
fn input_symbols(signature: &Signature) -> impl Iterator<Item = &Symbol> {
    signature.inputs().iter().flat_map(axis_symbols).flatten()
}

/// Identifies a variant by the assumptions that it does without.
#[derive(Clone, PartialEq)]
struct VariantKey {
    /// The inputs that are fed although they have defaults.
    fed_defaults: Vec<String>,
    /// Whether axes that share a name in the file get a symbol each.
    separate_symbols: bool,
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

/// Compiles a model's variants on demand, and caches them.
pub struct Variants {
    source: ModelSource,
    /// The least recently used comes first.
    cache: Mutex<Vec<(VariantKey, Arc<CompiledNetwork>)>>,
}

impl Variants {
    /// `None` if no request can need a variant: no symbol occurs twice, and no input has a default.
    pub fn if_needed(source: ModelSource, base: &Signature) -> Option<Self> {
        let distinct_symbols: HashSet<_> = input_symbols(base).collect();
        let shares_symbols = distinct_symbols.len() < input_symbols(base).count();
        let has_defaults = base.folded_inputs().next().is_some();
        if !shares_symbols && !has_defaults {
            return None;
        }
        Some(Self {
            source,
            cache: Mutex::default(),
        })
    }

    /// The variant that these inputs need, if they need one.
    pub fn for_request(
        &self,
        base: &Signature,
        context: &Context,
    ) -> Result<Option<Arc<CompiledNetwork>>> {
        let fed_defaults = base
            .folded_inputs()
            .filter(|name| context.input(name).is_some())
            .map(str::to_owned)
            .collect();
        let mut key = VariantKey {
            fed_defaults,
            separate_symbols: sizes_disagree(base, context),
        };
        if key.fed_defaults.is_empty() && !key.separate_symbols {
            return Ok(None);
        }

        let mut variant = self.get_or_compile(base, &key)?;
        // The fed inputs' symbols are known only now, and they too may disagree.
        if sizes_disagree(&variant.signature, context) {
            key.separate_symbols = true;
            variant = self.get_or_compile(base, &key)?;
        }
        Ok(Some(variant))
    }

    /// The lock is held while compiling, so that a burst of such requests compiles once.
    fn get_or_compile(&self, base: &Signature, key: &VariantKey) -> Result<Arc<CompiledNetwork>> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let variant = match cache.iter().position(|(cached, _)| cached == key) {
            Some(position) => cache.remove(position).1,
            None => {
                if cache.len() == MAX_VARIANTS {
                    cache.remove(0);
                }
                Arc::new(self.source.compile_variant(key, base)?)
            }
        };
        cache.push((key.clone(), variant.clone()));
        Ok(variant)
    }
}
