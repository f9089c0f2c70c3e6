//! The graph's constants while it is compiled. Each is let go once its last reader has been
//! lowered.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use tindra_backend::{CompileOptions, Result, Run};
use tindra_ir::{Bindings, ByteSource, Constant, Graph, NodeId, Op, Tensor, Value, ValueId};

use super::stages::Stages;
use crate::kernels::gemm::{Packer, WeightMatrix, Weights};
use crate::kernels::int8::Int8Weights;
use crate::memory::{Store, StoreBlock};
use crate::simd::Isa;

pub struct Constants<'a> {
    pub packer: Packer<'a>,
    handles: HashMap<ValueId, Constant>,
    /// By value, the readers that have not been lowered yet.
    readers_left: Vec<usize>,
    /// By value, whether it is a constant or is made from constants while compiling.
    is_constant: Vec<bool>,
    stored: Stored<ValueId>,
    /// What all nested graphs have stored, by the handles' identities, so that branches share their
    /// weights. Their operators keep those handles alive until compiling ends.
    pub nested: Stored<usize>,
    is_nested: bool,
    tensors: HashMap<ValueId, Tensor>,
    /// The bytes held outside the store.
    pub loose_bytes: usize,
    largest_tensor: usize,
}

/// What is in the store already.
pub struct Stored<K> {
    copies: HashMap<K, StoreBlock>,
    packed: HashMap<(K, WeightMatrix), Weights>,
    /// By their zero points too.
    bytes: HashMap<(K, WeightMatrix, Vec<i32>), Arc<Int8Weights>>,
}

impl<K> Default for Stored<K> {
    fn default() -> Self {
        Self {
            copies: HashMap::new(),
            packed: HashMap::new(),
            bytes: HashMap::new(),
        }
    }
}

fn cached<K: Eq + Hash, V: Clone>(
    map: &mut HashMap<K, V>,
    key: K,
    make: impl FnOnce() -> Result<V>,
) -> Result<V> {
    Ok(match map.entry(key) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => entry.insert(make()?).clone(),
    })
}

struct Zeros;

impl ByteSource for Zeros {
    fn read_at(&self, _: u64, into: &mut [u8]) -> std::io::Result<()> {
        into.fill(0);
        Ok(())
    }
}

impl<'a> Constants<'a> {
    pub fn take_from(
        graph: &mut Graph,
        stages: &Stages,
        isa: Isa,
        options: &CompileOptions<'a>,
        only_counts: bool,
    ) -> Self {
        let handles: HashMap<ValueId, Constant> = graph
            .values()
            .filter_map(|value| Some((value, graph.take_constant(value)?)))
            .collect();
        let expected = handles.values().fold(0usize, |sum, constant| {
            sum.saturating_add(constant.byte_length())
        });
        Self {
            packer: Packer::new(isa, Store::new(expected, only_counts), options.parallel()),
            handles,
            readers_left: graph
                .values()
                .map(|x| graph.readers(x).len() + usize::from(graph.is_output(x)))
                .collect(),
            is_constant: graph
                .values()
                .map(|value| stages.is_constant(graph, value))
                .collect(),
            stored: Stored::default(),
            nested: Stored::default(),
            is_nested: false,
            tensors: HashMap::new(),
            loose_bytes: 0,
            largest_tensor: options.largest_tensor(),
        }
    }

    /// Marks these as the constants of a nested graph, which shares what others have stored.
    pub fn within(self, nested: Stored<usize>) -> Self {
        Self {
            nested,
            is_nested: true,
            ..self
        }
    }

    /// The constant that `value` is, or that the nodes before it compute from constants.
    pub fn get(&mut self, graph: &Graph, value: ValueId) -> Result<Constant> {
        let mut wanted = vec![value];
        while let Some(&next) = wanted.last() {
            let node = graph.producer(next).expect("a constant has a producer");
            if self.handles.contains_key(&next) {
                wanted.pop();
            } else if let Some(&missing) = graph
                .operands(node)
                .iter()
                .find(|&x| !self.handles.contains_key(x))
            {
                wanted.push(missing);
            } else {
                let derived = self
                    .derive(graph, node)
                    .map_err(|error| error.at(graph.describe(node)))?;
                self.handles.insert(next, derived);
            }
        }
        Ok(self.handles[&value].clone())
    }

