//! Operators on strings. None depends on the machine's locale.

use super::checks::tensor_type;
use super::elementwise::common_shape;
use super::properties::Schema;
use super::{BinaryOp, Op, Pattern, SequenceOp};
use crate::error::{Result, ensure};
use crate::{DType, Dim, Fact};

/// An operator whose operands are tensors of strings.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum TextOp {
    /// `(a, b)`: each string of `a` followed by that of `b`, with broadcasting.
    Concat,
    /// `(x)`: each character in lower case.
    Lowercase,
    /// `(x)`: each character in upper case, unless that takes several, as for `ß`.
    Uppercase,
    /// `(x)`: whether each string matches as a whole.
    Matches(Pattern),
    /// `(x)`: gives the parts of each string along a new last axis, padded with empty ones, and
    /// their numbers as `i64`. An empty string has none.
    Split {
        /// What lies between parts. If it is empty, any run of white space does.
        delimiter: String,
        /// The most cuts in one string.
        max_splits: usize,
    },
    /// `(x)`: the tokens of each string, along a new last axis.
    Tokenize(Tokenizer),
}

/// How [`TextOp::Tokenize`] finds tokens.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tokenizer {
    /// What a token is.
    pub rule: TokenRule,
    /// Tokens of fewer characters are dropped.
    pub shortest: usize,
    /// Whether U+0002 comes before each string's tokens, and U+0003 after them.
    pub marks_ends: bool,
    /// What fills up the rows that have fewer tokens than others.
    pub padding: String,
}

/// What a [`Tokenizer`] takes for a token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum TokenRule {
    /// Each character.
    Characters,
    /// Each match.
    Matching(Pattern),
    /// What is left after cutting out the matches of each pattern in turn.
    Between(Vec<Pattern>),
}

impl Tokenizer {
    /// It keeps all tokens, and pads with empty strings.
    pub fn new(rule: TokenRule) -> Self {
        Self {
            rule,
            shortest: 1,
            marks_ends: false,
            padding: String::new(),
        }
    }
}

impl TextOp {
    pub(super) fn schema(&self) -> Schema<'static> {
        match self {
            Self::Concat => Schema::new("StringConcat", 2..=2),
            Self::Lowercase => Schema::new("Lowercase", 1..=1),
            Self::Uppercase => Schema::new("Uppercase", 1..=1),
            Self::Matches(_) => Schema::new("RegexFullMatch", 1..=1),
            Self::Split { .. } => Schema::new("StringSplit", 1..=1),
            Self::Tokenize(_) => Schema::new("Tokenize", 1..=1),
        }
    }

    pub(super) fn infer(&self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        for x in operands {
            ensure!(
                x.dtype() == DType::String,
                "expected strings, but got {}",
                x.ty()
            );
        }
        let shape = operands[0].shape();
        let each = |dtype| Fact::from(tensor_type(dtype, shape));
        let longer = shape.map(|shape| [shape, &[Dim::UNKNOWN]].concat());
        let parts = Fact::from(tensor_type(DType::String, longer));
        Ok(match self {
            Self::Concat => vec![tensor_type(DType::String, common_shape(operands)?).into()],
            Self::Lowercase | Self::Uppercase => vec![each(DType::String)],
            Self::Matches(_) => vec![each(DType::Bool)],
            Self::Split { .. } => vec![parts, each(DType::I64)],
            Self::Tokenize(_) => vec![parts],
        })
    }
}

impl Op {
    /// Refuses strings where numbers are needed. Most type rules take any element type.
    pub(super) fn check_strings<'a>(
        &self,
        values: impl IntoIterator<Item = &'a Fact>,
    ) -> Result<()> {
        let has_strings = values.into_iter().any(|x| x.dtype() == DType::String);
        ensure!(
            !has_strings || self.takes_strings(),
            "{} cannot work on strings",
            self.name()
        );
        Ok(())
    }

    fn takes_strings(&self) -> bool {
        match self {
            Self::Sequence(op) => {
                !matches!(op, SequenceOp::Split { .. } | SequenceOp::Concat { .. })
            }
            Self::ScatterElements { combine, .. } | Self::ScatterNd { combine } => {
                combine.is_none()
            }
            // What a loop stacks must have elements of one size.
            Self::Loop { body, carried } => {
                let mut stacked = body.signature().outputs().iter().skip(1 + carried);
                stacked.all(|port| port.ty().dtype() != DType::String)
            }
            Self::Constant(_)
            | Self::Identity
            | Self::Shape
            | Self::Where
            | Self::Cast(_)
            | Self::Binary(BinaryOp::Equal)
            | Self::Transpose(_)
            | Self::Expand
            | Self::Slice
            | Self::Concat { .. }
            | Self::Tile
            | Self::Pad(_)
            | Self::Gather { .. }
            | Self::GatherNd { .. }
            | Self::GatherElements { .. }
            | Self::Unique { .. }
            | Self::If { .. }
            | Self::Optional(_)
            | Self::Custom(_)
            | Self::Probe(_)
            | Self::Text(_)
            | Self::Feature(_)
            | Self::Map(_) => true,
            _ => self.only_reshapes(),
        }
    }
}
