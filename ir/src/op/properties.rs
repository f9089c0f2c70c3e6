//! What can be asked of any operator. The answers come from the file of its family.

use std::ops::RangeInclusive;

use super::{Body, Op};
use crate::Fact;
use crate::error::{Result, ensure};

/// What holds of an operator whatever its operands are.
pub(super) struct Schema<'a> {
    name: &'a str,
    /// How many operands it takes.
    arity: RangeInclusive<usize>,
    has_effect: bool,
    only_reshapes: bool,
    takes_only_tensors: bool,
}

impl<'a> Schema<'a> {
    /// An operator that takes only tensors, and does nothing but compute its results.
    pub const fn new(name: &'a str, arity: RangeInclusive<usize>) -> Self {
        Self {
            name,
            arity,
            has_effect: false,
            only_reshapes: false,
            takes_only_tensors: true,
        }
    }

    /// Sets [`Op::has_effect`].
    pub const fn with_effect(mut self) -> Self {
        self.has_effect = true;
        self
    }

    /// Sets [`Op::only_reshapes`].
    pub const fn only_reshaping(mut self) -> Self {
        self.only_reshapes = true;
        self
    }

    /// Lets operands be sequences and optionals too.
    pub const fn taking_any_value(mut self) -> Self {
        self.takes_only_tensors = false;
        self
    }
}

impl Op {
    /// The operator's name, which for element-wise ones is the function's.
    pub fn name(&self) -> &str {
        self.family().schema().name
    }

    /// What is known of the results, or why the operands do not suit this operator.
    ///
    /// This is the operator's *type rule*. It refuses what can never be right and accepts what may
    /// be, so whoever runs a graph with symbolic sizes still has to check them. Given concrete
    /// operands, the rule is that check.
    pub fn infer(&self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        let family = self.family();
        let schema = family.schema();
        ensure!(
            schema.arity.contains(&operands.len()),
            "{} cannot take {} operands",
            schema.name,
            operands.len()
        );
        if schema.takes_only_tensors {
            for operand in operands {
                operand.ty().tensor()?;
            }
        }
        self.check_strings(operands.iter().copied())?;
        let results = family.infer(operands)?;
        self.check_strings(&results)?;
        Ok(results)
    }

    /// Whether running the node matters beyond its results, so that it may be neither removed,
    /// merged nor folded.
    pub fn has_effect(&self) -> bool {
        if let Self::Custom(custom) = self {
            return custom.operator().has_effect();
        }
        self.family().schema().has_effect || self.bodies().iter().any(|body| body.has_effect())
    }

    /// Whether the result is the first operand's elements, in the same order.
    pub fn only_reshapes(&self) -> bool {
        self.family().schema().only_reshapes
    }

    /// Whether no operand may be a sequence or an optional.
    pub fn takes_only_tensors(&self) -> bool {
        self.family().schema().takes_only_tensors
    }

    /// The graphs nested in this operator.
    pub fn bodies(&self) -> Vec<&Body> {
        match self {
            Self::If { then, otherwise } => vec![then, otherwise],
            Self::Loop { body, .. } => vec![body],
            _ => Vec::new(),
        }
    }

    /// The graphs nested in this operator, for replacing.
    pub fn bodies_mut(&mut self) -> Vec<&mut Body> {
        match self {
            Self::If { then, otherwise } => vec![then, otherwise],
            Self::Loop { body, .. } => vec![body],
            _ => Vec::new(),
        }
    }
}
