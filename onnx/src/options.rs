use std::collections::BTreeMap;
use std::{fmt, sync::Arc};

use tindra_ir::op::CustomOperator;

use crate::proto::standard_as;

/// How to turn a [`ModelFile`](crate::ModelFile) into a graph.
#[derive(Clone, Default)]
pub struct ImportOptions {
    pub(crate) exposed: Vec<String>,
    pub(crate) fed: Vec<String>,
    pub(crate) separate_symbols: bool,
    pub(crate) caches: bool,
    pub(crate) int8_activations: Option<bool>,
    /// By domain, and then by name.
    pub(crate) operators: BTreeMap<String, BTreeMap<String, Arc<dyn CustomOperator>>>,
}

impl ImportOptions {
    /// The model as its file declares it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes the main graph's value of this name a further output, unless it already is one.
    #[must_use]
    pub fn with_exposed(mut self, name: &str) -> Self {
        self.exposed.push(name.to_owned());
        self
    }

    /// Makes an input that has an initializer a real input, which must then be fed. Without this it
    /// is a constant, and is listed in the signature's `folded_inputs`.
    #[must_use]
    pub fn with_fed(mut self, name: &str) -> Self {
        self.fed.push(name.to_owned());
        self
    }

    /// Whether each free dimension of each input gets a symbol of its own, even where the file
    /// gives two one name.
    #[must_use]
    pub fn with_separate_symbols(self, separate_symbols: bool) -> Self {
        Self {
            separate_symbols,
            ..self
        }
    }

    /// Whether the past and present of each `GroupQueryAttention` become
    /// [caches](tindra_ir::op::CacheOp), for a graph that goes on to
    /// [`with_caches`](tindra_ir::Graph::with_caches). Their lengths then come from the state, and
    /// a batch has no padding.
    #[must_use]
    pub fn with_caches(self, caches: bool) -> Self {
        Self { caches, ..self }
    }

    /// Whether activations [may be rounded to 8 bits](tindra_ir::op::MatMul::allows_int8) where
    /// they meet weights that are quantized in blocks. By default each node's `accuracy_level`
    /// says.
    #[must_use]
    pub fn with_int8_activations(self, allowed: bool) -> Self {
        Self {
            int8_activations: Some(allowed),
            ..self
        }
    }

    /// Defines the operator that models call `name` in `domain`. It takes the place of a built-in
    /// operator or local function of that name.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use tindra_ir::op::{Attributes, CustomOperator};
    /// use tindra_ir::{Fact, Result, Tensor, Value};
    ///
    /// struct Cube;
    ///
    /// impl CustomOperator for Cube {
    ///     fn infer(&self, _: &Attributes, operands: &[&Fact]) -> Result<Vec<Fact>> {
    ///         Ok(operands.iter().map(|x| x.ty().clone().into()).collect())
    ///     }
    ///
    ///     fn run(&self, _: &Attributes, operands: &[Value]) -> Result<Vec<Value>> {
    ///         let [x] = operands else {
    ///             return Err(tindra_ir::Error::Invalid("Cube takes one input".into()));
    ///         };
    ///         let x = x.tensor()?;
    ///         let cubes = x.as_slice::<f32>()?.iter().map(|x| x * x * x).collect();
    ///         Ok(vec![Tensor::from_vec(x.shape(), cubes)?.into()])
    ///     }
    /// }
    ///
    /// let options = tindra_onnx::ImportOptions::new()
    ///     .with_operator("org.example", "Cube", Arc::new(Cube));
    /// ```
    #[must_use]
    pub fn with_operator(
        mut self,
        domain: &str,
        name: &str,
        operator: Arc<dyn CustomOperator>,
    ) -> Self {
        self.operators
            .entry(standard_as(domain).to_owned())
            .or_default()
            .insert(name.to_owned(), operator);
        self
    }
}

impl fmt::Debug for ImportOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImportOptions")
            .field("exposed", &self.exposed)
            .field("fed", &self.fed)
            .field("separate_symbols", &self.separate_symbols)
            .field("caches", &self.caches)
            .field("int8_activations", &self.int8_activations)
            .finish_non_exhaustive()
    }
}
