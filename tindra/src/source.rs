//! Compiles a model's file to networks on its host: the base one, and its variants.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use tindra_ir::{Bindings, Dim, Graph, Op, Port, Signature, Symbol};
use tindra_onnx::{ImportOptions, ModelFile};
use tindra_runtime::{Host, LoadOptions, Network};

use crate::{Error, Result};

/// A graph of up to so many nodes is imported in a few milliseconds.
const QUICK_NODES: usize = 5000;
/// Importing this many bytes of weights that are decoded with the model takes as long as a node.
const BYTES_PER_NODE: usize = 1024;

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
    /// Whether a run changes more than its outputs, as drawing random numbers does.
    pub has_effects: bool,
}

impl CompiledNetwork {
    pub fn add(host: &Host, name: &str, graph: Graph, options: &LoadOptions) -> Result<Self> {
        // Names on a host must be unique, and one file may be loaded many times.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let signature = graph.signature().clone();
        let has_effects = graph.nodes().any(|node| graph.op(node).has_effect());
        let network = host.add(&format!("{name}#{id}"), graph, options)?;
        Ok(Self {
            network,
            signature,
            has_effects,
        })
    }
}

impl Drop for CompiledNetwork {
    fn drop(&mut self) {
        self.network.retire();
    }
}

impl ModelSource {
    /// Compiles the base network, and says whether importing its graph is quick.
    pub fn compile(&self) -> Result<(CompiledNetwork, bool)> {
        let graph = self.file.import(&self.import)?;
        check_axis_names(&self.sizes, graph.signature())?;
        let is_quick = import_cost(&graph) <= QUICK_NODES;
        Ok((self.add_to_host(graph, self.sizes.clone())?, is_quick))
    }

    pub fn import_variant(&self, key: &VariantKey) -> Result<Graph> {
        let mut import = self.import.clone();
        for name in &key.fed_defaults {
            import = import.with_fed(name);
        }
        let import = import.with_separate_symbols(key.separate_symbols);
        Ok(self.file.import(&import)?)
    }

    pub fn compile_variant(&self, key: &VariantKey, base: &Signature) -> Result<CompiledNetwork> {
        let graph = self.import_variant(key)?;
        let sizes = self.variant_sizes(graph.signature(), base)?;
        self.add_to_host(graph, sizes)
    }

    /// The size that was set for a symbol holds for each symbol that a variant splits it into.
    pub fn variant_sizes(&self, variant: &Signature, base: &Signature) -> Result<Bindings> {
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
        let options = self.load.clone().with_sizes(sizes);
        CompiledNetwork::add(&self.host, self.file.metadata().name(), graph, &options)
    }
}

/// Fails if a size was set for an axis that no input has.
pub fn check_axis_names(sizes: &Bindings, signature: &Signature) -> Result<()> {
    let mut known: Vec<&Symbol> = input_symbols(signature).collect();
    known.sort();
    known.dedup();
    for (symbol, _) in sizes.iter() {
        if !known.contains(&symbol) {
            let names: Vec<_> = known.iter().filter_map(|symbol| symbol.name()).collect();
            return Err(Error::settings(format!(
                "no input has an axis named {symbol}; the model has {names:?}"
            )));
        }
    }
    Ok(())
}

/// How long importing a graph took, in nodes.
fn import_cost(graph: &Graph) -> usize {
    let cost = |node| match graph.op(node) {
        Op::Constant(constant) if constant.in_memory().is_some() => {
            1 + constant.byte_length() / BYTES_PER_NODE
        }
        op => {
            1 + op
                .bodies()
                .iter()
                .map(|body| import_cost(body))
                .sum::<usize>()
        }
    };
    graph.nodes().map(cost).sum()
}

/// For each axis, its symbol if it has one.
pub fn axis_symbols(port: &Port) -> impl Iterator<Item = Option<&Symbol>> {
    let shape = port.ty().shape().unwrap_or_default();
    shape.iter().map(Dim::as_symbol)
}

/// The symbols in the inputs' shapes, each as often as it occurs.
pub fn input_symbols(signature: &Signature) -> impl Iterator<Item = &Symbol> {
    signature.inputs().iter().flat_map(axis_symbols).flatten()
}

/// Identifies a variant by the assumptions that it does without.
#[derive(Clone, PartialEq)]
pub struct VariantKey {
    /// The inputs that are fed although they have defaults.
    pub fed_defaults: Vec<String>,
    /// Whether axes that share a name in the file get a symbol each.
    pub separate_symbols: bool,
}
