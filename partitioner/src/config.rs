//! The user's own cut, and its JSON form.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::error::unknown;
use crate::{Error, Result};

const VERSION: u64 = 1;
const MOST_LOGICAL_DEVICES: usize = 1 << 16;
const MOST_REPLICAS: usize = 4096;

const FILE_KEYS: &[&str] = &["version", "partitions"];
const PARTITION_KEYS: &[&str] = &[
    "name",
    "backend",
    "nodes",
    "logical_devices",
    "device",
    "replication",
];

/// Partitions, and the nodes that go to each.
///
/// ```
/// use tindra_partitioner::{Config, PartitionConfig};
///
/// let head = PartitionConfig::new("head");
/// let rest = PartitionConfig::new("rest").with_replication(2);
/// let built = Config::new([head, rest]);
/// let parsed = Config::from_json(
///     r#"{
///         "version": 1,
///         "partitions": [{"name": "head", "nodes": ["stem"]}, {"name": "rest", "replication": 2}]
///     }"#,
/// )?;
/// assert_eq!(parsed, built.with_node("stem", 0));
/// # Ok::<(), tindra_partitioner::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub(crate) partitions: Vec<PartitionConfig>,
    /// The name of each mapped node, with the index of its partition.
    pub(crate) nodes: Vec<(String, usize)>,
}

/// One partition of a [`Config`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionConfig {
    pub(crate) name: String,
    pub(crate) backend: Option<String>,
    pub(crate) logical_devices: Vec<usize>,
    pub(crate) device: Option<String>,
    pub(crate) replication: Option<usize>,
}

impl PartitionConfig {
    /// A partition on the first device's backend, with a logical device of its own if there is one
    /// to spare.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            backend: None,
            logical_devices: Vec::new(),
            device: None,
            replication: None,
        }
    }

    /// Names its backend.
    #[must_use]
    pub fn with_backend(self, name: &str) -> Self {
        Self {
            backend: Some(name.to_owned()),
            ..self
        }
    }

    /// Puts a copy on each of these logical devices.
    #[must_use]
    pub fn with_logical_devices(self, devices: impl IntoIterator<Item = usize>) -> Self {
        Self {
            logical_devices: devices.into_iter().collect(),
            ..self
        }
    }

    /// Names its physical device, whose backend is then the default.
    #[must_use]
    pub fn with_device(self, name: &str) -> Self {
        Self {
            device: Some(name.to_owned()),
            ..self
        }
    }

    /// Sets the instances on each of its devices.
    #[must_use]
    pub fn with_replication(self, replication: usize) -> Self {
        Self {
            replication: Some(replication),
            ..self
        }
    }
}

/// What every version of the partitions file has.
#[derive(Deserialize)]
#[serde(expecting = "an object with a version")]
struct VersionOnly {
    version: Option<u64>,
}

/// The partitions file. Unknown keys are gathered in `other`, so that the error can suggest a known
/// one.
#[derive(Deserialize)]
#[serde(expecting = "an object with a version and partitions")]
struct PartitionsFile {
    version: Option<u64>,
    #[serde(default)]
    partitions: Vec<PartitionEntry>,
    #[serde(flatten)]
    other: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object that describes a partition")]
struct PartitionEntry {
    name: Option<String>,
    backend: Option<String>,
    #[serde(default)]
    nodes: Vec<String>,
    #[serde(default)]
    logical_devices: Vec<usize>,
    device: Option<String>,
    replication: Option<usize>,
    #[serde(flatten)]
    other: BTreeMap<String, IgnoredAny>,
}

impl Config {
    /// These partitions, with no nodes yet. Nodes that stay unmapped go to the one partition that
    /// was given none.
    pub fn new(partitions: impl IntoIterator<Item = PartitionConfig>) -> Self {
        Self {
            partitions: partitions.into_iter().collect(),
            nodes: Vec::new(),
        }
    }

    /// Maps a node, by its name or an output's, to the partition at this index.
    #[must_use]
    pub fn with_node(mut self, name: &str, partition: usize) -> Self {
        self.nodes.push((name.to_owned(), partition));
        self
    }

    /// Reads a partitions file. An unknown key is an error that suggests the nearest.
    ///
    /// # Errors
    /// If it is malformed, has no version or an unknown one, has no partitions, repeats a name, or
    /// has a number out of range.
    pub fn from_json(text: &str) -> Result<Self> {
        // Some editors begin a file with a byte order mark.
        let text = text.trim_start_matches('\u{feff}');
        let malformed = |error: serde_json::Error| {
            Error::Settings(format!("the partitions file is malformed: {error}"))
        };
        // Another version may have other keys, so the version is looked at first.
        if let Ok(header) = serde_json::from_str::<VersionOnly>(text)
            && let Some(version) = header.version
            && version != VERSION
        {
            return Err(Error::Settings(format!(
                "the partitions file has version {version}, but only {VERSION} is known"
            )));
        }
        let file: PartitionsFile = serde_json::from_str(text).map_err(malformed)?;
        refuse_unknown_keys("the partitions file", &file.other, FILE_KEYS)?;
        if file.version.is_none() {
            return Err(Error::Settings(format!(
                "the partitions file has no version; add \"version\": {VERSION}"
            )));
        }
        let mut config = Self::new([]);
        for (index, entry) in file.partitions.into_iter().enumerate() {
            let place = format!("partitions[{index}]");
            refuse_unknown_keys(&place, &entry.other, PARTITION_KEYS)?;
            let Some(name) = entry.name else {
                return Err(Error::Settings(format!("{place} has no \"name\"")));
            };
            config.partitions.push(PartitionConfig {
                name,
                backend: entry.backend,
                logical_devices: entry.logical_devices,
                device: entry.device,
                replication: entry.replication,
            });
            for node in entry.nodes {
                config.nodes.push((node, index));
            }
        }
        config.check()?;
        Ok(config)
    }

    /// What can be checked without the graph or the devices.
    pub(crate) fn check(&self) -> Result<()> {
        if self.partitions.is_empty() {
            return Err(Error::Empty);
        }
        let mut names = HashSet::new();
        for partition in &self.partitions {
            let name = &partition.name;
            let refuse =
                |problem: &str| Err(Error::Settings(format!("partition {name:?} {problem}")));
            if !names.insert(name) {
                return refuse("is listed twice");
            }
            if let Some(count) = partition.replication
                && !(1..=MOST_REPLICAS).contains(&count)
            {
                return refuse(&format!(
                    "has replication {count}, but it must be from 1 to {MOST_REPLICAS}"
                ));
            }
            for &id in &partition.logical_devices {
                if id >= MOST_LOGICAL_DEVICES {
                    return refuse(&format!(
                        "has logical device {id}, but they must be below {MOST_LOGICAL_DEVICES}"
                    ));
                }
            }
        }
        let last = self.partitions.len() - 1;
        for (node, index) in &self.nodes {
            if *index > last {
                return Err(Error::Settings(format!(
                    "node {node:?} is mapped to partition {index}, but the partitions are \
                     numbered 0 to {last}"
                )));
            }
        }
        Ok(())
    }
}

/// Fails if there are `other` keys than the `known` ones, and suggests the nearest.
fn refuse_unknown_keys(
    place: &str,
    other: &BTreeMap<String, IgnoredAny>,
    known: &[&str],
) -> Result<()> {
    if let Some(key) = other.keys().next() {
        let problem = unknown("key", key, known.iter().copied());
        return Err(Error::Settings(format!("{place}: {problem}")));
    }
    Ok(())
}
