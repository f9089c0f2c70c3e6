//! The graph's constants while it is compiled.
//!
//! What kernels read is copied or packed into the program's *store*. The original is dropped once
//! its last reader has been lowered, so that a model's weights are never in memory twice.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use tindra_backend::{CompileOptions, Result, Run};
use tindra_ir::{Bindings, ByteSource, Constant, Graph, NodeId, Op, Tensor, Value, ValueId};

use super::blocked::BlockedParts;
use super::stages::Stages;
use crate::kernels::blocked::{BlockedSource, BlockedWeights};
use crate::kernels::gemm::{Packer, WeightMatrix, Weights};
use crate::kernels::int8::Int8Weights;
use crate::memory::{Store, StoreBlock};
use crate::simd::Isa;

pub struct Constants<'a> {
    pub packer: Packer<'a>,
    /// The constants that may still be read. Their data may be in a file.
    handles: HashMap<ValueId, Constant>,
    /// By value, the readers that have not been lowered yet.
    readers_left: Vec<usize>,
    /// By value, whether it is a constant or is made from constants while compiling.
    is_constant: Vec<bool>,
    /// What this graph has stored.
    cache: ConstantCache<ValueId>,
    /// What all nested graphs have stored, so that the branches of an `If` share their weights. The
    /// keys are the handles' identities, and the operators keep those alive until compiling ends.
    pub body_cache: ConstantCache<usize>,
    /// Whether this graph is nested in an operator.
    is_body: bool,
    /// The constants that the program keeps as tensors, outside the store.
    tensors: HashMap<ValueId, Tensor>,
    /// The bytes of those, and of the nested programs' constants.
    pub bytes_outside_store: usize,
    largest_tensor: usize,
}

/// The constants that are in a store already, in each form that a kernel asked for.
#[derive(Clone)]
pub struct ConstantCache<K> {
    copies: HashMap<K, StoreBlock>,
    packed: HashMap<(K, WeightMatrix), Weights>,
    /// These also depend on the zero points.
    packed_int8: HashMap<(K, WeightMatrix, Vec<i32>), Arc<Int8Weights>>,
    blocked: HashMap<BlockedParts<K>, Arc<BlockedWeights>>,
}

impl<K> Default for ConstantCache<K> {
    fn default() -> Self {
        Self {
            copies: HashMap::new(),
            packed: HashMap::new(),
            packed_int8: HashMap::new(),
            blocked: HashMap::new(),
        }
    }
}

/// The map's value for `key`, which is made and inserted if there is none.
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

/// Stands in for weights whose size matters, but not their elements.
struct Zeros;

impl ByteSource for Zeros {
    fn read_at(&self, _: u64, into: &mut [u8]) -> std::io::Result<()> {
        into.fill(0);
        Ok(())
    }
}

impl<'a> Constants<'a> {
    /// Moves the constants out of a graph, so that each can be dropped as soon as it is packed.
    pub fn take_from(
        graph: &mut Graph,
        stages: &Stages,
        isa: Isa,
        options: &CompileOptions<'a>,
        only_counts: bool,
    ) -> Self {
        let mut handles = HashMap::new();
        let mut expected_bytes = 0usize;
        for value in graph.values() {
            if let Some(constant) = graph.take_constant(value) {
                expected_bytes = expected_bytes.saturating_add(constant.byte_length());
                handles.insert(value, constant);
            }
        }
        // An output counts as a reader that is never lowered.
        let reader_count = |value| graph.readers(value).len() + usize::from(graph.is_output(value));
        Self {
            packer: Packer::new(
                isa,
                Store::new(expected_bytes, only_counts),
                options.parallel(),
            ),
            handles,
            readers_left: graph.values().map(reader_count).collect(),
            is_constant: graph
                .values()
                .map(|value| stages.is_constant(graph, value))
                .collect(),
            cache: ConstantCache::default(),
            body_cache: ConstantCache::default(),
            is_body: false,
            tensors: HashMap::new(),
            bytes_outside_store: 0,
            largest_tensor: options.largest_tensor(),
        }
    }

