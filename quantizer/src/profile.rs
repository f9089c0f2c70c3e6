//! The statistics of all a graph's tensors, and the JSON that they are saved as.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::statistics::{ALLOWED_BINS, Seen};
use crate::{Error, Result, Statistics};

const VERSION: u64 = 1;

/// What one graph's float tensors held on some samples. It serves any
/// [`QuantizeOptions`](crate::QuantizeOptions).
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// The hash of the graph.
    pub(crate) graph: String,
    pub(crate) samples: u64,
    pub(crate) bins: usize,
    pub(crate) tensors: BTreeMap<String, Statistics>,
}

/// The JSON form of a profile.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Saved<'a> {
    version: u64,
    graph: Cow<'a, str>,
    samples: u64,
    bins: usize,
    tensors: BTreeMap<Cow<'a, str>, Cow<'a, Seen>>,
}

/// What every version of that form has.
#[derive(Deserialize)]
struct AnyVersion {
    version: u64,
}

impl Profile {
    /// The number of samples that it was taken on.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// The statistics of the tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&Statistics> {
        self.tensors.get(name)
    }

    /// Every tensor's name and statistics.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Statistics)> {
        self.tensors
            .iter()
            .map(|(name, statistics)| (name.as_str(), statistics))
    }

    /// Adds another profile of the same graph. The result equals a profile taken on the samples of
    /// both.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        other.expect_graph(&self.graph)?;
        if self.bins != other.bins {
            return Err(Error::Profile(format!(
                "profiles of {} and {} bins cannot be merged",
                self.bins, other.bins
            )));
        }
        self.samples = self.samples.saturating_add(other.samples);
        for (name, statistics) in &other.tensors {
            self.tensors
                .entry(name.clone())
                .or_insert_with(|| Statistics::with_bins(other.bins))
                .merge(statistics);
        }
        Ok(())
    }

    pub(crate) fn expect_graph(&self, hash: &str) -> Result<()> {
        if self.graph != hash {
            return Err(Error::WrongGraph {
                expected: hash.to_owned(),
                found: self.graph.clone(),
            });
        }
        Ok(())
    }

    /// The profile as JSON, with a version and the graph's hash.
    pub fn to_json(&self) -> String {
        let tensors = self
            .tensors()
            .map(|(name, statistics)| (name.into(), Cow::Borrowed(statistics.seen())));
        let saved = Saved {
            version: VERSION,
            graph: Cow::Borrowed(&self.graph),
            samples: self.samples,
            bins: self.bins,
            tensors: tensors.collect(),
        };
        serde_json::to_string(&saved).expect("names are strings and numbers are finite")
    }

    /// Reads what [`Self::to_json`] wrote.
    pub fn from_json(json: &str) -> Result<Self> {
        let damaged = |problem: &dyn std::fmt::Display| {
            Error::Profile(format!("it is not a whole profile: {problem}"))
        };
        // Another version may have other keys, so the version is looked at first.
        let AnyVersion { version } = serde_json::from_str(json).map_err(|error| damaged(&error))?;
        if version != VERSION {
            return Err(Error::Profile(format!(
                "the profile is of version {version}, and only {VERSION} is known"
            )));
        }
        let saved: Saved<'_> = serde_json::from_str(json).map_err(|error| damaged(&error))?;
        let bins = saved.bins;
        if !ALLOWED_BINS.contains(&bins) {
            return Err(damaged(&format_args!("it has {bins} bins")));
        }
        let mut tensors = BTreeMap::new();
        for (name, seen) in saved.tensors {
            let Some(statistics) = Statistics::restore(seen.into_owned(), bins) else {
                return Err(damaged(&format_args!(
                    "the histogram of {name:?} does not fit its range"
                )));
            };
            tensors.insert(name.into_owned(), statistics);
        }
        Ok(Self {
            graph: saved.graph.into_owned(),
            samples: saved.samples,
            bins,
            tensors,
        })
    }
}
