use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::{Assumptions, Graph, NodeData, NodeId, ValueData, ValueId};
use crate::error::{Error, Result, ensure, invalid};
use crate::{Dim, Fact, Op, Port, Signature, Symbol, TensorType, Type};

/// The most axes that a value in a graph may have.
const HIGHEST_RANK: usize = 32;

/// Makes a [`Graph`], typing each node as it is added.
///
/// A call that fails adds nothing, except that a shorthand such as [`Self::reshape`] may leave its
/// constants behind. Shorthands fail as [`Self::node`] does. Methods that cannot return an error
/// panic if given another graph's id.
#[derive(Debug)]
pub struct Builder {
    graph: Graph,
    input_names: HashSet<Arc<str>>,
    output_names: HashSet<Arc<str>>,
    /// How many symbols have been made for sizes that depend on data.
    data_symbols: u32,
}

impl Default for Builder {
    fn default() -> Self {
        let signature = Signature {
            inputs: Vec::new(),
            outputs: Vec::new(),
            folded_inputs: Vec::new(),
            assumptions: Assumptions::default(),
        };
        let graph = Graph {
            nodes: Vec::new(),
            values: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            signature,
        };
        Self {
            graph,
            input_names: HashSet::new(),
            output_names: HashSet::new(),
            data_symbols: 0,
        }
    }
}

