//! Every ONNX operator that can be imported. Each module has a table, whose rows give an operator's
//! name, the attributes that it knows, and its lowering to the IR in every opset.
//!
//! A lowering gets the ONNX node as `n`. It binds the inputs to the names in the operator's schema
//! (in snake case), reads the attributes, and computes the outputs with the methods of [`Term`],
//! each of which adds nodes to the graph.

mod attention;
mod constants;
mod containers;
mod control;
mod einsum;
mod elementwise;
mod heads;
mod indexing;
mod linear;
mod losses;
mod microsoft;
mod norms;
mod patches;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod sampling;
mod shapes;
mod signal;
pub(crate) mod spellings;
mod windows;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use crate::error::Result;
use crate::import::{Node, Term};
use crate::proto::{NodeProto, PRIVATE, STANDARD};

/// The newest version of the standard operator set. A newer one may change what an operator means,
/// and is refused.
pub(crate) const NEWEST_OPSET: i64 = 29;

const TABLES: &[&[Operator]] = &[
    attention::TABLE,
    constants::TABLE,
    containers::TABLE,
    control::TABLE,
    elementwise::TABLE,
    indexing::TABLE,
    linear::TABLE,
    losses::TABLE,
    microsoft::attention::TABLE,
    microsoft::fused::TABLE,
    microsoft::quantized::TABLE,
    norms::TABLE,
    patches::TABLE,
    quantized::TABLE,
    random::TABLE,
    recurrent::TABLE,
    reductions::TABLE,
    sampling::TABLE,
    shapes::TABLE,
    signal::TABLE,
    windows::TABLE,
];

static BY_NAME: LazyLock<BTreeMap<(&str, &str), &Operator>> = LazyLock::new(|| {
    TABLES
        .iter()
        .copied()
        .flatten()
        .map(|row| ((row.domain, row.name), row))
        .collect()
});

/// Every operator that can be imported, by domain and then by name.
pub fn operators() -> impl Iterator<Item = &'static Operator> {
    BY_NAME.values().copied()
}

pub(crate) fn find(domain: &str, name: &str) -> Option<&'static Operator> {
    // The private domain extends the standard operators, and so shares their rows.
    let domain = if domain == PRIVATE { STANDARD } else { domain };
    // The annotation shortens the keys' lifetime to that of the arguments.
    let by_name: &BTreeMap<(&str, &str), &'static Operator> = &BY_NAME;
    by_name.get(&(domain, name)).copied()
}

type LowerOne = for<'a> fn(&Node<'_, 'a>) -> Result<Term<'a>>;
type LowerMany = for<'a> fn(&Node<'_, 'a>) -> Result<Vec<Term<'a>>>;

enum Lowering {
    One(LowerOne),
    Many(LowerMany),
}

/// An ONNX operator that can be imported.
pub struct Operator {
    domain: &'static str,
    name: &'static str,
    oldest_opset: i64,
    attributes: &'static str,
    caveat: &'static str,
    lowering: Lowering,
}

/// A standard operator with one output.
const fn one(name: &'static str, attributes: &'static str, lower: LowerOne) -> Operator {
    Operator {
        domain: STANDARD,
        name,
        oldest_opset: 1,
        attributes,
        caveat: "",
        lowering: Lowering::One(lower),
    }
}

/// A standard operator with any number of outputs.
const fn many(name: &'static str, attributes: &'static str, lower: LowerMany) -> Operator {
    Operator {
        domain: STANDARD,
        name,
        oldest_opset: 1,
        attributes,
        caveat: "",
        lowering: Lowering::Many(lower),
    }
}

impl Operator {
    /// Refuses older opsets, in which the operator had another form.
    const fn since(self, oldest_opset: i64) -> Self {
        Self {
            oldest_opset,
            ..self
        }
    }

    /// Moves the operator to another domain than the standard one.
    const fn of(self, domain: &'static str) -> Self {
        Self { domain, ..self }
    }

    /// Notes what is refused or done differently, for the list of supported operators.
    const fn but(self, caveat: &'static str) -> Self {
        Self { caveat, ..self }
    }

    /// The domain; the standard one is `ai.onnx`.
    pub fn domain(&self) -> &'static str {
        self.domain
    }

    /// The name that nodes give as their `op_type`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The versions of its domain in which it is accepted.
    pub fn opsets(&self) -> RangeInclusive<i64> {
        let newest = if self.domain == STANDARD {
            NEWEST_OPSET
        } else {
            1
        };
        self.oldest_opset..=newest
    }

    /// The attributes that it has in any version. A node with another is refused.
    pub fn attributes(&self) -> impl Iterator<Item = &'static str> {
        self.attributes.split_ascii_whitespace()
    }

    /// What is refused or done differently, if anything.
    pub fn caveat(&self) -> Option<&'static str> {
        Some(self.caveat).filter(|caveat| !caveat.is_empty())
    }

    /// Why a node cannot be lowered, as words to follow the operator's name.
    pub(crate) fn objection(&self, node: &NodeProto, opset: i64) -> Option<String> {
        if !self.opsets().contains(&opset) {
            return Some(format!(
                " in opset {opset}, which is outside {} to {}",
                self.oldest_opset,
                self.opsets().end()
            ));
        }
        // Names with an underscore first are tools' own notes, and `consumed_inputs` was a hint
        // about memory.
        let is_known = |name: &str| {
            name.starts_with('_')
                || name == "consumed_inputs"
                || self.attributes().any(|known| known == name)
        };
        let is_private =
            |name: &str| node.domain == PRIVATE && spellings::PRIVATE_ATTRIBUTES.contains(&name);
        let unknown = node
            .attribute
            .iter()
            .find(|attribute| !is_known(&attribute.name) && !is_private(&attribute.name))?;
        Some(format!(" with attribute {:?}", unknown.name))
    }

    pub(crate) fn lower<'a>(&self, node: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
        match self.lowering {
            Lowering::One(lower) => Ok(vec![lower(node)?]),
            Lowering::Many(lower) => lower(node),
        }
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.domain, self.name)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_operator_has_two_rows() {
        let rows: usize = super::TABLES.iter().map(|table| table.len()).sum();
        assert_eq!(super::BY_NAME.len(), rows);
    }
}