    fn derive(&self, graph: &Graph, node: NodeId) -> Result<Constant> {
        let (op, operands, ty) = (
            graph.op(node),
            graph.operands(node),
            graph.fact(graph.results(node)[0]).ty().tensor()?,
        );
        match ty.fixed_shape() {
            Some(shape) if op.only_reshapes() => {
                return Ok(self.handles[&operands[0]].reshape(&shape)?);
            }
            Some(shape) if self.packer.store.only_counts() && shape.len() > 1 => {
                return Ok(Constant::deferred(ty.dtype(), &shape, Arc::new(Zeros), 0)?);
            }
            _ => {}
        }
        let operands: Vec<Value> = operands
            .iter()
            .map(|x| self.handles[x].load().map(Value::from))
            .collect::<Result<_, _>>()?;
        let mut results = tindra_interpreter::evaluate(
            op,
            &operands,
            &Bindings::new(),
            self.largest_tensor,
            &Run::default(),
        )?;
        Ok(results.swap_remove(0).into_tensor()?.into())
    }

    /// Notes that a node needs its operands no more. A derived constant keeps its own operands as
    /// long as it lasts, since a kernel may take those instead.
    pub fn release_operands(&mut self, graph: &Graph, node: NodeId) {
        let mut finished = vec![node];
        while let Some(node) = finished.pop() {
            let mut operands = graph.operands(node).to_vec();
            operands.sort_unstable();
            operands.dedup();
            for operand in operands {
                self.readers_left[operand.index()] -= 1;
                if self.readers_left[operand.index()] == 0 {
                    self.handles.remove(&operand);
                    finished.extend(
                        graph
                            .producer(operand)
                            .filter(|_| self.is_constant[operand.index()]),
                    );
                }
            }
        }
    }

    /// The elements of a float constant.
    pub fn floats(&mut self, graph: &Graph, value: ValueId) -> Result<Vec<f32>> {
        let tensor = self.get(graph, value)?.load()?;
        match tensor.as_slice::<f32>() {
            Ok(floats) => Ok(floats.to_vec()),
            Err(_) => Ok(tensor.to_floats()?.into_iter().map(|x| x as f32).collect()),
        }
    }

    /// The constant as it is, in the store.
    pub fn block(&mut self, graph: &Graph, value: ValueId) -> Result<StoreBlock> {
        let constant = self.get(graph, value)?;
        let is_table = graph
            .readers(value)
            .iter()
            .all(|&reader| matches!(graph.op(reader), Op::Gather { .. }));
        let copy = || self.packer.copy(&constant, is_table);
        match self.is_nested && graph.constant(value).is_some() {
            true => cached(&mut self.nested.copies, constant.identity(), copy),
            false => cached(&mut self.stored.copies, value, copy),
        }
    }

    /// The constant as panels, in the store.
    pub fn weights(
        &mut self,
        graph: &Graph,
        value: ValueId,
        matrix: WeightMatrix,
    ) -> Result<Weights> {
        let constant = self.get(graph, value)?;
        let pack = || self.packer.pack(&constant, matrix);
        match self.is_nested && graph.constant(value).is_some() {
            true => cached(&mut self.nested.packed, (constant.identity(), matrix), pack),
            false => cached(&mut self.stored.packed, (value, matrix), pack),
        }
    }

    /// The constant as panels of bytes, in the store.
    pub fn byte_weights(
        &mut self,
        graph: &Graph,
        value: ValueId,
        matrix: WeightMatrix,
        zero_points: Vec<i32>,
    ) -> Result<Arc<Int8Weights>> {
        let constant = self.get(graph, value)?;
        let pack =
            || Int8Weights::pack(&mut self.packer, &constant, matrix, &zero_points).map(Arc::new);
        match self.is_nested && graph.constant(value).is_some() {
            true => cached(
                &mut self.nested.bytes,
                (constant.identity(), matrix, zero_points.clone()),
                pack,
            ),
            false => cached(
                &mut self.stored.bytes,
                (value, matrix, zero_points.clone()),
                pack,
            ),
        }
    }

    /// The constant as a tensor, for the interpreter or for an output.
    pub fn tensor(&mut self, graph: &Graph, value: ValueId) -> Result<Tensor> {
        if !self.tensors.contains_key(&value) {
            let constant = self.get(graph, value)?;
            self.loose_bytes += constant.byte_length();
            let tensor = if self.packer.store.only_counts() {
                Tensor::scalar(false)
            } else {
                constant.load()?
            };
            self.tensors.insert(value, tensor);
        }
        Ok(self.tensors[&value].clone())
    }

    pub fn total_bytes(&self) -> usize {
        self.packer.store.total() + self.loose_bytes
    }
}

/// A constant operand of a known rank, which a kernel may pack.
pub fn constant_shape(graph: &Graph, stages: &Stages, value: ValueId) -> Option<Vec<usize>> {
    stages
        .is_constant(graph, value)
        .then(|| graph.fact(value).ty().tensor().ok()?.fixed_shape())?
}
