//! The cost model, a roofline: a node takes the larger of its operations over the peak rate and its
//! bytes over the bandwidth.

use tindra_ir::{Bindings, Dim, Graph, NodeId, Op, ValueId};

use crate::BackendSpec;
use crate::cut::{input_dims, is_copied};

/// Times are capped at this, so that their sums stay finite.
pub(crate) const MOST_SECONDS: f64 = 1e30;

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
        for symbol in input_dims(graph).filter_map(Dim::as_symbol) {
            if given.get(symbol).is_none() {
                // Only a size that is too large can be refused.
                let _ = sizes.set(symbol, 1);
            }
        }
        Self { graph, sizes }
    }

    pub fn bytes(&self, value: ValueId) -> f64 {
        self.elements(value) * self.graph.fact(value).dtype().bits() as f64 / 8.0
    }

    pub fn seconds(&self, node: NodeId, backend: &BackendSpec) -> f64 {
        let cost = backend.capabilities.cost(self.graph, node, self.cost(node));
        let compute_seconds = cost.operations / backend.operations_per_second;
        let memory_seconds = cost.bytes / backend.bytes_per_second;
        let seconds = compute_seconds.max(memory_seconds);
        if seconds.is_nan() {
            0.0
        } else {
            seconds.clamp(0.0, MOST_SECONDS)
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
        let op = self.graph.op(node);
        let operands = self.graph.operands(node);
        let results = self.graph.results(node);
        if is_copied(self.graph, node) || op.only_reshapes() || matches!(op, Op::Shape) {
            return Cost::default();
        }
        let bytes = |values: &[ValueId]| values.iter().map(|&value| self.bytes(value)).sum::<f64>();
        // These read only what they pick.
        if matches!(op, Op::Gather { .. } | Op::GatherNd { .. } | Op::Slice) {
            return Cost::new(0.0, 2.0 * bytes(results));
        }
        let mut cost = Cost::new(self.operations(node), bytes(operands) + bytes(results));

        // Control flow counts as one run of its dearest body.
        for body in op.bodies() {
            let body_cost = Costs::new(body, &self.sizes).total();
            cost.operations = cost.operations.max(body_cost.operations);
            cost.bytes = cost.bytes.max(body_cost.bytes);
        }
        cost
    }

    /// The cost of all nodes together.
    fn total(&self) -> Cost {
        let mut total = Cost::default();
        for node in self.graph.nodes() {
            let cost = self.cost(node);
            total.operations += cost.operations;
            total.bytes += cost.bytes;
        }
        total
    }

    /// The arithmetic operations of `node`. Most operators count one for each element produced.
    fn operations(&self, node: NodeId) -> f64 {
        let results = self.graph.results(node);
        let produced = results.first().map_or(0.0, |&result| self.elements(result));
        let from_end =
            |value: ValueId, axis: usize| self.shape(value).nth_back(axis).unwrap_or(1.0);
        match (self.graph.op(node), self.graph.operands(node)) {
            (Op::MatMul(_), &[a, ..]) => 2.0 * produced * from_end(a, 0),
            // An int8 GEMM runs at about twice the rate.
            (Op::MatMulInteger, &[a, ..]) => produced * from_end(a, 0),
            (Op::Conv(_), &[_, weights, ..]) => {
                let filter_elements: f64 = self.shape(weights).skip(1).product();
                2.0 * produced * filter_elements
            }
            (Op::Attention(_), &[query, key, ..]) => {
                let key_length = from_end(key, 1);
                2.0 * (self.elements(query) + produced) * key_length
            }
            (Op::Pool(pool), _) => {
                let window: f64 = pool.kernel.iter().map(|&size| size as f64).product();
                produced * window
            }
            _ => produced,
        }
    }
}
