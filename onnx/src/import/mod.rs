//! From a decoded model to a graph: survey it for what is missing, then lower its nodes in
//! dependency order.

mod caches;
mod custom;
mod emitter;
mod input;
mod nested;
mod node;
mod opsets;
mod order;
mod scope;
mod survey;
mod term;
mod types;
mod unread;

use std::cell::{OnceCell, RefCell};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use emitter::Emitter;
pub use input::InputSlot;
pub use nested::{BuildSubgraph, Subgraph, emit_if, emit_loop};
pub use node::Node;
use opsets::Opsets;
use scope::{CallFrame, Scope};
pub(crate) use term::list;
pub use term::{Operand, Term};
use tindra_ir::op::CustomOperator;
use tindra_ir::{Caches, Constant, DType, Graph, Type};
pub use types::{declared, declared_size};

use crate::error::{Result, ensure, invalid};
use crate::proto::{Functions, NodeProto, TensorProto};
use crate::{ImportOptions, ModelFile};

/// What is shared by every graph and function of one import.
pub struct Importer<'a> {
    file: &'a ModelFile,
    options: &'a ImportOptions,
    functions: Functions<'a>,
    opsets: Opsets<'a>,
    /// A function's or a nested graph's tensors are met many times, and must be one constant.
    constants: RefCell<HashMap<*const TensorProto, Constant>>,
    /// See [`Node::shared_view`]. Each is kept with its source, whose identity is in the key.
    views: RefCell<HashMap<ViewKey, [Constant; 2]>>,
    channel_block: OnceCell<i64>,
}

/// A constant's identity, an offset into its bytes, and the type of what lies there.
type ViewKey = (usize, usize, DType, Vec<usize>);

impl<'a> Importer<'a> {
    /// The user's own operator for this node, if one is registered.
    fn custom(&self, node: &NodeProto) -> Option<&'a Arc<dyn CustomOperator>> {
        let of_domain = self.options.operators.get(node.domain())?;
        of_domain.get(&node.op_type)
    }

    fn constant(&self, tensor: &'a TensorProto) -> Result<Constant> {
        if let Some(known) = self.constants.borrow().get(&std::ptr::from_ref(tensor)) {
            return Ok(known.clone());
        }
        let constant = self.file.storage.constant(tensor)?;
        self.constants.borrow_mut().insert(tensor, constant.clone());
        Ok(constant)
    }
}

pub fn import(file: &ModelFile, options: &ImportOptions) -> Result<Graph> {
    let importer = Importer {
        file,
        options,
        functions: Functions::of(&file.proto),
        opsets: Opsets::of(&file.proto),
        constants: RefCell::default(),
        views: RefCell::default(),
        channel_block: OnceCell::new(),
    };
    survey::survey(&importer)?;
    let emitter = Emitter::new(&file.storage.limits);
    lower_main_graph(&importer, &emitter, options)?;
    emitter.finish()
}

fn lower_main_graph<'a>(
    importer: &'a Importer<'a>,
    emitter: &'a Emitter,
    options: &ImportOptions,
) -> Result<()> {
    let graph = importer.file.graph();
    let frame = CallFrame::new(importer);
    let mut scope = Scope::new(emitter);
    scope.add_initializers(graph);
    let cached = if options.caches {
        caches::cached_inputs(graph)
    } else {
        HashSet::new()
    };

    // An input that has an initializer is a constant, unless the caller asked to feed it.
    let mut fed: HashSet<&str> = options.fed.iter().map(String::as_str).collect();
    for input in &graph.input {
        let name = input.name.as_str();
        let is_fed = fed.remove(name);
        if !is_fed && scope.is_initializer(name) {
            emitter.folded_input(name);
            continue;
        }
        let ty = types::declared(input.ty.as_ref(), options.separate_symbols)
            .map_err(|error| error.at(format_args!("input {name:?}")))?;
        let ty = if cached.contains(name) {
            Type::Sequence(ty.dtype())
        } else {
            ty
        };
        scope.bind(name, Some(emitter.input(name, ty)));
        emitter.check()?;
    }
    if !cached.is_empty() {
        emitter.input(Caches::PLAN, Caches::plan_type().into());
    }
    if let Some(name) = fed.into_iter().min() {
        return Err(invalid!("the model has no input named {name:?}"));
    }
    scope.lower(&frame, &graph.node)?;

    // The model's own outputs come first, and then the values that the caller asked to expose.
    ensure!(!graph.output.is_empty(), "the model has no outputs");
    let mut listed = HashSet::new();
    let declared_outputs = graph.output.iter().map(|output| &output.name);
    for name in declared_outputs.chain(&options.exposed) {
        if listed.insert(name) {
            let value = scope
                .required(importer, name)
                .map_err(|error| error.at("the outputs"))?;
            emitter.output(name, value);
        }
    }
    Ok(())
}
