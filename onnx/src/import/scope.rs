//! What names mean inside one graph or one call of a function, and the walk that lowers its nodes.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Emitter, Importer, Node, Term, custom, order};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::operators;
use crate::proto::{
    AttributeProto, FunctionProto, GraphProto, NodeProto, SparseTensor, TensorProto,
};

/// The function call that nodes are lowered within; the main graph's has no function and no
/// attributes.
pub struct CallFrame<'a> {
    pub importer: &'a Importer<'a>,
    function: Option<&'a FunctionProto>,
    attributes: HashMap<&'a str, &'a AttributeProto>,
}

impl<'a> CallFrame<'a> {
    pub fn new(importer: &'a Importer<'a>) -> Self {
        Self {
            importer,
            function: None,
            attributes: HashMap::new(),
        }
    }

    /// A node's attributes. One that refers to an attribute of the call takes its value, or is left
    /// out if the call has none.
    fn resolve(&self, node: &'a NodeProto) -> Result<Vec<(&'a str, &'a AttributeProto)>> {
        let mut resolved = Vec::new();
        for attribute in &node.attribute {
            let name = attribute.name.as_str();
            let reference = attribute.ref_attr_name.as_str();
            if reference.is_empty() {
                resolved.push((name, attribute));
            } else if let Some(&value) = self.attributes.get(reference) {
                if value.g.is_some() {
                    return Err(unsupported!("a graph as a function's attribute"));
                }
                resolved.push((name, value));
            }
        }
        Ok(resolved)
    }
}

