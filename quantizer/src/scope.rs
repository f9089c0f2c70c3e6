//! A graph and those nested in it, with a name for each float tensor and a number for each layer.

use std::collections::HashMap;
use std::ops::Range;

use tindra_ir::{Graph, NodeId, Result, ValueId};

use crate::keys::{Namer, Nest, Taken};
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
        Self::nested(graph, None, 0, &mut Taken::default())
    }

    fn nested(graph: Graph, nest: Option<Nest>, first: usize, taken: &mut Taken) -> Result<Self> {
        let namer = Namer::new(&graph, nest);
        let keys = graph
            .values()
            .map(|value| namer.key(value, taken))
            .collect();
        let (mut layers, mut bodies, mut number) =
            (HashMap::new(), HashMap::<_, Vec<_>>::new(), first);
        for node in graph.nodes() {
            if let Some(layer) = Layer::at(&graph, node) {
                let weights = if layer.is_f32(&graph) {
                    Weights::survey(&layer)?
                } else {
                    None
                };
                layers.insert(
                    node,
                    Site {
                        number,
                        layer,
                        weights,
                    },
                );
                number += 1;
            }
            for (index, body) in graph.op(node).bodies().into_iter().enumerate() {
                let body = Self::nested(
                    Graph::clone(body),
                    Some(namer.nest(node, index)),
                    number,
                    taken,
                )?;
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

    pub fn key(&self, value: ValueId) -> Option<&str> {
        self.keys[value.index()].as_deref()
    }
}
