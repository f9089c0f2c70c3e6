use std::collections::BTreeSet;

use crate::{Method, Scheme};

/// How to quantize. The default is asymmetric activations, a scale for each channel of the weights,
/// and the calibration that does best on the samples.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct QuantizeOptions {
    pub(crate) scheme: Scheme,
    pub(crate) method: Option<Method>,
    pub(crate) is_per_tensor: bool,
    pub(crate) reduces_range: bool,
    pub(crate) keeps_biases: bool,
    pub(crate) excluded_kinds: BTreeSet<String>,
    pub(crate) excluded_nodes: BTreeSet<String>,
    pub(crate) max_error: Option<f64>,
}

impl QuantizeOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// How ranges are laid over the integers.
    pub fn with_scheme(self, scheme: Scheme) -> Self {
        Self { scheme, ..self }
    }

    /// How ranges are chosen. Without this each method is tried on the samples, or with no samples
    /// it is min-max.
    pub fn with_method(self, method: Method) -> Self {
        Self {
            method: Some(method),
            ..self
        }
    }

    /// Whether weights have a scale for each output channel, or only one.
    pub fn with_per_channel(self, per_channel: bool) -> Self {
        Self {
            is_per_tensor: !per_channel,
            ..self
        }
    }

    /// Whether weights stay within ±64, for engines whose kernels
    /// add pairs of products in 16 bits. The default is no.
    pub fn with_reduced_range(self, reduces_range: bool) -> Self {
        Self {
            reduces_range,
            ..self
        }
    }

    /// Whether biases may be shifted to cancel the mean error of their layers on the samples. The
    /// default is yes.
    pub fn with_bias_correction(self, correct_biases: bool) -> Self {
        Self {
            keeps_biases: !correct_biases,
            ..self
        }
    }

    /// Keeps all operators of this kind in float, such as `Conv` or `Add`.
    pub fn with_excluded_kind(mut self, kind: &str) -> Self {
        self.excluded_kinds.insert(kind.to_owned());
        self
    }

    /// Keeps in float the node that has this name, or whose result has. An `If` or a `Loop` takes
    /// its bodies with it.
    pub fn with_excluded_node(mut self, name: &str) -> Self {
        self.excluded_nodes.insert(name.to_owned());
        self
    }

    /// The kinds that [`Self::with_excluded_kind`] was given.
    pub fn excluded_kinds(&self) -> impl Iterator<Item = &str> {
        self.excluded_kinds.iter().map(String::as_str)
    }

    /// Keeps the most harmful layers in float until each output's relative L2 error on the samples
    /// is at most this.
    pub fn with_max_error(self, max_error: f64) -> Self {
        Self {
            max_error: Some(max_error),
            ..self
        }
    }
}
