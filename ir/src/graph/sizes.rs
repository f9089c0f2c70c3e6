use super::{Copies, Graph, NodeId};
use crate::error::{Error, Result};
use crate::op::resolve_axis;
use crate::rewrite::non_negative_start;
use crate::{Bindings, Dim, Fact, Op};

impl Graph {
    /// The same graph, node for node, with these symbols set. Other symbols stay, as do those of
    /// nested graphs.
    ///
    /// The error names a node that cannot work at these sizes.
    pub fn with_sizes(&self, sizes: &Bindings) -> Result<Self> {
        let set = |dim: &Dim| dim.substitute(&|symbol| sizes.get(symbol).map(Dim::from));
        let (mut copies, mut builder) = Copies::start(self, set)?;
        for node in self.nodes() {
            let op = match self.op(node) {
                Op::Dims(dims) => Op::Dims(dims.map(set)),
                other => other.clone(),
            };
            let copy = builder.node(op, &copies.of(self.operands(node)));
            let copy = copy.map_err(|error| match self.advise(node, sizes) {
                Some(advice) => Error::Invalid(advice).at(self.describe(node)),
                None => error.at(format_args!("{} where {sizes}", self.describe(node))),
            })?;
            builder.inherit_node_name(copy, self, node);
            for (position, &old) in self.results(node).iter().enumerate() {
                let new = builder.graph().results(copy)[position];
                builder.inherit_value_name(new, self, old);
                copies.set(old, new);
            }
        }
        copies.finish(self, builder)
    }

    /// If a node cannot work at these sizes, says which of them is at fault and what would do
    /// instead.
    #[doc(hidden)]
    pub fn advise(&self, node: NodeId, sizes: &Bindings) -> Option<String> {
        if let Some((end, size)) = self.gathered_range(node) {
            let is_inside = |sizes: &Bindings| sizes.value(&end) <= sizes.value(size);
            return sizes.advise(&[&end, size], &is_inside);
        }
        let operands = || self.operands(node).iter().map(|&x| self.fact(x));
        let results_at = |sizes: &Bindings| {
            let facts: Vec<Fact> = operands().map(|x| x.at(sizes)).collect::<Option<_>>()?;
            self.op(node).infer(&facts.iter().collect::<Vec<_>>()).ok()
        };
        if results_at(sizes).is_some() {
            return None;
        }
        // A size that merely makes the result empty is no advice.
        let is_filled = |result: &Fact| !result.shape().unwrap_or_default().contains(&0.into());
        let works = |sizes: &Bindings| results_at(sizes).is_some_and(|r| r.iter().all(is_filled));
        let dims: Vec<&Dim> = operands().flat_map(Fact::dims).collect();
        sizes.advise(&dims, &works)
    }

    /// If the node gathers consecutive indices: the end of those, and the size of their axis.
    fn gathered_range(&self, node: NodeId) -> Option<(Dim, &Dim)> {
        let (&Op::Gather { axis }, &[table, indices]) = (self.op(node), self.operands(node)) else {
            return None;
        };
        let shape = self.fact(table).shape()?;
        let size = &shape[resolve_axis(axis, shape.len()).ok()?];
        // Each sequence of a batch may have the same positions.
        let indices = match self.definition(indices)? {
            (Op::Expand, &[positions, _]) => positions,
            _ => indices,
        };
        let count: Dim = self.fact(indices).shape()?.iter().product();
        Some((non_negative_start(self, indices)? + count, size))
    }
}
