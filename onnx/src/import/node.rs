//! One ONNX node, as its lowering sees it. As with terms, a missing input or a mistyped attribute
//! fails the emitter, and what is returned in its place does not matter.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Deref;

use tindra_ir::op::MatMul;
use tindra_ir::{Constant, DType, Op, Tensor, Type};

use super::scope::{CallFrame, Scope};
use super::unread::Reads;
use super::{Emitter, Term, declared, order};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::file::{element_type, strings};
use crate::proto::{AttributeProto, GraphProto, Kind, NodeProto, ValueInfo};

/// `'m` is the life of the model, and `'a` that of the graph being built. A node dereferences to
/// its [`Emitter`], so that a lowering can write `n.concat(..)`.
pub struct Node<'m, 'a> {
    pub emitter: &'a Emitter,
    pub(super) frame: &'m CallFrame<'m>,
    pub proto: &'m NodeProto,
    /// The version of the node's domain.
    pub opset: i64,
    pub(super) inputs: Vec<Option<Term<'a>>>,
    pub(super) attributes: Vec<(&'m str, &'m AttributeProto)>,
    /// The values that the node's graphs read from around it.
    pub(super) captures: BTreeMap<&'m str, Option<Term<'a>>>,
    pub(super) reads: RefCell<Reads<'m>>,
}

impl<'a> Deref for Node<'_, 'a> {
    type Target = &'a Emitter;

    fn deref(&self) -> &&'a Emitter {
        &self.emitter
    }
}

