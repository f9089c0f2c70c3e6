//! One ONNX node, before it is added to the model.

use std::fmt::Debug;

use tindra_ir::{DType, Tensor};

use super::support::Support;
use super::writer::{Wire, Writer};
use super::{operators, types};
use crate::error::{Result, unknown};
use crate::proto::{
    AttributeProto, GraphProto, Kind, ML, NodeProto, PRIVATE, STANDARD, standard_as,
};

/// A builder for one ONNX node. [`Self::add`] or [`Self::add_as`] puts it in the model.
#[must_use]
pub struct Draft<'w> {
    writer: &'w Writer,
    proto: NodeProto,
    inputs: Vec<Option<Wire>>,
    /// The type that the operator works on, which its schema may not allow.
    subject: Option<DType>,
    /// The element type of the output that [`Self::add`] makes.
    result: DType,
    /// An output that comes before the wanted ones.
    unread: Option<Wire>,
}

impl<'w> Draft<'w> {
    pub fn new(writer: &'w Writer, op_type: &str, inputs: &[Wire]) -> Self {
        // The first input of `Where` is its condition.
        let typed_input = if op_type == "Where" { 1 } else { 0 };
        let subject = inputs.get(typed_input).map(|wire| wire.dtype);
        let proto = NodeProto {
            op_type: op_type.to_owned(),
            ..NodeProto::default()
        };
        let inputs = inputs.iter().copied().map(Some).collect();
        Self {
            writer,
            proto,
            inputs,
            subject,
            result: subject.unwrap_or(DType::F32),
            unread: None,
        }
    }

    /// A user's operator, of whose types nothing is known.
    pub fn custom(writer: &'w Writer, domain: &str, op_type: &str) -> Self {
        let mut draft = Self::new(writer, op_type, &[]);
        match standard_as(domain) {
            STANDARD => writer.has_standard_custom.set(true),
            other => draft.proto.domain = other.to_owned(),
        }
        draft
    }

    /// Appends inputs, of which any may be left out.
    pub fn inputs(mut self, inputs: impl IntoIterator<Item = Option<Wire>>) -> Self {
        self.inputs.extend(inputs);
        self
    }

    /// Says which element type [`Self::add`] gives, where that is not the operand's.
    pub fn giving(self, result: DType) -> Self {
        Self { result, ..self }
    }

    /// Puts an output that nothing reads before the others.
    pub fn skipping_an_output(self) -> Self {
        Self {
            unread: Some(self.writer.fresh_wire("unread", self.result)),
            ..self
        }
    }

    /// Notes that the node needs at least this opset.
    pub fn since(self, opset: i64) -> Self {
        self.writer.need(opset);
        self
    }

    pub fn when(self, condition: bool, change: impl FnOnce(Self) -> Self) -> Self {
        if condition { change(self) } else { self }
    }

    /// Moves the node to the private domain, since the standard operator does not allow what it
    /// does.
    pub fn private(mut self) -> Self {
        self.proto.domain = PRIVATE.to_owned();
        self
    }

    /// Moves the node to the domain of its operator.
    pub fn of(mut self, domain: &str) -> Self {
        self.writer.has_classical.update(|has| has || domain == ML);
        self.proto.domain = domain.to_owned();
        self
    }

    pub fn attribute(
        mut self,
        name: &str,
        kind: Kind,
        fill: impl FnOnce(&mut AttributeProto),
    ) -> Self {
        let mut attribute = AttributeProto {
            name: name.to_owned(),
            kind: kind as i32,
            ..AttributeProto::default()
        };
        fill(&mut attribute);
        self.proto.attribute.push(attribute);
        self
    }

    pub fn int(self, name: &str, value: i64) -> Self {
        self.attribute(name, Kind::Int, |attribute| attribute.i = Some(value))
    }

    pub fn count(self, name: &str, value: usize) -> Self {
        self.int(name, saturated(value))
    }

    /// An integer that is 0 unless it is written.
    pub fn flag(self, name: &str, is_set: bool) -> Self {
        self.when(is_set, |draft| draft.int(name, 1))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.attribute(name, Kind::Float, |attribute| attribute.f = Some(value))
    }

