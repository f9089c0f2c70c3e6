use super::{Copies, Graph};
use crate::error::Result;
use crate::{Bindings, Dim, Op};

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
            let copy = copy
                .map_err(|error| error.at(format_args!("{} where {sizes}", self.describe(node))))?;
            builder.inherit_node_name(copy, self, node);
            for (position, &old) in self.results(node).iter().enumerate() {
                let new = builder.graph().results(copy)[position];
                builder.inherit_value_name(new, self, old);
                copies.set(old, new);
            }
        }
        copies.finish(self, builder)
    }
}
