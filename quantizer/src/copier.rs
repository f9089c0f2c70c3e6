//! Graphs are never edited, so each pass copies one, with changes.

use tindra_ir::{Builder, Constant, Graph, NodeId, Op, Result, ValueId};

/// The constant that a value is, or is widened from.
pub fn stored(graph: &Graph, value: ValueId) -> Option<&Constant> {
    match graph.definition(value)? {
        (Op::Cast(cast), &[narrow]) => graph.constant(narrow).filter(|own| {
            own.dtype().is_float() && (16..cast.to.bits()).contains(&own.dtype().bits())
        }),
        _ => graph.constant(value),
    }
}

/// A copy under way. Constants are copied when they are first read, so that those which are
/// replaced vanish.
pub struct Copier<'g> {
    pub source: &'g Graph,
    pub builder: Builder,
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
            copier.copies[input.index()] =
                Some(copier.builder.input(port.name(), port.ty().clone())?);
        }
        Ok(copier)
    }

    /// The nodes that the caller must copy or replace, in order.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + use<'g> {
        let source = self.source;
        source.nodes().filter(|&node| {
            source
                .results(node)
                .first()
                .is_none_or(|&value| stored(source, value).is_none())
        })
    }

    /// What a value has become.
    pub fn value(&mut self, old: ValueId) -> Result<ValueId> {
        if let (None, Some(node)) = (self.copies[old.index()], self.source.producer(old)) {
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
        self.source
            .signature()
            .folded_inputs()
            .for_each(|name| self.builder.folded_input(name));
        self.builder.finish()
    }
}
