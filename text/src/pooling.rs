//! From a vector for each token to one for the text.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// How the vectors of a text's tokens become one. It parses from sentence-transformers' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// `cls`: the first token's.
    Cls,
    /// `max`: the greatest of each element.
    Max,
    /// `mean`: their mean.
    Mean,
    /// `mean_sqrt_len_tokens`: their sum over the root of their number.
    MeanSqrtLength,
    /// `weightedmean`: their mean, each weighted by its position.
    WeightedMean,
    /// `lasttoken`: the last token's.
    LastToken,
}

impl Pooling {
    /// Each with its name and its flag, in the order in which several flags' results are joined.
    pub(crate) const ALL: [(Self, &str, &str); 6] = [
        (Self::Cls, "cls", "cls_token"),
        (Self::Max, "max", "max_tokens"),
        (Self::Mean, "mean", "mean_tokens"),
        (
            Self::MeanSqrtLength,
            "mean_sqrt_len_tokens",
            "mean_sqrt_len_tokens",
        ),
        (Self::WeightedMean, "weightedmean", "weightedmean_tokens"),
        (Self::LastToken, "lasttoken", "lasttoken"),
    ];

    /// Pools the rows of `tokens`, each `width` long, but for the first `skipped`. At least one
    /// must be left.
    pub(crate) fn apply(self, tokens: &[f32], width: usize, skipped: usize) -> Vec<f32> {
        let rows = || tokens.chunks_exact(width).enumerate().skip(skipped);
        let count = rows().len() as f32;
        let weighted_sum = |weight: &dyn Fn(usize) -> f32| {
            let mut sums = vec![0.0; width];
            for (position, row) in rows() {
                let weight = weight(position);
                for (sum, element) in sums.iter_mut().zip(row) {
                    *sum += weight * element;
                }
            }
            sums
        };
        match self {
            Self::Cls => tokens[skipped * width..][..width].to_vec(),
            Self::LastToken => tokens[tokens.len() - width..].to_vec(),
            Self::Mean => weighted_sum(&|_| 1.0 / count),
            Self::MeanSqrtLength => weighted_sum(&|_| 1.0 / count.sqrt()),
            Self::WeightedMean => {
                let total: f32 = rows().map(|(position, _)| position as f32 + 1.0).sum();
                weighted_sum(&|position| (position as f32 + 1.0) / total)
            }
            Self::Max => {
                let mut greatest = vec![f32::NEG_INFINITY; width];
                for (_, row) in rows() {
                    for (best, &element) in greatest.iter_mut().zip(row) {
                        if element > *best || element.is_nan() {
                            *best = element;
                        }
                    }
                }
                greatest
            }
        }
    }
}

impl FromStr for Pooling {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // TEI and others write `last-token` or `last_token`.
        let letters = |name: &str| name.to_ascii_lowercase().replace(['-', '_'], "");
        let mut all = Self::ALL.iter();
        let found = all.find(|(_, name, _)| letters(name) == letters(text));
        found.map(|&(pooling, ..)| pooling).ok_or_else(|| {
            let names = Self::ALL.map(|(_, name, _)| name).join(", ");
            Error::Input(format!("{text:?} is no pooling; there are {names}"))
        })
    }
}

impl fmt::Display for Pooling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let found = Self::ALL.iter().find(|(pooling, ..)| pooling == self);
        f.write_str(found.map_or("", |(_, name, _)| name))
    }
}

/// Scales a vector to length 1. One of zeros stays as it is.
pub(crate) fn normalize(vector: &mut [f32]) {
    let squares: f64 = vector.iter().map(|&x| f64::from(x).powi(2)).sum();
    let length = squares.sqrt().max(1e-12);
    for element in vector {
        *element = (f64::from(*element) / length) as f32;
    }
}