impl Builder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// What has been built so far.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// What is known about a value.
    pub fn fact(&self, value: ValueId) -> &Fact {
        self.graph.fact(value)
    }

    /// Adds an input. A size that is unknown, or that depends on another graph's data, gets a
    /// symbol of its own. Fails if the name is taken, a size is negative, or the rank exceeds 32.
    pub fn input(&mut self, name: &str, ty: impl Into<Type>) -> Result<ValueId> {
        let ty = match ty.into() {
            // Nothing may rely on the shape of a tensor that can be absent.
            Type::Optional(inner) if inner.shape().is_some() => {
                Type::Optional(Box::new(TensorType::unranked(inner.dtype()).into()))
            }
            ty => ty.map_dims(|axis, dim| {
                if dim.follows_from_inputs() {
                    dim.clone()
                } else {
                    Dim::symbol(&format!("{name}[{axis}]"))
                }
            }),
        };
        check_shape(&ty).map_err(|error| error.at(format_args!("input {name:?}")))?;
        let name: Arc<str> = name.into();
        let is_new_name = self.input_names.insert(name.clone());
        ensure!(is_new_name, "two inputs are named {name:?}");
        let value = self.push_value(ty.clone().into(), None);
        self.graph.values[value.index()].name = Some(name.clone());
        self.graph.inputs.push(value);
        self.graph.signature.inputs.push(Port::new(name, ty));
        Ok(value)
    }

    /// Records that the source model has this input, and that the graph holds its default as a
    /// constant.
    pub fn folded_input(&mut self, name: &str) {
        self.graph.signature.folded_inputs.push(name.into());
    }

    /// Makes a value an output. Fails if the name is taken, or the value is not this graph's.
    pub fn output(&mut self, name: &str, value: ValueId) -> Result<()> {
        self.check_exists(value)?;
        let name: Arc<str> = name.into();
        let is_new_name = self.output_names.insert(name.clone());
        ensure!(is_new_name, "two outputs are named {name:?}");
        self.graph.values[value.index()].is_output = true;
        self.graph.outputs.push(value);
        let port = Port::new(name, self.graph.fact(value).ty().clone());
        self.graph.signature.outputs.push(port);
        Ok(())
    }

    /// Adds a node, with any number of results. Fails if the operands do not [suit the
    /// operator](Op::infer), or a result's rank exceeds 32.
    pub fn node(&mut self, op: Op, operands: &[ValueId]) -> Result<NodeId> {
        let facts = self.infer(&op, operands)?;
        Ok(self.push_node(op, operands, facts))
    }

    /// As [`Self::node`], but gives the node's first result, and fails if it has none.
    pub fn add(&mut self, op: Op, operands: &[ValueId]) -> Result<ValueId> {
        let facts = self.infer(&op, operands)?;
        ensure!(!facts.is_empty(), "{} has no result", op.name());
        let node = self.push_node(op, operands, facts);
        Ok(self.graph.results(node)[0])
    }

    /// What is known of a node's results, if it can be added.
    fn infer(&self, op: &Op, operands: &[ValueId]) -> Result<Vec<Fact>> {
        for &operand in operands {
            self.check_exists(operand)?;
        }
        let known: smallvec::SmallVec<[&Fact; 6]> =
            operands.iter().map(|&operand| self.fact(operand)).collect();
        let facts = op.infer(&known)?;
        for fact in &facts {
            check_shape(fact.ty())?;
        }
        // Ids have 32 bits.
        if self.graph.values.len() + facts.len() >= u32::MAX as usize
            || self.graph.nodes.len() >= u32::MAX as usize
        {
            return Err(Error::TooLarge("the graph has too many nodes".into()));
        }
        Ok(facts)
    }

    fn push_node(&mut self, op: Op, operands: &[ValueId], facts: Vec<Fact>) -> NodeId {
        let node = NodeId(self.graph.nodes.len() as u32);
        if let (Op::Reshape { zero_copies: true }, &[x, target]) = (&op, operands) {
            let [x, target] = [x, target].map(|id| &self.graph.values[id.index()].fact);
            self.graph.signature.assumptions.add_reshape(x, target);
        }
        for operand in operands {
            let readers = &mut self.graph.values[operand.index()].readers;
            if readers.last() != Some(&node) {
                readers.push(node);
            }
        }
        let results = facts
            .into_iter()
            .map(|fact| self.push_value(fact, Some(node)))
            .collect();
        self.graph.nodes.push(NodeData {
            op,
            name: None,
            operands: operands.into(),
            results,
        });
        node
    }

    /// Adds a copy of another graph's node, with its names, that reads `operands`. Fails as
    /// [`Self::node`] does.
    pub fn copy_node(
        &mut self,
        source: &Graph,
        node: NodeId,
        operands: &[ValueId],
    ) -> Result<NodeId> {
        let original = &source.nodes[node.index()];
        let copy = self
            .node(original.op.clone(), operands)
            .map_err(|error| error.at(source.describe(node)))?;
        self.graph.nodes[copy.index()].name = original.name.clone();
        let results = &self.graph.nodes[copy.index()].results;
        for (new, old) in results.iter().zip(&original.results) {
            self.graph.values[new.index()].name = source.values[old.index()].name.clone();
        }
        Ok(copy)
    }

    /// Names a node, for messages, profiles and partition files.
    pub fn name_node(&mut self, node: NodeId, name: &str) {
        self.graph.nodes[node.index()].name = Some(name.into());
    }

    /// Names a value.
    pub fn name_value(&mut self, value: ValueId, name: &str) {
        self.graph.values[value.index()].name = Some(name.into());
    }

    /// Makes this copy of a graph refuse the same sizes as the original; see [`Op::Reshape`].
    #[doc(hidden)]
    pub fn inherit_assumptions(&mut self, source: &Graph) {
        let inherited = &source.signature.assumptions;
        self.assumptions().inherit(inherited, Dim::clone);
    }

    /// Goes on with a finished graph, to add only nodes whose sizes follow from its inputs.
    pub(super) fn resume(graph: Graph) -> Self {
        Self {
            graph,
            ..Self::default()
        }
    }

    pub(crate) fn assumptions(&mut self) -> &mut Assumptions {
        &mut self.graph.signature.assumptions
    }

    /// Gives a node that has no name that of another graph's node.
    pub(crate) fn inherit_node_name(&mut self, node: NodeId, source: &Graph, original: NodeId) {
        let name = &mut self.graph.nodes[node.index()].name;
        if name.is_none() {
            name.clone_from(&source.nodes[original.index()].name);
        }
    }

    /// Gives a value that has no name that of another graph's value.
    pub(crate) fn inherit_value_name(&mut self, value: ValueId, source: &Graph, original: ValueId) {
        let name = &mut self.graph.values[value.index()].name;
        if name.is_none() {
            name.clone_from(&source.values[original.index()].name);
        }
    }

    /// The graph, if each named symbol in it is the size of some input's axis.
    pub fn finish(self) -> Result<Graph> {
        let graph = self.graph;
        let input_dims = || {
            graph
                .signature
                .inputs
                .iter()
                .filter_map(|port| port.ty().shape())
                .flatten()
        };
        // Only an axis whose size is a bare symbol gives that symbol a value.
        let given: BTreeSet<&Symbol> = input_dims().filter_map(Dim::as_symbol).collect();
        let listed = graph.nodes.iter().flat_map(|node| match &node.op {
            Op::Dims(dims) => dims.elements(),
            _ => &[],
        });
        let mut missing = None;
        for dim in input_dims().chain(listed) {
            dim.visit_symbols(&mut |symbol| {
                if !given.contains(symbol) {
                    missing.get_or_insert_with(|| symbol.clone());
                }
            });
        }
        match missing {
            Some(symbol) => Err(invalid!(
                "no input has an axis of size {symbol}, so nothing says what it is"
            )),
            None => Ok(graph),
        }
    }

    fn check_exists(&self, value: ValueId) -> Result<()> {
        ensure!(
            value.index() < self.graph.values.len(),
            "{value:?} is not a value of this graph"
        );
        Ok(())
    }

    /// Adds a value. Each size that is unknown gets a new symbol.
    fn push_value(&mut self, fact: Fact, producer: Option<NodeId>) -> ValueId {
        let fact = fact.map_dims(|_, dim| {
            if !dim.is_unknown() {
                return dim.clone();
            }
            self.data_symbols += 1;
            Symbol::from_data(self.data_symbols).into()
        });
        self.graph.values.push(ValueData {
            fact,
            name: None,
            producer,
            readers: Default::default(),
            is_output: false,
        });
        ValueId(self.graph.values.len() as u32 - 1)
    }
}

fn check_shape(ty: &Type) -> Result<()> {
    let shape = ty.shape().unwrap_or_default();
    if shape.len() > HIGHEST_RANK {
        return Err(Error::TooLarge(format!(
            "rank {} exceeds the highest, {HIGHEST_RANK}",
            shape.len()
        )));
    }
    let is_negative = |dim: &Dim| dim.fixed().is_some_and(i64::is_negative);
    ensure!(!shape.iter().any(is_negative), "{ty} has a negative size");
    Ok(())
}
