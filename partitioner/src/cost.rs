//! The cost model: a node takes the larger of its operations over the peak rate and its bytes over
//! the bandwidth.

use tindra_ir::{Bindings, Dim, Graph, NodeId, Op, ValueId};

use crate::BackendSpec;
use crate::cut::is_copied;

/// What running a node involves.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    operations: f64,
    bytes: f64,
}

impl Cost {
    /// So many arithmetic operations, and so many bytes read and written.
    pub fn new(operations: f64, bytes: f64) -> Self {
        Self { operations, bytes }
    }

    /// Arithmetic operations; a multiply-add is two.
    pub fn operations(&self) -> f64 {
        self.operations
    }

    /// Bytes read and written.
    pub fn bytes(&self) -> f64 {
        self.bytes
    }
}

/// Estimates for one graph. A size that is not known counts as 1.
pub(crate) struct Costs<'a> {
    graph: &'a Graph,
    sizes: Bindings,
}

impl<'a> Costs<'a> {
    pub fn new(graph: &'a Graph, given: &Bindings) -> Self {
        let mut sizes = given.clone();
        let dims = graph
            .inputs()
            .iter()
            .filter_map(|&input| graph.fact(input).shape())
            .flatten();
        for symbol in dims
            .filter_map(Dim::as_symbol)
            .filter(|symbol| given.get(symbol).is_none())
        {
            // Only a size that is too large can be refused.
            let _ = sizes.set(symbol, 1);
        }
        Self { graph, sizes }
    }

    pub fn bytes(&self, value: ValueId) -> f64 {
        self.elements(value) * self.graph.fact(value).dtype().bits() as f64 / 8.0
    }

    pub fn seconds(&self, node: NodeId, backend: &BackendSpec) -> f64 {
        let cost = backend.capabilities.cost(self.graph, node, self.cost(node));
        let seconds = (cost.operations / backend.operations_per_second)
            .max(cost.bytes / backend.bytes_per_second);
        if seconds.is_nan() {
            0.0
        } else {
            seconds.clamp(0.0, 1e30)
        }
    }

    fn shape(&self, value: ValueId) -> impl DoubleEndedIterator<Item = f64> {
        let shape = self.graph.fact(value).shape().unwrap_or_default();
        shape
            .iter()
            .map(|dim| self.sizes.size(dim).unwrap_or(1) as f64)
    }

    fn elements(&self, value: ValueId) -> f64 {
        self.shape(value).product()
    }

    fn cost(&self, node: NodeId) -> Cost {
        let (op, operands, results) = (
            self.graph.op(node),
            self.graph.operands(node),
            self.graph.results(node),
        );
        if is_copied(self.graph, node) || op.only_reshapes() || matches!(op, Op::Shape) {
            return Cost::default();
        }
        let bytes = |values: &[ValueId]| values.iter().map(|&value| self.bytes(value)).sum::<f64>();
        let produced = results.first().map_or(0.0, |&result| self.elements(result));
        let from_end =
            |value: ValueId, axis: usize| self.shape(value).nth_back(axis).unwrap_or(1.0);
        let operations = match (op, operands) {
            // These read only what they pick.
            (Op::Gather { .. } | Op::GatherNd { .. } | Op::Slice, _) => {
                return Cost::new(0.0, 2.0 * bytes(results));
            }
            (Op::MatMul(_), &[a, ..]) => 2.0 * produced * from_end(a, 0),
            // Eight-bit products run at about twice the rate.
            (Op::MatMulInteger, &[a, ..]) => produced * from_end(a, 0),
            (Op::Conv(_), &[_, weights, ..]) => {
                2.0 * produced * self.shape(weights).skip(1).product::<f64>()
            }
            (Op::Attention(_), &[query, key, ..]) => {
                2.0 * (self.elements(query) + produced) * from_end(key, 1)
            }
            (Op::Pool(pool), _) => {
                produced * pool.kernel.iter().map(|&size| size as f64).product::<f64>()
            }
            _ => produced,
        };
        let nested = op.bodies().into_iter().map(|body| {
            let costs = Costs::new(body, &self.sizes);
            body.nodes()
                .map(|node| costs.cost(node))
                .fold(Cost::default(), |sum, cost| {
                    Cost::new(sum.operations + cost.operations, sum.bytes + cost.bytes)
                })
        });
        nested.fold(
            Cost::new(operations, bytes(operands) + bytes(results)),
            |most, cost| {
                Cost::new(
                    most.operations.max(cost.operations),
                    most.bytes.max(cost.bytes),
                )
            },
        )
    }
}