#[derive(Clone, Copy)]
enum Binding<'m, 'e> {
    /// `None` is an optional argument that a function's caller left out.
    Value(Option<Term<'e>>),
    /// An initializer becomes a node when it is first read, so that unused ones cost nothing.
    Dense(&'m TensorProto),
    Sparse(&'m SparseTensor),
}

/// `'m` is the life of the model, and `'e` that of the graph being built.
pub struct Scope<'m, 'e> {
    emitter: &'e Emitter,
    names: HashMap<&'m str, Binding<'m, 'e>>,
}

impl<'m, 'e> Scope<'m, 'e> {
    pub fn new(emitter: &'e Emitter) -> Self {
        Self {
            emitter,
            names: HashMap::new(),
        }
    }

    pub fn add_initializers(&mut self, graph: &'m GraphProto) {
        self.names.reserve(graph.initializer.len());
        for tensor in &graph.initializer {
            self.names.insert(&tensor.name, Binding::Dense(tensor));
        }
        for tensor in &graph.sparse_initializer {
            self.names.insert(tensor.name(), Binding::Sparse(tensor));
        }
    }

    pub fn is_initializer(&self, name: &str) -> bool {
        matches!(
            self.names.get(name),
            Some(Binding::Dense(_) | Binding::Sparse(_))
        )
    }

    pub fn bind(&mut self, name: &'m str, value: Option<Term<'e>>) {
        self.names.insert(name, Binding::Value(value));
    }

    fn optional(&mut self, importer: &Importer<'m>, name: &str) -> Result<Option<Term<'e>>> {
        if name.is_empty() {
            return Ok(None);
        }
        let binding = self
            .names
            .get_mut(name)
            .ok_or_else(|| invalid!("the value {name:?} is not defined"))?;
        let constant = match *binding {
            Binding::Value(value) => return Ok(value),
            Binding::Dense(tensor) => importer.constant(tensor)?,
            Binding::Sparse(tensor) => importer.file.storage.sparse(tensor)?,
        };
        let value = self.emitter.named_constant(name, constant);
        self.emitter
            .check()
            .map_err(|error| error.at(format_args!("tensor {name:?}")))?;
        *binding = Binding::Value(Some(value));
        Ok(Some(value))
    }

    pub fn required(&mut self, importer: &Importer<'m>, name: &str) -> Result<Term<'e>> {
        self.optional(importer, name)?
            .ok_or_else(|| invalid!("the value {name:?} is absent"))
    }

    pub fn lower(&mut self, frame: &CallFrame<'m>, nodes: &'m [NodeProto]) -> Result<()> {
        for node in order::sorted(nodes)? {
            self.lower_node(frame, node)
                .map_err(|error| error.at(node.describe()))?;
        }
        Ok(())
    }

    fn lower_node(&mut self, frame: &CallFrame<'m>, proto: &'m NodeProto) -> Result<()> {
        let importer = frame.importer;
        let emitter = self.emitter;

        // Look up all that the node reads.
        let inputs = proto
            .input
            .iter()
            .map(|name| self.optional(importer, name))
            .collect::<Result<Vec<_>>>()?;
        let attributes = frame.resolve(proto)?;
        let mut captures = BTreeMap::new();
        for name in proto.graphs().flat_map(order::captures) {
            captures.insert(name, self.optional(importer, name)?);
        }
        let start = emitter.position();
        let opset = importer
            .opsets
            .version(frame.function, proto.domain())
            .unwrap_or_default();
        let node = Node {
            emitter,
            frame,
            proto,
            opset,
            inputs,
            attributes,
            captures,
            reads: Default::default(),
        };
        // The user's operators go before the model's functions, and those before the built-in ones.
        let results = if let Some(operator) = importer.custom(proto) {
            custom::lower(&node, operator)
        } else if let Some(function) = importer.functions.called_by(proto) {
            call(importer, emitter, function, &node.inputs, node.attributes)
        } else {
            let operator = operators::find(proto.domain(), &proto.op_type);
            operator
                .ok_or_else(|| unsupported!("the operator"))?
                .lower(&node)
        };
        // What went wrong first explains the rest.
        emitter.check()?;
        self.bind_outputs(proto, &results?, start)
    }

    /// Binds a node's outputs to its results, and names the IR nodes that were made for it, which
    /// are those from `start` on.
    fn bind_outputs(
        &mut self,
        proto: &'m NodeProto,
        results: &[Term<'e>],
        start: usize,
    ) -> Result<()> {
        let emitter = self.emitter;
        let mut taken = HashSet::new();
        for (index, name) in proto.output.iter().enumerate() {
            if name.is_empty() {
                continue;
            }
            let result = *results
                .get(index)
                .ok_or_else(|| invalid!("it has no output {index} for {name:?}"))?;
            ensure!(
                !self.names.contains_key(name.as_str()),
                "the value {name:?} is defined twice"
            );
            let result = emitter.distinct(start, result, &mut taken);
            emitter.name_value(start, result, name);
            self.bind(name, Some(result));
        }
        emitter.name_nodes(start, &proto.name, proto.label());
        emitter.check()
    }
}

/// Inlines a call of one of the model's functions. `given` holds the call's attributes.
fn call<'m, 'e>(
    importer: &'m Importer<'m>,
    emitter: &'e Emitter,
    function: &'m FunctionProto,
    arguments: &[Option<Term<'e>>],
    given: Vec<(&'m str, &'m AttributeProto)>,
) -> Result<Vec<Term<'e>>> {
    let taken = function.input.len();
    ensure!(
        arguments.len() <= taken,
        "the function takes {taken} inputs, but is given {}",
        arguments.len()
    );
    let defaults = function
        .attribute_proto
        .iter()
        .map(|attribute| (attribute.name.as_str(), attribute));
    let frame = CallFrame {
        importer,
        function: Some(function),
        attributes: defaults.chain(given).collect(),
    };
    let mut scope = Scope::new(emitter);
    for (index, name) in function.input.iter().enumerate() {
        scope.bind(name, arguments.get(index).copied().flatten());
    }
    emitter.within_call(|| scope.lower(&frame, &function.node))?;
    function
        .output
        .iter()
        .map(|name| scope.required(importer, name))
        .collect()
}
