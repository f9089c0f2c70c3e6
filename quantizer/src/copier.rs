//! Graphs are never edited, so each pass copies one, with changes.

use tindra_ir::{Builder, Constant, Graph, NodeId, Op, Result, ValueId};

/// The constant that a value is, or is widened from.
pub fn stored_constant(graph: &Graph, value: ValueId) -> Option<&Constant> {
    let (Op::Cast(cast), &[operand]) = graph.definition(value)? else {
        return graph.constant(value);
    };
    let narrow = graph.constant(operand)?;
    let dtype = narrow.dtype();
    let is_widened = dtype.is_float() && (16..cast.to.bits()).contains(&dtype.bits());
    is_widened.then_some(narrow)
}

/// A copy under way. Constants are copied when they are first read, so that those which are
/// replaced vanish.
pub struct Copier<'g> {
    pub source: &'g Graph,
    pub builder: Builder,
    /// By value of the source: what it has become.
    copies: Vec<Option<ValueId>>,
}

impl<'g> Copier<'g> {
    pub fn new(source: &'g Graph) -> Result<Self> {
        let mut copier = Self {
            source,
            builder: Builder::new(),
            copies: vec![None; source.values().len()],
        };
        for (port, &input) in source.signature().inputs().iter().zip(source.inputs()) {
            let copy = copier.builder.input(port.name(), port.ty().clone())?;
            copier.copies[input.index()] = Some(copy);
        }
        Ok(copier)
    }

    /// The nodes that the caller must copy or replace, in order: all but the constants.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + use<'g> {
        let source = self.source;
        source.nodes().filter(|&node| {
            source
                .results(node)
                .first()
                .is_none_or(|&value| stored_constant(source, value).is_none())
        })
    }

    /// What a value has become.
    pub fn value(&mut self, old: ValueId) -> Result<ValueId> {
        if self.copies[old.index()].is_none()
            && let Some(node) = self.source.producer(old)
        {
            self.copy(node)?;
        }
        Ok(self.copies[old.index()].expect("inputs were copied at the start"))
    }

    pub fn operands(&mut self, node: NodeId) -> Result<Vec<ValueId>> {
        self.source
            .operands(node)
            .iter()
            .map(|&operand| self.value(operand))
            .collect()
    }

    pub fn copy(&mut self, node: NodeId) -> Result<()> {
        let operands = self.operands(node)?;
        self.replace(node, self.source.op(node).clone(), &operands)
    }

    /// Adds a node that takes the place and the names of an old one.
    pub fn replace(&mut self, node: NodeId, op: Op, operands: &[ValueId]) -> Result<()> {
        let new = self
            .builder
            .node(op, operands)
            .map_err(|error| error.at(self.source.describe(node)))?;
        if let Some(name) = self.source.node_name(node) {
            self.builder.name_node(new, name);
        }
        for (index, &old) in self.source.results(node).iter().enumerate() {
            self.set(old, self.builder.graph().results(new)[index]);
        }
        Ok(())
    }

    /// Has a new value take the place and the name of an old one.
    pub fn set(&mut self, old: ValueId, new: ValueId) {
        self.copies[old.index()] = Some(new);
        if let Some(name) = self.source.value_name(old) {
            self.builder.name_value(new, name);
        }
    }

    /// Copies a node with each of its bodies, if it has any, replaced by `change(index, body)`.
    pub fn copy_with_bodies(
        &mut self,
        node: NodeId,
        mut change: impl FnMut(usize, &Graph) -> Result<Graph>,
    ) -> Result<()> {
        let mut op = self.source.op(node).clone();
        for (index, body) in op.bodies_mut().into_iter().enumerate() {
            *body = change(index, body)?.into();
        }
        let operands = self.operands(node)?;
        self.replace(node, op, &operands)
    }

    pub fn finish(mut self) -> Result<Graph> {
        for (port, output) in self.source.named_outputs() {
            let value = self.value(output)?;
            self.builder.output(port.name(), value)?;
        }
        for name in self.source.signature().folded_inputs() {
            self.builder.folded_input(name);
        }
        self.builder.finish()
    }
}
