//! One ONNX node, as its lowering sees it. As with terms, a missing input or a mistyped attribute
//! fails the emitter, and what is returned in its place does not matter.

use std::collections::BTreeMap;
use std::ops::Deref;

use tindra_ir::{Constant, DType, Op, Type};

use super::scope::{Frame, Scope};
use super::{Emitter, Term, declared, order};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::file::element_type;
use crate::proto::{AttributeProto, GraphProto, Kind, NodeProto};

/// `'a` is the life of the graph being built.
pub struct Node<'m, 'a> {
    pub emitter: &'a Emitter,
    pub(super) frame: &'m Frame<'m>,
    pub proto: &'m NodeProto,
    /// The version of the node's domain.
    pub opset: i64,
    pub(super) inputs: Vec<Option<Term<'a>>>,
    pub(super) attributes: Vec<(&'m str, &'m AttributeProto)>,
    /// The values that the node's graphs read from around it.
    pub(super) captures: BTreeMap<&'m str, Option<Term<'a>>>,
}

impl<'a> Deref for Node<'_, 'a> {
    type Target = &'a Emitter;

    fn deref(&self) -> &&'a Emitter {
        &self.emitter
    }
}

impl<'m, 'a> Node<'m, 'a> {
    pub fn input(&self, index: usize) -> Term<'a> {
        self.optional(index)
            .unwrap_or_else(|| self.fail(invalid!("input {index} is missing")))
    }

    pub fn optional(&self, index: usize) -> Option<Term<'a>> {
        self.inputs.get(index).copied().flatten()
    }

    /// The inputs up to the last that is present, of which none may be missing.
    pub fn inputs(&self) -> Vec<Term<'a>> {
        (0..self.input_count())
            .map(|index| self.input(index))
            .collect()
    }

    pub fn input_count(&self) -> usize {
        self.inputs
            .iter()
            .rposition(Option::is_some)
            .map_or(0, |last| last + 1)
    }

    /// The IR operator that takes this node's inputs as they are.
    pub fn pass(&self, op: Op) -> Result<Term<'a>> {
        Ok(self.apply(op, &self.inputs()))
    }

    /// A list of integers that was an attribute before it became an input.
    pub fn ints_or_input(&self, name: &str, index: usize) -> Option<Term<'a>> {
        self.optional(index)
            .or_else(|| Some(self.vector(self.ints(name)?)))
    }

    /// The number of outputs, with those left out.
    pub fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    /// Whether any output from this one on is used.
    pub fn wants_from(&self, index: usize) -> bool {
        self.proto
            .output
            .iter()
            .skip(index)
            .any(|name| !name.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.attributes.iter().any(|(other, _)| *other == name)
    }

    pub(super) fn attribute(&self, name: &str, kind: Kind) -> Option<&'m AttributeProto> {
        let (_, attribute) = self.attributes.iter().find(|(other, _)| *other == name)?;
        if attribute.kind != kind as i32 {
            self.fail(invalid!("attribute {name:?} must be of type {kind:?}"));
        }
        Some(attribute)
    }

    /// What an attribute without a default holds.
    pub fn required<T: Default>(
        &self,
        name: &str,
        read: impl FnOnce(&Self, &str) -> Option<T>,
    ) -> T {
        read(self, name).unwrap_or_else(|| {
            self.fail(invalid!("attribute {name:?} is missing"));
            T::default()
        })
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        Some(self.attribute(name, Kind::Int)?.i.unwrap_or_default())
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name).map_or(default, |value| value != 0)
    }

    pub fn axis(&self, default: i64) -> i64 {
        self.int("axis").unwrap_or(default)
    }

    /// An integer that must not be negative.
    pub fn count(&self, name: &str) -> Option<usize> {
        Some(self.natural(name, self.int(name)?))
    }

    pub fn ints(&self, name: &str) -> Option<&'m [i64]> {
        Some(&self.attribute(name, Kind::Ints)?.ints)
    }

    /// Integers that must not be negative.
    pub fn counts(&self, name: &str) -> Option<Vec<usize>> {
        Some(
            self.ints(name)?
                .iter()
                .map(|&value| self.natural(name, value))
                .collect(),
        )
    }

    fn natural(&self, name: &str, value: i64) -> usize {
        usize::try_from(value).unwrap_or_else(|_| {
            self.fail(invalid!(
                "attribute {name:?} must not be negative, but holds {value}"
            ));
            0
        })
    }

    pub fn float(&self, name: &str) -> Option<f32> {
        Some(self.attribute(name, Kind::Float)?.f.unwrap_or_default())
    }

    /// A float, as terms take it.
    pub fn real(&self, name: &str, default: f32) -> f64 {
        self.float(name).unwrap_or(default).into()
    }

    pub fn floats(&self, name: &str) -> Option<&'m [f32]> {
        Some(&self.attribute(name, Kind::Floats)?.floats)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        Some(
            String::from_utf8_lossy(
                self.attribute(name, Kind::String)?
                    .s
                    .as_deref()
                    .unwrap_or_default(),
            )
            .into(),
        )
    }

    /// What a string attribute chooses; the first choice is the default.
    pub fn choice<T: Clone>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let Some(text) = self.text(name).filter(|text| !text.is_empty()) else {
            return Ok(choices[0].1.clone());
        };
        let chosen = choices.iter().find(|(choice, _)| *choice == text);
        chosen
            .map(|(_, value)| value.clone())
            .ok_or_else(|| unsupported!("{name} {text:?}"))
    }

    /// An element type; 0 stands for none.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.int(name)
            .filter(|&code| code != 0)
            .map(element_type)
            .transpose()
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Constant>> {
        let tensor = self
            .attribute(name, Kind::Tensor)
            .and_then(|attribute| attribute.t.as_deref());
        tensor
            .map(|tensor| self.frame.importer.constant(tensor))
            .transpose()
    }

    pub fn sparse_tensor(&self, name: &str) -> Result<Option<Constant>> {
        let tensor = self
            .attribute(name, Kind::SparseTensor)
            .and_then(|attribute| attribute.sparse_tensor.as_deref());
        tensor
            .map(|tensor| self.frame.importer.file.storage.sparse(tensor))
            .transpose()
    }

    pub fn texts(&self, name: &str) -> Option<Vec<String>> {
        Some(
            self.attribute(name, Kind::Strings)?
                .strings
                .iter()
                .map(|text| String::from_utf8_lossy(text).into())
                .collect(),
        )
    }

    pub fn declared_type(&self, name: &str) -> Result<Type> {
        declared(
            self.attribute(name, Kind::Type)
                .and_then(|attribute| attribute.tp.as_deref()),
            true,
        )
    }

    pub fn graph(&self, name: &str) -> Result<&'m GraphProto> {
        let graph = self
            .attribute(name, Kind::Graph)
            .and_then(|attribute| attribute.g.as_deref());
        graph.ok_or_else(|| invalid!("attribute {name:?} is missing"))
    }

    /// The values that the node's graphs read from around it.
    pub fn captured(&self) -> Vec<Term<'a>> {
        self.captures.values().flatten().copied().collect()
    }

    /// Lowers the graph of this attribute into `emitter`, where `capture` gives the values from
    /// around it.
    pub fn inline<'i>(
        &self,
        name: &str,
        emitter: &'i Emitter,
        arguments: &[Term<'i>],
        capture: &dyn Fn(Term<'a>) -> Term<'i>,
    ) -> Result<Vec<Term<'i>>> {
        let graph = self.graph(name)?;
        // A graph may be lowered many times, each of which walks all that is nested in it.
        emitter.spend(order::extent(graph))?;
        let mut scope = Scope::new(emitter);
        for name in order::captures(graph) {
            scope.bind(
                name,
                self.captures.get(name).copied().flatten().map(capture),
            );
        }
        scope.add_initializers(graph);
        let (given, taken) = (arguments.len(), graph.input.len());
        let is_complete = graph
            .input
            .get(given..)
            .is_some_and(|rest| rest.iter().all(|port| scope.is_initializer(&port.name)));
        ensure!(
            is_complete,
            "{name} takes {taken} inputs, but is given {given}"
        );
        graph
            .input
            .iter()
            .zip(arguments)
            .for_each(|(port, &argument)| scope.bind(&port.name, Some(argument)));
        scope.lower(self.frame, &graph.node)?;
        graph
            .output
            .iter()
            .map(|port| scope.required(self.frame.importer, &port.name))
            .collect()
    }
}
