use super::encode::{LARGEST_PROTOBUF, entry};
use crate::Metadata;
use crate::proto::ModelProto;

/// How to write a graph as a model.
#[derive(Clone, Debug)]
pub struct ExportOptions {
    pub(super) metadata: Metadata,
    properties: Vec<(String, String)>,
    pub(super) largest_file: u64,
}

impl Default for ExportOptions {
    fn default() -> Self {
        Self {
            metadata: Metadata::default(),
            properties: Vec::new(),
            largest_file: LARGEST_PROTOBUF,
        }
    }
}

impl ExportOptions {
    /// A model without metadata, in one file if it fits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps what the graph's source says of itself: its name, description, domain, version and
    /// properties, the versions of its custom operators' domains, and the rank of each output whose
    /// rank the graph does not know. The producer becomes Tindra.
    #[must_use]
    pub fn with_metadata(self, metadata: &Metadata) -> Self {
        Self {
            metadata: metadata.clone(),
            ..self
        }
    }

    /// Adds a free-form key and value, in place of any other with that key.
    #[must_use]
    pub fn with_property(mut self, key: &str, value: &str) -> Self {
        self.properties.push((key.to_owned(), value.to_owned()));
        self
    }

    /// The size above which [`Export::save`](crate::Export::save) puts the weights in a file of
    /// their own. The default is also the most: just under the 2 GiB that protobuf allows.
    #[must_use]
    pub fn with_largest_file(self, bytes: u64) -> Self {
        Self {
            largest_file: bytes.min(LARGEST_PROTOBUF),
            ..self
        }
    }

    /// The fields of a model that describe it.
    pub(super) fn header(&self) -> ModelProto {
        let added = self
            .properties
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()));
        let mut properties: Vec<_> = self.metadata.properties().chain(added).collect();
        // ONNX allows a key once, so the last one wins.
        let mut seen = std::collections::HashSet::new();
        properties.reverse();
        properties.retain(|(key, _)| seen.insert(*key));
        ModelProto {
            producer_name: "tindra".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            domain: self.metadata.domain().into(),
            model_version: self.metadata.version(),
            doc_string: self.metadata.description().into(),
            metadata_props: properties
                .into_iter()
                .rev()
                .map(|(key, value)| entry(key, value))
                .collect(),
            ..ModelProto::default()
        }
    }
}
