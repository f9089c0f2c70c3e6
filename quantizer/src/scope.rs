//! A graph and those nested in it, with a name for each float tensor and a number for each layer.

use std::collections::HashMap;
use std::ops::Range;

use tindra_ir::{Graph, NodeId, Result, ValueId};

use crate::keys::{BodyLocation, Namer, UsedKeys};
use crate::layer::Layer;
use crate::weights::WeightRanges;

/// One graph: the model, or a body of an `If`, a `Loop` or a `Scan`.
pub struct GraphScope {
    pub graph: Graph,
    /// The name in a profile of each value that is a computed float tensor.
    keys: Vec<Option<String>>,
    pub layers: HashMap<NodeId, NumberedLayer>,
    pub bodies: HashMap<NodeId, Vec<GraphScope>>,
    /// The numbers of the layers in here, bodies included.
    pub numbers: Range<usize>,
}

/// A layer, with what is worked out once for all trials.
pub struct NumberedLayer {
    /// Its index among the layers of all scopes.
    pub number: usize,
    pub layer: Layer,
    /// `None` if the weights cannot be quantized.
    pub weights: Option<WeightRanges>,
}

impl GraphScope {
    pub fn new(graph: Graph) -> Result<Self> {
        Self::nested(graph, None, 0, &mut UsedKeys::default())
    }

    /// Numbers the layers from `first`.
    fn nested(
        graph: Graph,
        location: Option<BodyLocation>,
        first: usize,
        taken: &mut UsedKeys,
    ) -> Result<Self> {
        let namer = Namer::new(&graph, location);
        let keys = graph
            .values()
            .map(|value| namer.key(value, taken))
            .collect();
        let mut layers = HashMap::new();
        let mut bodies: HashMap<NodeId, Vec<Self>> = HashMap::new();
        let mut number = first;
        for node in graph.nodes() {
            if let Some(layer) = Layer::at(&graph, node) {
                let weights = if layer.is_f32(&graph) {
                    WeightRanges::of(&layer)?
                } else {
                    None
                };
                let entry = NumberedLayer {
                    number,
                    layer,
                    weights,
                };
                layers.insert(node, entry);
                number += 1;
            }
            for (index, body) in graph.op(node).bodies().into_iter().enumerate() {
                let location = namer.locate_body(node, index);
                let body = Self::nested(Graph::clone(body), Some(location), number, taken)?;
                number = body.numbers.end;
                bodies.entry(node).or_default().push(body);
            }
        }
        Ok(Self {
            graph,
            keys,
            layers,
            bodies,
            numbers: first..number,
        })
    }

    /// What a profile calls `value`, if it covers it.
    pub fn key(&self, value: ValueId) -> Option<&str> {
        self.keys[value.index()].as_deref()
    }
}
