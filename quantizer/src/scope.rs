//! A graph and those nested in it, with a name for each float tensor and a number for each layer.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use tindra_ir::{Graph, NodeId, Op, Result, ValueId};
use xxhash_rust::xxh64::Xxh64;

use crate::copier::stored;
use crate::layer::Layer;
use crate::weights::Weights;

pub struct Scope {
    pub graph: Graph,
    /// The name in a profile of each value that is a computed float tensor.
    keys: Vec<Option<String>>,
    pub layers: HashMap<NodeId, Site>,
    pub bodies: HashMap<NodeId, Vec<Scope>>,
    /// The numbers of the layers in here, bodies included.
    pub numbers: Range<usize>,
}

pub struct Site {
    /// Counts the layers of all scopes.
    pub number: usize,
    pub layer: Layer,
    /// `None` if they cannot be quantized.
    pub weights: Option<Weights>,
}

impl Scope {
    pub fn new(graph: Graph) -> Result<Self> {
        Self::nested(graph, "", 0, &mut HashSet::new())
    }

    fn nested(graph: Graph, path: &str, first: usize, taken: &mut HashSet<String>) -> Result<Self> {
        let keys = graph.values().map(|value| key(&graph, value, path, taken)).collect();
        let (mut layers, mut bodies, mut number) = (HashMap::new(), HashMap::<_, Vec<_>>::new(), first);
        for node in graph.nodes() {
            if let Some(layer) = Layer::at(&graph, node) {
                let weights = if layer.is_f32(&graph) { Weights::survey(&layer)? } else { None };
                layers.insert(node, Site { number, layer, weights });
                number += 1;
            }
            for (index, body) in graph.op(node).bodies().into_iter().enumerate() {
                let path = format!("{path}{}#{}.{index}/", graph.op(node).name(), node.index());
                let body = Self::nested(Graph::clone(body), &path, number, taken)?;
                number = body.numbers.end;
                bodies.entry(node).or_default().push(body);
            }
        }
        Ok(Self { graph, keys, layers, bodies, numbers: first..number })
    }

    pub fn key(&self, value: ValueId) -> Option<&str> {
        self.keys[value.index()].as_deref()
    }

    /// Changes with any operator, edge, tensor's name or weight.
    pub fn hash(&self) -> Result<String> {
        let mut hasher = Xxh64::new(0);
        self.feed(&mut hasher, &mut vec![0; 1 << 20])?;
        Ok(format!("{:016x}", hasher.digest()))
    }

    fn feed(&self, hasher: &mut Xxh64, buffer: &mut [u8]) -> Result<()> {
        let graph = &self.graph;
        for (value, key) in graph.values().zip(&self.keys) {
            hasher.update(format!("{key:?} {} {}\n", graph.fact(value).ty(), graph.is_output(value)).as_bytes());
        }
        for node in graph.nodes() {
            if let Op::Constant(constant) = graph.op(node) {
                for start in (0..constant.byte_length()).step_by(buffer.len()) {
                    let length = buffer.len().min(constant.byte_length() - start);
                    constant.read(start, &mut buffer[..length])?;
                    hasher.update(&buffer[..length]);
                }
            } else {
                hasher.update(format!("{:?} {:?}\n", graph.op(node), graph.operands(node)).as_bytes());
            }
            self.bodies.get(&node).into_iter().flatten().try_for_each(|body| body.feed(hasher, buffer))?;
        }
        Ok(())
    }
}

fn key(graph: &Graph, value: ValueId, path: &str, taken: &mut HashSet<String>) -> Option<String> {
    let dtype = graph.fact(value).ty().tensor().ok()?.dtype();
    if !dtype.is_float() || dtype.bits() < 16 || stored(graph, value).is_some() {
        return None;
    }
    let mut key = format!("{path}{}", graph.value_name(value).unwrap_or_default());
    while key.len() == path.len() || !taken.insert(key.clone()) {
        key += &format!("#{}", value.index());
    }
    Some(key)
}
