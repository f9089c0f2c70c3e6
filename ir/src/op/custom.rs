//! Operators that users define.

use std::collections::BTreeMap;
use std::{fmt, sync::Arc};

use super::properties::Schema;
use crate::{Fact, Result, Tensor, Value};

/// The type rule and the computation of a user-defined operator. It may be called on several
/// threads at once.
pub trait CustomOperator: Send + Sync {
    /// What is known of the results, given what is known of the operands. Sizes may be symbolic,
    /// and a size that depends on data is [`Dim::UNKNOWN`](crate::Dim::UNKNOWN).
    fn infer(&self, attributes: &Attributes, operands: &[&Fact]) -> Result<Vec<Fact>>;

    /// Computes the results. Those that contradict [`Self::infer`] are refused.
    fn run(&self, attributes: &Attributes, operands: &[Value]) -> Result<Vec<Value>>;

    /// Whether it does more than compute its results from its operands, so that it may be neither
    /// removed, merged nor computed at load.
    fn has_effect(&self) -> bool {
        false
    }
}

/// A node's attributes, by name.
pub type Attributes = BTreeMap<String, Attribute>;

/// One setting of a user-defined operator's node.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// An integer.
    Int(i64),
    /// A float.
    Float(f32),
    /// Text, or other bytes.
    Bytes(Vec<u8>),
    /// A tensor.
    Tensor(Tensor),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of floats.
    Floats(Vec<f32>),
    /// A list of texts.
    BytesList(Vec<Vec<u8>>),
}

/// A user-defined operator with one node's attributes.
#[derive(Clone)]
pub struct Custom(Arc<Definition>);

struct Definition {
    domain: String,
    name: String,
    attributes: Attributes,
    operator: Arc<dyn CustomOperator>,
}

impl Custom {
    /// The operator that models call `name` in `domain`.
    pub fn new(
        domain: &str,
        name: &str,
        attributes: Attributes,
        operator: Arc<dyn CustomOperator>,
    ) -> Self {
        Self(Arc::new(Definition {
            domain: domain.to_owned(),
            name: name.to_owned(),
            attributes,
            operator,
        }))
    }

    /// The operator's domain.
    pub fn domain(&self) -> &str {
        &self.0.domain
    }

    /// The operator's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The node's attributes.
    pub fn attributes(&self) -> &Attributes {
        &self.0.attributes
    }

    /// The user's code.
    pub fn operator(&self) -> &dyn CustomOperator {
        &*self.0.operator
    }

    pub(super) fn schema(&self) -> Schema<'_> {
        Schema::new(self.name(), 0..=usize::MAX).taking_any_value()
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.operator, &other.0.operator)
            && self.domain() == other.domain()
            && self.name() == other.name()
            && self.attributes() == other.attributes()
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?}, {:?}, {:?}",
            self.domain(),
            self.name(),
            self.attributes()
        )
    }
}
