//! A node's inputs, bound to the names that the operator's schema gives them.

use super::{Emitter, Node, Term};
use crate::error::invalid;

/// One position in a node's list of inputs, which the node may have left empty.
#[derive(Clone, Copy)]
pub struct InputSlot<'a> {
    emitter: &'a Emitter,
    index: usize,
    value: Option<Term<'a>>,
}

impl<'a> InputSlot<'a> {
    /// The input. If it is missing, the import fails.
    pub fn required(self) -> Term<'a> {
        let missing = || invalid!("input {} is missing", self.index);
        self.value.unwrap_or_else(|| self.emitter.fail(missing()))
    }

    pub fn optional(self) -> Option<Term<'a>> {
        self.value
    }

    /// The input, unless it is missing or an empty list, which exporters write to mean the same.
    pub fn non_empty(self) -> Option<Term<'a>> {
        self.value.filter(|list| !list.is_empty_list())
    }

    pub fn is_given(self) -> bool {
        self.value.is_some()
    }
}

impl<'a> Node<'_, 'a> {
    /// The first `N` inputs, all of which must be given: `let [a, b] = n.required_inputs();`.
    pub fn required_inputs<const N: usize>(&self) -> [Term<'a>; N] {
        self.input_slots().map(InputSlot::required)
    }

    /// `R` inputs that must be given, and the `O` optional ones that follow them:
    /// `let ([a, b], [c]) = n.required_and_optional();`.
    pub fn required_and_optional<const R: usize, const O: usize>(
        &self,
    ) -> ([Term<'a>; R], [Option<Term<'a>>; O]) {
        let optional = self.input_slots_from(R).map(InputSlot::optional);
        (self.required_inputs(), optional)
    }

    /// The first `N` inputs, for an operator that mixes required and optional ones, or in which one
    /// input calls for another.
    pub fn input_slots<const N: usize>(&self) -> [InputSlot<'a>; N] {
        self.input_slots_from(0)
    }

    /// `N` consecutive inputs, starting at index `first`.
    pub fn input_slots_from<const N: usize>(&self, first: usize) -> [InputSlot<'a>; N] {
        std::array::from_fn(|offset| self.slot(first + offset))
    }

    /// The first input, for an operator that needs no other.
    pub fn first_input(&self) -> Term<'a> {
        self.slot(0).required()
    }

    /// The inputs up to the last that is present, of which none may be missing.
    pub fn inputs(&self) -> Vec<Term<'a>> {
        self.inputs_from(0)
    }

    /// A variadic list of inputs that starts at index `first`. None of them may be missing.
    pub fn inputs_from(&self, first: usize) -> Vec<Term<'a>> {
        (first..self.input_count())
            .map(|index| self.slot(index).required())
            .collect()
    }

    /// The number of inputs up to the last that is present.
    pub fn input_count(&self) -> usize {
        let last = self.inputs.iter().rposition(Option::is_some);
        last.map_or(0, |last| last + 1)
    }

    /// A list of integers that older opsets give as the attribute `name`, and newer ones as an
    /// input.
    pub fn input_or_ints(&self, input: InputSlot<'a>, name: &str) -> Option<Term<'a>> {
        input
            .optional()
            .or_else(|| Some(self.vector(self.ints(name)?)))
    }

    pub(super) fn slot(&self, index: usize) -> InputSlot<'a> {
        self.reads.borrow_mut().inputs.insert(index);
        InputSlot {
            emitter: self.emitter,
            index,
            value: self.inputs.get(index).copied().flatten(),
        }
    }
}