    /// Marks these as the constants of a nested graph, which shares what others have stored.
    pub fn of_body(self, body_cache: ConstantCache<usize>) -> Self {
        Self {
            body_cache,
            is_body: true,
            ..self
        }
    }

    pub fn is_constant(&self, value: ValueId) -> bool {
        self.is_constant[value.index()]
    }

    /// The constant that `value` is, or that the nodes before it compute from constants.
    pub fn get(&mut self, graph: &Graph, value: ValueId) -> Result<Constant> {
        // A depth-first search, with a stack of its own because the path may be very long.
        let mut wanted = vec![value];
        while let Some(&next) = wanted.last() {
            if self.handles.contains_key(&next) {
                wanted.pop();
                continue;
            }
            let node = graph.producer(next).expect("a constant has a producer");
            let missing = graph
                .operands(node)
                .iter()
                .find(|&x| !self.handles.contains_key(x));
            if let Some(&missing) = missing {
                wanted.push(missing);
                continue;
            }
            let derived = self
                .derive(graph, node)
                .map_err(|error| error.at(graph.describe(node)))?;
            self.handles.insert(next, derived);
        }
        Ok(self.handles[&value].clone())
    }

    /// Computes the result of a node whose operands are all among the handles.
    fn derive(&self, graph: &Graph, node: NodeId) -> Result<Constant> {
        let op = graph.op(node);
        let operands = graph.operands(node);
        let ty = graph.fact(graph.results(node)[0]).ty().tensor()?;
        if let Some(shape) = ty.fixed_shape() {
            // A reshape need not load the data.
            if op.only_reshapes() {
                return Ok(self.handles[&operands[0]].reshape(&shape)?);
            }
            // Nor need an estimate of memory. Vectors are computed even then, since scales and
            // biases decide what is fused.
            if self.packer.store.only_counts() && shape.len() > 1 {
                return Ok(Constant::deferred(ty.dtype(), &shape, Arc::new(Zeros), 0)?);
            }
        }

        let mut values = Vec::new();
        for operand in operands {
            values.push(Value::from(self.handles[operand].load()?));
        }
        let no_sizes = Bindings::new();
        let mut results = tindra_interpreter::evaluate(
            op,
            &values,
            &no_sizes,
            self.largest_tensor,
            &Run::default(),
        )?;
        Ok(results.swap_remove(0).into_tensor()?.into())
    }

    /// Notes that a node needs its operands no more, and drops those that have no reader left.
    ///
    /// A derived constant releases its own operands only when it is dropped itself. Until then a
    /// kernel may take those instead, such as the integers behind dequantized weights.
    pub fn release_operands(&mut self, graph: &Graph, node: NodeId) {
        let mut finished = vec![node];
        while let Some(node) = finished.pop() {
            // A node counts as one reader, however often it has an operand.
            let mut operands = graph.operands(node).to_vec();
            operands.sort_unstable();
            operands.dedup();
            for operand in operands {
                self.readers_left[operand.index()] -= 1;
                if self.readers_left[operand.index()] > 0 {
                    continue;
                }
                self.handles.remove(&operand);
                if self.is_constant[operand.index()]
                    && let Some(producer) = graph.producer(operand)
                {
                    finished.push(producer);
                }
            }
        }
    }

    /// The elements of a constant, converted to `f32`.
    pub fn floats(&mut self, graph: &Graph, value: ValueId) -> Result<Vec<f32>> {
        let tensor = self.get(graph, value)?.load()?;
        match tensor.as_slice::<f32>() {
            Ok(floats) => Ok(floats.to_vec()),
            Err(_) => Ok(tensor.to_floats()?.into_iter().map(|x| x as f32).collect()),
        }
    }

    /// Whether other nested graphs may have the same constant. One that is derived while compiling
    /// is this graph's alone.
    fn is_shared_by_bodies(&self, graph: &Graph, value: ValueId) -> bool {
        self.is_body && graph.constant(value).is_some()
    }

