use super::{Builder, Graph, ValueId};
use crate::Dim;
use crate::error::{Result, ensure};

/// What each value of a graph has become in a copy of it.
pub(crate) struct Copies(Vec<Option<ValueId>>);

impl Copies {
    pub(crate) fn new(source: &Graph) -> Self {
        Self(vec![None; source.values.len()])
    }

    /// Starts a copy that has the inputs of `source`, with each of their sizes replaced.
    pub(crate) fn start(source: &Graph, size: impl Fn(&Dim) -> Dim) -> Result<(Self, Builder)> {
        let mut copies = Self::new(source);
        let mut builder = Builder::new();
        for (port, &input) in source.signature.inputs.iter().zip(&source.inputs) {
            let ty = port.ty().clone().map_dims(|_, dim| size(dim));
            copies.set(input, builder.input(port.name(), ty)?);
        }
        let is_inherited = builder
            .assumptions()
            .inherit(&source.signature.assumptions, size);
        ensure!(is_inherited, "a Reshape's target is undefined");
        Ok((copies, builder))
    }

    pub(crate) fn set(&mut self, old: ValueId, new: ValueId) {
        self.0[old.index()] = Some(new);
    }

    pub(crate) fn get(&self, old: ValueId) -> ValueId {
        self.0[old.index()].expect("a value is copied before its readers")
    }

    pub(crate) fn of(&self, old: &[ValueId]) -> smallvec::SmallVec<[ValueId; 6]> {
        old.iter().map(|&value| self.get(value)).collect()
    }

    /// Gives the copy the outputs of `source`.
    pub(crate) fn finish(&self, source: &Graph, mut builder: Builder) -> Result<Graph> {
        for name in source.signature.folded_inputs() {
            builder.folded_input(name);
        }
        for (port, value) in source.named_outputs() {
            builder.output(port.name(), self.get(value))?;
        }
        builder.finish()
    }
}
