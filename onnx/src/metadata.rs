use std::collections::BTreeMap;

use tindra_ir::Dim;

use crate::import::declared_size;
use crate::proto::{ModelProto, ValueInfo, standard_as};

/// What a model's file says about it. All of it is the author's text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    name: String,
    description: String,
    producer: String,
    producer_version: String,
    domain: String,
    version: i64,
    ir_version: i64,
    opsets: Vec<(String, i64)>,
    properties: Vec<(String, String)>,
    output_shapes: BTreeMap<String, Vec<Dim>>,
}

impl Metadata {
    pub(crate) fn of(model: &ModelProto) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let shape = |port: &ValueInfo| {
            let tensor = port.ty.as_ref()?.tensor_type.as_ref()?;
            let sizes = tensor.shape.as_ref()?.dim.iter();
            let sizes = sizes.map(|size| declared_size(size, false));
            Some((port.name.clone(), sizes.collect()))
        };
        let graph = model.graph.as_ref();
        let outputs = graph.iter().flat_map(|graph| &graph.output);
        Self {
            output_shapes: outputs.filter_map(shape).collect(),
            name: graph.map(|graph| text(&graph.name)).unwrap_or_default(),
            description: text(&model.doc_string),
            producer: text(&model.producer_name),
            producer_version: text(&model.producer_version),
            domain: text(&model.domain),
            version: model.model_version,
            ir_version: model.ir_version,
            opsets: model
                .opset_import
                .iter()
                .map(|set| (standard_as(&set.domain).to_owned(), set.version))
                .collect(),
            properties: model
                .metadata_props
                .iter()
                .map(|entry| (text(&entry.key), text(&entry.value)))
                .collect(),
        }
    }

    /// The name of the main graph.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The model's documentation.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// The tool that wrote the file.
    pub fn producer(&self) -> &str {
        &self.producer
    }

    /// That tool's version.
    pub fn producer_version(&self) -> &str {
        &self.producer_version
    }

    /// The model's own namespace, such as `org.example`.
    pub fn domain(&self) -> &str {
        &self.domain
    }

    /// The model's own version.
    pub fn version(&self) -> i64 {
        self.version
    }

    /// The version of the file format.
    pub fn ir_version(&self) -> i64 {
        self.ir_version
    }

    /// Each operator domain with its version. The standard domain is `ai.onnx`.
    pub fn opsets(&self) -> impl Iterator<Item = (&str, i64)> {
        self.opsets
            .iter()
            .map(|(domain, version)| (domain.as_str(), *version))
    }

    /// The free-form keys and values, in the file's order.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.properties
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// The value of one key; the first, if the file repeats it.
    pub fn property(&self, key: &str) -> Option<&str> {
        self.properties()
            .find(|(other, _)| *other == key)
            .map(|(_, value)| value)
    }

    /// The shape that the file declares for an output. Exporters often get it wrong, so it is never
    /// checked, and nothing that is computed depends on it.
    pub fn output_shape(&self, name: &str) -> Option<&[Dim]> {
        self.output_shapes.get(name).map(Vec::as_slice)
    }
}