    /// The constant as it is, in the store.
    pub fn block(&mut self, graph: &Graph, value: ValueId) -> Result<StoreBlock> {
        let constant = self.get(graph, value)?;
        let is_shared = self.is_shared_by_bodies(graph, value);
        let is_gather = |&reader: &NodeId| matches!(graph.op(reader), Op::Gather { .. });
        let is_lookup_table = graph.readers(value).iter().all(is_gather);
        let copy = || self.packer.copy(&constant, is_lookup_table);
        if is_shared {
            cached(&mut self.body_cache.copies, constant.identity(), copy)
        } else {
            cached(&mut self.cache.copies, value, copy)
        }
    }

    /// The constant packed for the float GEMM kernels, in the store.
    pub fn weights(
        &mut self,
        graph: &Graph,
        value: ValueId,
        matrix: WeightMatrix,
    ) -> Result<Weights> {
        let constant = self.get(graph, value)?;
        let is_shared = self.is_shared_by_bodies(graph, value);
        let pack = || self.packer.pack(&constant, matrix);
        if is_shared {
            cached(
                &mut self.body_cache.packed,
                (constant.identity(), matrix),
                pack,
            )
        } else {
            cached(&mut self.cache.packed, (value, matrix), pack)
        }
    }

    /// The constant packed for the integer GEMM kernels, in the store.
    pub fn int8_weights(
        &mut self,
        graph: &Graph,
        value: ValueId,
        matrix: WeightMatrix,
        zero_points: Vec<i32>,
    ) -> Result<Arc<Int8Weights>> {
        let constant = self.get(graph, value)?;
        let is_shared = self.is_shared_by_bodies(graph, value);
        let pack =
            || Int8Weights::pack(&mut self.packer, &constant, matrix, &zero_points).map(Arc::new);
        if is_shared {
            let key = (constant.identity(), matrix, zero_points.clone());
            cached(&mut self.body_cache.packed_int8, key, pack)
        } else {
            let key = (value, matrix, zero_points.clone());
            cached(&mut self.cache.packed_int8, key, pack)
        }
    }

    /// The block-quantized weights of these parts, which `read` finds if they are not in the store.
    pub fn blocked_weights(
        &mut self,
        graph: &Graph,
        parts: BlockedParts<ValueId>,
        read: impl FnOnce(&mut Self) -> Result<BlockedSource>,
    ) -> Result<Arc<BlockedWeights>> {
        let shared = parts.renamed(|value| {
            let handle = self
                .handles
                .get(&value)
                .filter(|_| self.is_shared_by_bodies(graph, value));
            handle.map(Constant::identity)
        });
        let known = match &shared {
            Some(shared) => self.body_cache.blocked.get(shared),
            None => self.cache.blocked.get(&parts),
        };
        if let Some(known) = known {
            return Ok(known.clone());
        }
        let weights = Arc::new(read(self)?.pack(&mut self.packer)?);
        match shared {
            Some(shared) => self.body_cache.blocked.insert(shared, weights.clone()),
            None => self.cache.blocked.insert(parts, weights.clone()),
        };
        Ok(weights)
    }

    /// The constant as a tensor, for the interpreter or for an output.
    pub fn tensor(&mut self, graph: &Graph, value: ValueId) -> Result<Tensor> {
        if !self.tensors.contains_key(&value) {
            let constant = self.get(graph, value)?;
            self.bytes_outside_store += constant.byte_length();
            // A program that only reports its memory never runs, so any tensor will do.
            let tensor = if self.packer.store.only_counts() {
                Tensor::scalar(false)
            } else {
                constant.load()?
            };
            self.tensors.insert(value, tensor);
        }
        Ok(self.tensors[&value].clone())
    }

    /// The memory that the program's constants take.
    pub fn total_bytes(&self) -> usize {
        self.packer.store.total() + self.bytes_outside_store
    }
}

/// The shape of a value, if it is a constant and so can be packed.
pub fn constant_shape(graph: &Graph, stages: &Stages, value: ValueId) -> Option<Vec<usize>> {
    if !stages.is_constant(graph, value) {
        return None;
    }
    graph.fact(value).ty().tensor().ok()?.fixed_shape()
}
