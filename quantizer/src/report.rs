use std::fmt;

use crate::Method;

/// What quantizing did and what it cost.
///
/// An error is relative L2: the norm of the differences from the float result over the norm of that
/// result, with all samples taken together. It is infinite if shapes differ, or if a number that is
/// not finite differs.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub(crate) method: Method,
    pub(crate) outputs: Vec<(String, f64)>,
    pub(crate) layers: Vec<LayerReport>,
}

impl Report {
    /// How ranges were chosen.
    pub fn method(&self) -> Method {
        self.method
    }

    /// Each output's name and its error on the samples. Without samples there are none.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, f64)> {
        self.outputs
            .iter()
            .map(|(name, error)| (name.as_str(), *error))
    }

    /// Every convolution, matrix product and embedding that has float weights, those that lose most
    /// first.
    pub fn layers(&self) -> &[LayerReport] {
        &self.layers
    }
}

/// What became of one layer.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerReport {
    pub(crate) name: String,
    pub(crate) kind: String,
    pub(crate) outcome: Outcome,
    pub(crate) error: Option<f64>,
}

impl LayerReport {
    /// The node's name, or else its result's.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The operator's name.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// How much of it is int8.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// The error of its own result when it alone is quantized, if that was measured.
    pub fn error(&self) -> Option<f64> {
        self.error
    }
}

/// How much of a layer is int8, and why not more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Outcome {
    /// Its weights and its input.
    Int8,
    /// Its weights. It is of a kind that is not computed in integers, or no one scale serves its
    /// input.
    WeightsOnly,
    /// Nothing, to keep within
    /// [`QuantizeOptions::with_max_error`](crate::QuantizeOptions::with_max_error).
    Harmful,
    /// Nothing, because it is excluded.
    Excluded,
    /// Nothing, because it does not compute in `f32`, or its weights are not finite or hold a mask.
    Unsuitable,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Int8 => "int8",
            Self::WeightsOnly => "int8 weights on float input",
            Self::Harmful => "float, to limit the error",
            Self::Excluded => "float, excluded",
            Self::Unsuitable => "float, unsuitable (not f32, or not finite)",
        })
    }
}
