//! The guarantee that nothing in a node is silently ignored. A node notes which inputs and
//! attributes its lowering asks for, and is refused if it has any other.

use std::collections::BTreeSet;

use super::Node;
use crate::error::{Result, invalid, unsupported};
use crate::operators::Operator;
use crate::operators::schema::Schema;

/// What a lowering has asked for.
#[derive(Default)]
pub struct Reads<'m> {
    pub inputs: BTreeSet<usize>,
    pub attributes: BTreeSet<&'m str>,
}

impl Node<'_, '_> {
    /// Refuses, by name, what the lowering has not read, and any output beyond its `results`.
    pub fn refuse_unread(&self, operator: &Operator, results: usize) -> Result<()> {
        let reads = self.reads.borrow();
        for &(name, value) in &self.attributes {
            if !reads.attributes.contains(name) && !operator.may_ignore(name, value, self.opset) {
                return Err(unsupported!("attribute {name:?}"));
            }
        }

        // What the schema has, Tindra lacks. Anything else is an error in the model.
        let refuse = |kind: &str, index: usize, names: fn(Schema) -> Vec<&'static str>| {
            let names = operator.schema(self.opset).map(names).unwrap_or_default();
            Err(match names.get(index) {
                Some(name) => unsupported!("{kind} {name:?}"),
                None => invalid!("it has no {kind} {index}"),
            })
        };
        let is_unread =
            |index: &usize| self.inputs[*index].is_some() && !reads.inputs.contains(index);
        if let Some(index) = (0..self.inputs.len()).find(is_unread) {
            return refuse("input", index, Schema::inputs);
        }
        if let Some(index) = (results..self.output_count()).find(|&index| self.uses_output(index)) {
            return refuse("output", index, Schema::outputs);
        }
        Ok(())
    }
}
