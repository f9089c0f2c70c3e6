//! Every ONNX operator that can be imported. Each module has a table, whose rows give an operator's
//! name, the attributes that it knows, and its lowering to the IR in every opset.
//!
//! A lowering gets the ONNX node as `n`. It binds the inputs to the names in the operator's schema
//! (in snake case), reads the attributes, and computes the outputs with the methods of [`Term`],
//! each of which adds nodes to the graph. A node is refused if it has an input or an attribute that
//! its lowering did not ask for, so nothing is ignored unless the row says so.

mod attention;
mod constants;
mod containers;
mod control;
mod einsum;
mod elementwise;
mod heads;
mod indexing;
mod legacy;
mod linear;
mod linear_attention;
mod losses;
mod microsoft;
mod ml;
mod norms;
mod patches;
mod private;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod sampling;
pub(crate) mod schema;
mod shapes;
mod signal;
pub(crate) mod spellings;
mod strings;
mod windows;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

pub(crate) use self::microsoft::DOMAIN as MICROSOFT;
pub(crate) use self::microsoft::group_query::cache_names as group_query_caches;
use self::schema::Schema;
use crate::error::Result;
use crate::import::{Node, Term};
use crate::proto::{AttributeProto, ML, NodeProto, PRIVATE, STANDARD};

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
    legacy::TABLE,
    linear::TABLE,
    losses::TABLE,
    microsoft::aliases::TABLE,
    microsoft::attention::TABLE,
    microsoft::channels_last::TABLE,
    microsoft::experts::TABLE,
    microsoft::fused::TABLE,
    microsoft::group_query::TABLE,
    microsoft::hybrid::TABLE,
    microsoft::lstm::TABLE,
    microsoft::nchwc::TABLE,
    microsoft::packed::TABLE,
    microsoft::quantized::TABLE,
    ml::encoders::TABLE,
    ml::linear::TABLE,
    ml::preprocessing::TABLE,
    ml::support_vectors::TABLE,
    ml::trees::TABLE,
    norms::TABLE,
    patches::TABLE,
    quantized::TABLE,
    random::TABLE,
    recurrent::TABLE,
    reductions::TABLE,
    sampling::TABLE,
    shapes::TABLE,
    signal::TABLE,
    strings::TABLE,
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
    if domain == PRIVATE
        && let Some(row) = private::TABLE.iter().find(|row| row.name == name)
    {
        return Some(row);
    }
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
    ignorable: &'static str,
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
        ignorable: "",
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
        ignorable: "",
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

    /// Names the attributes that the lowering need not read: hints, and those that have no meaning
    /// in some forms of the node.
    const fn ignoring(self, ignorable: &'static str) -> Self {
        Self { ignorable, ..self }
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
        let newest = match self.domain {
            STANDARD | microsoft::channels_last::NHWC => NEWEST_OPSET,
            ML => ml::NEWEST_OPSET,
            _ => 1,
        };
        self.oldest_opset..=newest
    }

    /// The attributes that it has in any version. A node with another is refused, unless that has
    /// its default value.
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
        let is_known = |attribute: &AttributeProto| {
            let name = attribute.name.as_str();
            self.attributes().any(|known| known == name)
                || (node.domain == PRIVATE && spellings::PRIVATE_ATTRIBUTES.contains(&name))
                || self.may_ignore(name, attribute, opset)
        };
        let unknown = node.attribute.iter().find(|each| !is_known(each))?;
        Some(format!(" with attribute {:?}", unknown.name))
    }

    /// Whether the node means the same without this attribute.
    pub(crate) fn may_ignore(&self, name: &str, value: &AttributeProto, opset: i64) -> bool {
        // Names with an underscore first are tools' own notes, and `consumed_inputs` was a hint
        // about memory.
        name.starts_with('_')
            || name == "consumed_inputs"
            || self.ignorable.split(' ').any(|other| other == name)
            || self
                .schema(opset)
                .is_some_and(|schema| schema.is_default(name, value))
    }

    pub(crate) fn schema(&self, opset: i64) -> Option<Schema> {
        Schema::find(self.domain, self.name, opset)
    }

    pub(crate) fn lower<'a>(&self, node: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
        let results = match self.lowering {
            Lowering::One(lower) => vec![lower(node)?],
            Lowering::Many(lower) => lower(node)?,
        };
        node.refuse_unread(self, results.len())?;
        Ok(results)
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
