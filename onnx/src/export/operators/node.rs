//! One node of the IR, as its spelling sees it. The IR takes indices in either width and single
//! numbers in any rank, and ONNX often only one of them, so operands are asked for in the form that
//! is wanted.

use std::ops::Deref;

use tindra_ir::{DType, Dim, Fact, NodeId, ValueId};

use crate::export::draft::Draft;
use crate::export::scope::{Scope, identity};
use crate::export::writer::{Wire, Writer};

/// The node that is being written. It dereferences to the [`Writer`], which makes ONNX nodes.
///
/// Methods take an operand by its position, which a spelling names with [`Self::positions`]. A
/// constant operand is written to the model only once a method gives a [`Wire`] for it.
pub struct IrNode<'a> {
    pub scope: &'a Scope<'a>,
    pub id: NodeId,
}

impl<'a> Deref for IrNode<'a> {
    type Target = &'a Writer;

    fn deref(&self) -> &&'a Writer {
        &self.scope.writer
    }
}

impl<'a> IrNode<'a> {
    /// `[0, 1, ...]`, to be bound to the operands' names: `let [x, axes] = n.positions();`.
    pub fn positions<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|index| index)
    }

    /// The first `N` operands, as they are.
    pub fn wires<const N: usize>(&self) -> [Wire; N] {
        std::array::from_fn(|index| self.operand(index))
    }

    pub fn values(&self) -> &'a [ValueId] {
        self.scope.graph.operands(self.id)
    }

    pub fn has(&self, index: usize) -> bool {
        index < self.values().len()
    }

    pub fn fact(&self, index: usize) -> &'a Fact {
        self.scope.graph.fact(self.values()[index])
    }

    /// The operand's elements, if it is there and they are known.
    pub fn known_ints(&self, index: usize) -> Option<Vec<i64>> {
        if self.has(index) {
            self.fact(index).ints()
        } else {
            None
        }
    }

    /// Whether the operand is sure to have one element.
    pub fn is_single(&self, index: usize) -> bool {
        self.fact(index)
            .shape()
            .is_some_and(|shape| shape.iter().all(|size| size.is(1)))
    }

    pub fn operand(&self, index: usize) -> Wire {
        self.scope.wire(self.values()[index])
    }

    pub fn operands(&self) -> Vec<Wire> {
        self.values()
            .iter()
            .map(|&value| self.scope.wire(value))
            .collect()
    }

    /// The operand under a shape without a 0. A constant stays one.
    pub fn reshaped(&self, index: usize, shape: &[usize]) -> Wire {
        if let Some(own) = self.fact(index).shape()
            && own
                .iter()
                .map(Dim::size)
                .eq(shape.iter().copied().map(Some))
        {
            return self.operand(index);
        }
        if let Some(constant) = self.scope.graph.constant(self.values()[index])
            && let Ok(reshaped) = constant.reshape(shape)
        {
            return self.constant(&reshaped, || self.fresh_wire("constant", reshaped.dtype()));
        }
        let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        self.apply("Reshape", &[self.operand(index), self.ints(&shape)])
    }

    pub fn scalar(&self, index: usize) -> Wire {
        self.reshaped(index, &[])
    }

    /// The operand as `i64`.
    pub fn indices(&self, index: usize) -> Wire {
        self.cast(self.operand(index), DType::I64)
    }

    /// The operand as an `i64` vector.
    pub fn list(&self, index: usize) -> Wire {
        let fact = self.fact(index);
        match (fact.dtype(), fact.rank(), fact.ints()) {
            (DType::I64, Some(1), _) | (_, Some(1), None) => self.indices(index),
            (_, _, Some(known)) => self.ints(&known),
            _ => self.apply("Reshape", &[self.indices(index), self.ints(&[-1])]),
        }
    }

    /// The operator that takes this node's operands as they are.
    pub fn pass(&self, op_type: &str) -> Draft<'a> {
        self.node(op_type, &self.operands())
    }

    /// The operator that takes a tensor, and then the other operands as lists.
    pub fn with_lists(&self, op_type: &str) -> Draft<'a> {
        self.node(op_type, &[self.operand(0)])
            .inputs((1..self.values().len()).map(|index| Some(self.list(index))))
    }

    /// The first operand itself.
    pub fn identity(&self) -> Draft<'a> {
        identity(self.scope.writer, self.operand(0), self.fact(0).ty())
    }
}