impl<'m, 'a> Node<'m, 'a> {
    /// Adds the IR operator `op`, and passes this node's inputs to it as they are.
    pub fn pass(&self, op: Op) -> Result<Term<'a>> {
        Ok(self.apply(op, &self.inputs()))
    }

    /// The block size of the NCHWc layout, which `find` works out once, from the main graph.
    pub fn channel_block(&self, find: fn(&GraphProto) -> i64) -> i64 {
        let importer = self.frame.importer;
        let find = || find(importer.file.graph());
        *importer.channel_block.get_or_init(find)
    }

    /// A matrix product that [allows int8](MatMul::allows_int8) if the file does, unless the user
    /// has decided.
    pub fn product(&self, transpose_b: bool, file_allows_int8: bool) -> Op {
        let choice = self.frame.importer.options.int8_activations;
        let mut matmul = MatMul::default();
        matmul.transpose_b = transpose_b;
        matmul.allows_int8 = choice.unwrap_or(file_allows_int8);
        Op::MatMul(matmul)
    }

    /// Some of a constant's bytes under another type, which `make` makes once for all nodes. That
    /// lets a backend see that tied weights are the same.
    pub fn shared_view(
        &self,
        source: &Constant,
        (offset, dtype, shape): (usize, DType, &[usize]),
        make: impl FnOnce() -> Result<Constant>,
    ) -> Result<Constant> {
        let mut views = self.frame.importer.views.borrow_mut();
        let key = (source.identity(), offset, dtype, shape.to_vec());
        if let Some([_, view]) = views.get(&key) {
            return Ok(view.clone());
        }
        let view = make()?;
        views.insert(key, [source.clone(), view.clone()]);
        Ok(view)
    }

    /// The number of outputs, with those left out.
    pub fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    /// Whether the model uses the output at `index`, or any after it.
    pub fn uses_outputs_from(&self, index: usize) -> bool {
        (index..self.output_count()).any(|index| self.uses_output(index))
    }

    pub fn uses_output(&self, index: usize) -> bool {
        let name = self.proto.output.get(index);
        name.is_some_and(|name| !name.is_empty())
    }

    /// Whether the node has this attribute.
    pub fn has(&self, name: &str) -> bool {
        self.attributes.iter().any(|(other, _)| *other == name)
    }

    pub(super) fn attribute(&self, name: &str, kind: Kind) -> Option<&'m AttributeProto> {
        let (name, attribute) = self.attributes.iter().find(|(other, _)| *other == name)?;
        self.reads.borrow_mut().attributes.insert(name);
        if attribute.kind != kind as i32 {
            self.fail(invalid!("attribute {name:?} must be of type {kind:?}"));
        }
        Some(attribute)
    }

    /// An attribute that has no default: `n.required("axis", Node::int)`.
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

    /// Refuses the node if it sets this attribute, whose meaning the lowering lacks.
    pub fn refuse_flag(&self, name: &str) -> Result<()> {
        if self.flag(name, false) {
            return Err(unsupported!("attribute {name:?}"));
        }
        Ok(())
    }

    pub fn axis(&self, default: i64) -> i64 {
        self.int("axis").unwrap_or(default)
    }

    /// An integer that must not be negative.
    pub fn count(&self, name: &str) -> Option<usize> {
        Some(self.non_negative(name, self.int(name)?))
    }

    pub fn ints(&self, name: &str) -> Option<&'m [i64]> {
        Some(&self.attribute(name, Kind::Ints)?.ints)
    }

    /// Integers that must not be negative.
    pub fn counts(&self, name: &str) -> Option<Vec<usize>> {
        let values = self.ints(name)?.iter();
        Some(
            values
                .map(|&value| self.non_negative(name, value))
                .collect(),
        )
    }

    fn non_negative(&self, name: &str, value: i64) -> usize {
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

    /// A float attribute or its default, as the `f64` that arithmetic on terms takes.
    pub fn float_or(&self, name: &str, default: f32) -> f64 {
        self.float(name).unwrap_or(default).into()
    }

    pub fn floats(&self, name: &str) -> Option<&'m [f32]> {
        Some(&self.attribute(name, Kind::Floats)?.floats)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        let attribute = self.attribute(name, Kind::String)?;
        let bytes = attribute.s.as_deref().unwrap_or_default();
        Some(String::from_utf8_lossy(bytes).into())
    }

    /// What a string attribute chooses; the first choice is the default.
    pub fn choice<T: Clone>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let text = self.text(name).unwrap_or_default();
        if text.is_empty() {
            let (_, default) = &choices[0];
            return Ok(default.clone());
        }
        match choices.iter().find(|(spelling, _)| *spelling == text) {
            Some((_, value)) => Ok(value.clone()),
            None => Err(unsupported!("{name} {text:?}")),
        }
    }

    /// An element type; 0 stands for none.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        match self.int(name) {
            None | Some(0) => Ok(None),
            Some(code) => element_type(code).map(Some),
        }
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Constant>> {
        let attribute = self.attribute(name, Kind::Tensor);
        let Some(tensor) = attribute.and_then(|attribute| attribute.t.as_deref()) else {
            return Ok(None);
        };
        self.frame.importer.constant(tensor).map(Some)
    }

    pub fn sparse_tensor(&self, name: &str) -> Result<Option<Constant>> {
        let attribute = self.attribute(name, Kind::SparseTensor);
        let Some(tensor) = attribute.and_then(|attribute| attribute.sparse_tensor.as_deref())
        else {
            return Ok(None);
        };
        self.frame.importer.file.storage.sparse(tensor).map(Some)
    }

    pub fn texts(&self, name: &str) -> Option<Vec<String>> {
        let strings = self.attribute(name, Kind::Strings)?.strings.iter();
        Some(
            strings
                .map(|text| String::from_utf8_lossy(text).into())
                .collect(),
        )
    }

    /// A list of strings, as a vector.
    pub fn strings(&self, name: &str) -> Result<Option<Tensor>> {
        let listed = self
            .attribute(name, Kind::Strings)
            .map(|attribute| &attribute.strings);
        listed
            .map(|listed| strings(&[listed.len()], listed))
            .transpose()
    }

    /// A list of strings, as they are stored.
    pub fn words(&self, name: &str) -> Option<&'m [Vec<u8>]> {
        Some(&self.attribute(name, Kind::Strings)?.strings)
    }

    pub fn declared_type(&self, name: &str) -> Result<Type> {
        let attribute = self.attribute(name, Kind::Type);
        let ty = attribute.and_then(|attribute| attribute.tp.as_deref());
        declared(ty, true)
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
        // The graph can read values from around it, its initializers, and its arguments.
        let mut scope = Scope::new(emitter);
        for name in order::captures(graph) {
            let outer = self.captures.get(name).copied().flatten();
            scope.bind(name, outer.map(capture));
        }
        scope.add_initializers(graph);
        let given = arguments.len();
        let taken = graph.input.len();
        let has_default = |port: &ValueInfo| scope.is_initializer(&port.name);
        let is_complete = given <= taken && graph.input[given..].iter().all(has_default);
        ensure!(
            is_complete,
            "{name} takes {taken} inputs, but is given {given}"
        );
        for (port, &argument) in graph.input.iter().zip(arguments) {
            scope.bind(&port.name, Some(argument));
        }

        scope.lower(self.frame, &graph.node)?;
        graph
            .output
            .iter()
            .map(|port| scope.required(self.frame.importer, &port.name))
            .collect()
    }
}
