//! A model is compiled on two assumptions: inputs that share a symbol agree, and inputs that have
//! defaults are not fed. A request that breaks one is served by a variant that is compiled, from
//! the same file, without it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use tindra_ir::{Bindings, Dim, Port, Signature, Symbol};
use tindra_onnx::{ImportOptions, ModelFile};
use tindra_runtime::{Context, Host, LoadOptions, Network};

use crate::{Error, Result};

/// Each holds its own copy of the weights.
const MOST_VARIANTS: usize = 4;

/// All that compiling takes.
pub struct Recipe {
    pub file: ModelFile,
    pub host: Host,
    pub import: ImportOptions,
    pub load: LoadOptions,
    pub sizes: Bindings,
}

/// A network that is retired, without waiting, when it is dropped.
pub struct Compiled {
    pub network: Network,
    pub signature: Signature,
}

impl Drop for Compiled {
    fn drop(&mut self) {
        self.network.retire();
    }
}

impl Recipe {
    /// The model on both assumptions.
    pub fn compile(&self) -> Result<Compiled> {
        let graph = self.file.import(&self.import)?;
        let mut known: Vec<&Symbol> = graph
            .signature()
            .inputs()
            .iter()
            .flat_map(axes)
            .flatten()
            .collect();
        known.sort();
        known.dedup();
        if let Some((unknown, _)) = self
            .sizes
            .iter()
            .find(|(symbol, _)| !known.contains(symbol))
        {
            let known: Vec<_> = known.iter().filter_map(|symbol| symbol.name()).collect();
            return Err(Error::settings(format!(
                "no input has an axis named {unknown}; the model has {known:?}"
            )));
        }
        self.add(graph, self.sizes.clone())
    }

    fn compile_variant(&self, breach: &Breach, base: &Signature) -> Result<Compiled> {
        let import = breach
            .fed
            .iter()
            .fold(self.import.clone(), |import, name| import.with_fed(name));
        let graph = self
            .file
            .import(&import.with_separate_symbols(breach.disagrees))?;
        // The bound on a symbol holds for each that it has been split into.
        let shared: HashMap<&str, &Port> = base
            .inputs()
            .iter()
            .map(|port| (port.name(), port))
            .collect();
        let mut sizes = Bindings::new();
        for port in graph.signature().inputs() {
            for (own, original) in axes(port).zip(axes(shared.get(port.name()).unwrap_or(&port))) {
                if let Some((own, size)) =
                    own.zip(original.and_then(|symbol| self.sizes.get(symbol)))
                {
                    sizes.set(own, size)?;
                }
            }
        }
        self.add(graph, sizes)
    }

    fn add(&self, graph: tindra_ir::Graph, sizes: Bindings) -> Result<Compiled> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        let name = format!(
            "{}#{}",
            self.file.metadata().name(),
            LOADED.fetch_add(1, Ordering::Relaxed)
        );
        let signature = graph.signature().clone();
        Ok(Compiled {
            network: self
                .host
                .add(&name, graph, &self.load.clone().with_sizes(sizes))?,
            signature,
        })
    }
}

/// The symbol of each axis that has one.
fn axes(port: &Port) -> impl Iterator<Item = Option<&Symbol>> {
    port.ty()
        .shape()
        .unwrap_or_default()
        .iter()
        .map(Dim::as_symbol)
}

/// The assumptions that a request breaks.
#[derive(Clone, PartialEq)]
struct Breach {
    fed: Vec<String>,
    disagrees: bool,
}

fn disagrees(signature: &Signature, context: &Context) -> bool {
    let mut sizes = HashMap::new();
    signature.inputs().iter().any(|port| {
        let shape = context
            .input(port.name())
            .and_then(|value| value.tensor().ok())
            .map(|tensor| tensor.shape());
        let shape = shape
            .filter(|shape| shape.len() == axes(port).count())
            .unwrap_or_default();
        axes(port)
            .zip(shape)
            .any(|(symbol, size)| symbol.is_some_and(|s| *sizes.entry(s).or_insert(size) != size))
    })
}

pub struct Variants {
    recipe: Recipe,
    /// Those that were used last, the latest at the end.
    kept: Mutex<Vec<(Breach, Arc<Compiled>)>>,
}

impl Variants {
    /// `None` for a model that assumes nothing.
    pub fn if_possible(recipe: Recipe, base: &Signature) -> Option<Self> {
        let mut seen = HashSet::new();
        let shares_symbols = base
            .inputs()
            .iter()
            .flat_map(axes)
            .flatten()
            .any(|symbol| !seen.insert(symbol));
        (shares_symbols || base.folded_inputs().next().is_some()).then(|| Self {
            recipe,
            kept: Mutex::default(),
        })
    }

    /// The variant that these inputs need, if they need one.
    pub fn serving(&self, base: &Signature, context: &Context) -> Result<Option<Arc<Compiled>>> {
        let fed = base
            .folded_inputs()
            .filter(|name| context.input(name).is_some())
            .map(str::to_owned)
            .collect();
        let breach = Breach {
            fed,
            disagrees: disagrees(base, context),
        };
        if breach.fed.is_empty() && !breach.disagrees {
            return Ok(None);
        }
        let variant = self.get(base, &breach)?;
        // Only now is it known which symbols the fed inputs have.
        match disagrees(&variant.signature, context) {
            true => self
                .get(
                    base,
                    &Breach {
                        disagrees: true,
                        ..breach
                    },
                )
                .map(Some),
            false => Ok(Some(variant)),
        }
    }

    /// The lock is held while compiling, so that a burst of such requests compiles once.
    fn get(&self, base: &Signature, breach: &Breach) -> Result<Arc<Compiled>> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let variant = match kept.iter().position(|(served, _)| served == breach) {
            Some(position) => kept.remove(position).1,
            None => {
                if kept.len() == MOST_VARIANTS {
                    kept.remove(0);
                }
                Arc::new(self.recipe.compile_variant(breach, base)?)
            }
        };
        kept.push((breach.clone(), variant.clone()));
        Ok(variant)
    }
}
