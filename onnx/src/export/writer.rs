//! The model under construction: its values, its constants, and the nodes of the graph that is
//! being written.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};

use half::{bf16, f16};
use tindra_ir::{Constant, DType, Graph, Tensor};

use super::draft::Draft;
use super::names::Names;
use super::support;
use crate::proto::NodeProto;

/// A value of the model.
#[derive(Clone, Copy, PartialEq)]
pub struct Wire {
    index: usize,
    pub dtype: DType,
}

/// A small tensor's element type, shape and bytes.
type LiteralKey = (DType, Vec<usize>, Vec<u8>);

pub struct Writer {
    /// The version of the standard domain that nodes are spelled in.
    pub opset: i64,
    needed_opset: Cell<i64>,
    domains: RefCell<BTreeSet<String>>,
    /// Whether a user's operator was written in the standard domain.
    pub has_standard_custom: Cell<bool>,
    /// Whether one of ours was written in `ai.onnx.ml`.
    pub has_classical: Cell<bool>,
    pub value_names: RefCell<Names>,
    pub node_names: RefCell<Names>,
    /// The name of each [`Wire`].
    wires: RefCell<Vec<String>>,
    nodes: RefCell<Vec<NodeProto>>,
    /// All are initializers of the main graph, so that nested graphs share them.
    constants: RefCell<Vec<(Wire, Constant)>>,
    by_identity: RefCell<HashMap<usize, Wire>>,
    literals: RefCell<HashMap<LiteralKey, Wire>>,
}

impl Writer {
    pub fn new(graph: &Graph, opset: i64) -> Self {
        Self {
            opset,
            needed_opset: Cell::new(opset),
            domains: RefCell::default(),
            has_standard_custom: Cell::new(false),
            has_classical: Cell::new(false),
            value_names: Names::new(graph.values().filter_map(|value| graph.value_name(value)))
                .into(),
            node_names: Names::new(graph.nodes().filter_map(|node| graph.node_name(node))).into(),
            wires: RefCell::default(),
            nodes: RefCell::default(),
            constants: RefCell::default(),
            by_identity: RefCell::default(),
            literals: RefCell::default(),
        }
    }

    /// Notes that the model needs at least this opset.
    pub fn need(&self, opset: i64) {
        self.needed_opset.set(self.needed_opset.get().max(opset));
    }

    pub fn needed_opset(&self) -> i64 {
        self.needed_opset.get()
    }

    /// The domains in use besides the standard one.
    pub fn domains(&self) -> BTreeSet<String> {
        self.domains.borrow().clone()
    }

    pub fn into_constants(self) -> Vec<(String, Constant)> {
        self.constants
            .take()
            .into_iter()
            .map(|(wire, constant)| (self.name(wire), constant))
            .collect()
    }

    /// A value under a name that [`Self::value_names`] has given out.
    pub fn wire(&self, name: String, dtype: DType) -> Wire {
        self.need(support::first_opset(dtype));
        let mut wires = self.wires.borrow_mut();
        wires.push(name);
        Wire {
            index: wires.len() - 1,
            dtype,
        }
    }

    pub fn fresh_wire(&self, stem: &str, dtype: DType) -> Wire {
        self.wire(self.value_names.borrow_mut().fresh(stem), dtype)
    }

    pub fn name(&self, wire: Wire) -> String {
        self.wires.borrow()[wire.index].clone()
    }

    pub fn push(&self, node: NodeProto) {
        if !node.domain.is_empty() {
            self.domains.borrow_mut().insert(node.domain.clone());
        }
        self.nodes.borrow_mut().push(node);
    }

    /// Does `work`, and gives the nodes that it adds as a graph of their own.
    pub fn collect<T>(&self, work: impl FnOnce() -> T) -> (Vec<NodeProto>, T) {
        let outer = self.nodes.take();
        let outcome = work();
        (self.nodes.replace(outer), outcome)
    }

    /// The initializer that holds a constant. `make` is asked for its value only the first time.
    pub fn constant(&self, constant: &Constant, make: impl FnOnce() -> Wire) -> Wire {
        let mut by_identity = self.by_identity.borrow_mut();
        *by_identity.entry(constant.identity()).or_insert_with(|| {
            let wire = make();
            self.constants.borrow_mut().push((wire, constant.clone()));
            wire
        })
    }

    /// A small constant that the graph does not have, such as a list of axes.
    pub fn literal(&self, tensor: Tensor) -> Wire {
        let dtype = tensor.dtype();
        let bits = (dtype, tensor.shape().to_vec(), tensor.bytes().to_vec());
        let add = || self.constant(&tensor.into(), || self.fresh_wire("constant", dtype));
        *self.literals.borrow_mut().entry(bits).or_insert_with(add)
    }

    pub fn ints(&self, values: &[i64]) -> Wire {
        self.literal(Tensor::vector(values.to_vec()))
    }

    /// A number of rank 0.
    pub fn number(&self, dtype: DType, value: f64) -> Wire {
        let tensor = match dtype {
            DType::F32 => Tensor::scalar(value as f32),
            DType::F16 => Tensor::scalar(f16::from_f32(value as f32)),
            DType::BF16 => Tensor::scalar(bf16::from_f32(value as f32)),
            DType::F64 => Tensor::scalar(value),
            _ => Tensor::scalar(value as i64),
        };
        self.cast(self.literal(tensor), dtype)
    }

    pub fn node(&self, op_type: &str, inputs: &[Wire]) -> Draft<'_> {
        Draft::new(self, op_type, inputs)
    }

    /// Adds a node that has no attributes and one output.
    pub fn apply(&self, op_type: &str, inputs: &[Wire]) -> Wire {
        self.node(op_type, inputs).add()
    }

    /// A node whose second operand is a number of the type of its first.
    pub fn with_number(&self, op_type: &str, x: Wire, number: f64) -> Draft<'_> {
        self.node(op_type, &[x, self.number(x.dtype, number)])
    }

    pub fn casting(&self, x: Wire, to: DType) -> Draft<'_> {
        self.node("Cast", &[x])
            .int("to", crate::file::element_code(to).into())
            .giving(to)
    }

    pub fn cast(&self, x: Wire, to: DType) -> Wire {
        if x.dtype == to {
            x
        } else {
            self.casting(x, to).add()
        }
    }

    pub fn shape(&self, x: Wire) -> Wire {
        self.node("Shape", &[x]).giving(DType::I64).add()
    }

    /// Vectors, one after another.
    pub fn join(&self, vectors: &[Wire]) -> Draft<'_> {
        self.node("Concat", vectors).int("axis", 0)
    }

    /// To exactly the sizes that these vectors list.
    pub fn reshaping(&self, x: Wire, sizes: &[Wire]) -> Draft<'_> {
        self.node("Reshape", &[x, self.join(sizes).add()])
            .flag("allowzero", true)
            .since(14)
    }

    /// A function of several steps. On 16-bit floats it is computed in `f32`, and so rounded only
    /// once.
    pub fn formula<'w>(
        &'w self,
        operands: &[Wire],
        steps: impl FnOnce(&[Wire]) -> Draft<'w>,
    ) -> Draft<'w> {
        let dtype = operands[0].dtype;
        if dtype.bits() >= 32 {
            return steps(operands);
        }
        let widened: Vec<Wire> = operands.iter().map(|&x| self.cast(x, DType::F32)).collect();
        self.casting(steps(&widened).add(), dtype)
    }
}