    pub fn text(self, name: &str, value: &str) -> Self {
        self.attribute(name, Kind::String, |attribute| {
            attribute.s = Some(value.into())
        })
    }

    /// The word that chooses this value.
    pub fn choice<T: PartialEq + Debug>(
        self,
        name: &str,
        choices: &[(&str, T)],
        value: T,
    ) -> Result<Self> {
        let (word, _) = choices
            .iter()
            .find(|(_, choice)| *choice == value)
            .ok_or_else(|| unknown(value))?;
        Ok(self.text(name, word))
    }

    /// A list, unless it is empty.
    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        self.when(!values.is_empty(), |draft| {
            draft.attribute(name, Kind::Ints, |list| list.ints = values.to_vec())
        })
    }

    /// A list, unless it is empty.
    pub fn counts(self, name: &str, values: &[usize]) -> Self {
        self.ints(
            name,
            &values.iter().copied().map(saturated).collect::<Vec<_>>(),
        )
    }

    /// A list, unless it is empty.
    pub fn floats(self, name: &str, values: Vec<f32>) -> Self {
        self.when(!values.is_empty(), |draft| {
            draft.attribute(name, Kind::Floats, |list| list.floats = values)
        })
    }

    pub fn texts<'t>(self, name: &str, values: impl IntoIterator<Item = &'t str>) -> Self {
        let strings = values.into_iter().map(Vec::from).collect();
        self.attribute(name, Kind::Strings, |list| list.strings = strings)
    }

    pub fn tensor(self, name: &str, value: &Tensor) -> Self {
        let tensor = Some(Box::new(types::whole_tensor(name, value)));
        self.attribute(name, Kind::Tensor, |attribute| attribute.t = tensor)
    }

    pub fn graph(self, name: &str, graph: GraphProto) -> Self {
        self.attribute(name, Kind::Graph, |attribute| {
            attribute.g = Some(Box::new(graph))
        })
    }

    /// Adds the node as a step that the IR has no name for, and gives its one output.
    pub fn add(self) -> Wire {
        let output = self.writer.fresh_wire(&self.proto.op_type, self.result);
        self.add_as(String::new(), &[output]);
        output
    }

    /// Adds the node under this name, with these outputs.
    pub fn add_as(mut self, name: String, outputs: &[Wire]) {
        let writer = self.writer;
        if let Some(dtype) = self.subject
            && self.proto.domain.is_empty()
        {
            match operators::support(&self.proto.op_type, dtype) {
                Support::Since(opset) => writer.need(opset),
                Support::Through(wider) => return self.add_widened(name, outputs[0], dtype, wider),
                Support::Never => self = self.private(),
            }
        }
        // An input that is left out has an empty name, unless no other follows it.
        while self.inputs.last() == Some(&None) {
            self.inputs.pop();
        }
        let input = self
            .inputs
            .iter()
            .map(|wire| wire.map(|wire| writer.name(wire)).unwrap_or_default())
            .collect();
        let output = self
            .unread
            .iter()
            .chain(outputs)
            .map(|&wire| writer.name(wire))
            .collect();
        writer.push(NodeProto {
            name,
            input,
            output,
            ..self.proto
        });
    }

    /// Adds the node between casts from `narrow` to `wider` and back.
    fn add_widened(mut self, name: String, output: Wire, narrow: DType, wider: DType) {
        let writer = self.writer;
        for input in self.inputs.iter_mut().flatten() {
            if input.dtype == narrow {
                *input = writer.cast(*input, wider);
            }
        }
        let wide = writer.fresh_wire(&self.proto.op_type, wider);
        self.subject = Some(wider);
        self.add_as(name, &[wide]);
        // Saturating would turn infinities into numbers.
        let back = writer
            .casting(wide, narrow)
            .when(narrow == DType::F8E5M2, |cast| cast.int("saturate", 0));
        back.add_as(String::new(), &[output]);
    }
}

fn saturated(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}
