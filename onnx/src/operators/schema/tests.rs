//! Walks the schemas of every imported operator, and tries each input, output and attribute on a
//! real node: one of `samples.pb`, or of the cases whose outputs ONNX Runtime gave.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use prost::Message;

use super::{SCHEMAS, Schema};
use crate::operators::{Operator, find, operators};
use crate::proto::{
    AttributeProto, GraphProto, Kind, ModelProto, NodeProto, STANDARD, standard_as,
};
use crate::{Error, ImportOptions, ModelFile, ModelLimits, Result};

/// A node in a model that imports.
#[derive(Clone, Copy)]
struct Sample<'a> {
    model: &'a [u8],
    index: usize,
    schema: Schema,
}

fn import(model: &[u8]) -> Result<String> {
    let file = ModelFile::from_bytes(model.to_vec(), &ModelLimits::default())?;
    Ok(file.import(&ImportOptions::new())?.to_string())
}

impl Sample<'_> {
    fn node(self) -> NodeProto {
        let model = ModelProto::decode(self.model).unwrap();
        model.graph.unwrap().node.swap_remove(self.index)
    }

    /// The graph as text, after a change to the node.
    fn import_with(self, change: impl FnOnce(&mut NodeProto)) -> Result<String> {
        let mut model = ModelProto::decode(self.model).unwrap();
        change(&mut model.graph.as_mut().unwrap().node[self.index]);
        import(&model.encode_to_vec())
    }

    /// The input at `index` is then whatever value the model has first.
    fn import_with_input(self, index: usize) -> Result<String> {
        self.import_with(|node| {
            let first = node.input.iter().find(|name| !name.is_empty());
            let value = first.cloned().unwrap_or_default();
            set(&mut node.input, index, value);
        })
    }

    fn import_with_output(self, index: usize) -> Result<String> {
        self.import_with(|node| set(&mut node.output, index, "a further output".into()))
    }
}

fn set(names: &mut Vec<String>, index: usize, name: String) {
    names.resize(names.len().max(index + 1), String::new());
    names[index] = name;
}

fn has(names: &[String], index: usize) -> bool {
    names.get(index).is_some_and(|name| !name.is_empty())
}

fn models() -> Vec<Vec<u8>> {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    let container = GraphProto::decode(&*fs::read(tests.join("samples.pb")).unwrap()).unwrap();
    let stored = container.initializer.into_iter();
    let mut models: Vec<_> = stored.filter_map(|tensor| tensor.raw_data).collect();
    for case in fs::read_dir(tests.join("cases")).unwrap() {
        models.push(fs::read(case.unwrap().path().join("model.onnx")).unwrap());
    }
    models.retain(|model| import(model).is_ok());
    models.sort_by_key(|model| (model.len(), model.clone()));
    models
}

/// Calls `visit` with each operator and its samples, of which no two have the same form.
fn walk(mut visit: impl FnMut(&Operator, &[Sample<'_>])) {
    let models = models();
    let mut samples = BTreeMap::<_, Vec<_>>::new();
    let mut forms = BTreeSet::new();
    for bytes in &models {
        let model = ModelProto::decode(&**bytes).unwrap();
        for (index, node) in model.graph.iter().flat_map(|graph| &graph.node).enumerate() {
            let Some(operator) = find(node.domain(), &node.op_type) else {
                continue;
            };
            let mut imports = model.opset_import.iter();
            let import = imports.find(|set| standard_as(&set.domain) == node.domain());
            let opset = import.map_or(1, |set| set.version);
            let schema = operator.schema(opset).expect("every operator is listed");

            let given = |names: &[String]| Vec::from_iter(names.iter().map(String::is_empty));
            let attributes = Vec::from_iter(node.attribute.iter().map(|each| each.name.clone()));
            let key = (operator.domain(), operator.name());
            if forms.insert((
                key,
                schema.since,
                given(&node.input),
                given(&node.output),
                attributes,
            )) {
                let sample = Sample {
                    model: bytes,
                    index,
                    schema,
                };
                samples.entry(key).or_default().push(sample);
            }
        }
    }
    let unsampled = operators().filter(|each| !samples.contains_key(&(each.domain(), each.name())));
    assert_eq!(format!("{:?}", Vec::from_iter(unsampled)), "[]");
    for operator in operators() {
        visit(operator, &samples[&(operator.domain(), operator.name())]);
    }
}

fn is_refused_by_name(outcome: &Result<String>, name: &str) -> bool {
    matches!(outcome, Err(error @ Error::Unsupported(_)) if error.to_string().contains(name))
}

/// What no sample can have, because ONNX Runtime does not run it on the CPU.
const WITHOUT_REFERENCE: &[&str] = &["q_norm_weight", "k_norm_weight"];

#[test]
fn every_input_and_output_is_in_a_sample_or_refused_by_name() {
    type Names = fn(Schema) -> Vec<&'static str>;
    type Given = fn(NodeProto) -> Vec<String>;
    type Add = fn(Sample<'_>, usize) -> Result<String>;
    let sides: [(Names, Given, Add); 2] = [
        (
            Schema::inputs,
            |node| node.input,
            |sample, k| sample.import_with_input(k),
        ),
        (
            Schema::outputs,
            |node| node.output,
            |sample, k| sample.import_with_output(k),
        ),
    ];
    let mut faults = BTreeSet::new();
    walk(|operator, samples| {
        for (names, given, add) in sides {
            let mut sampled = BTreeSet::from_iter(WITHOUT_REFERENCE.iter().copied());
            for &sample in samples {
                let given = given(sample.node());
                let names = names(sample.schema).into_iter().enumerate();
                sampled.extend(names.filter(|(k, _)| has(&given, *k)).map(|(_, name)| name));
            }
            for &sample in samples {
                for (index, name) in names(sample.schema).into_iter().enumerate() {
                    if !sampled.insert(name) {
                        continue;
                    }
                    let is_documented = operator.caveat().is_some_and(|text| text.contains(name));
                    if !is_documented || !is_refused_by_name(&add(sample, index), name) {
                        faults.insert(format!("{operator:?} {name}"));
                    }
                }
            }
        }
    });
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn an_input_or_output_beyond_the_schema_is_refused() {
    let mut faults = Vec::new();
    walk(|operator, samples| {
        let sample = samples[0];
        let inputs = sample.schema.inputs();
        let outputs = sample.schema.outputs();
        let is_fixed = |names: &[&str]| names.last().is_some_and(|name| !name.ends_with('*'));
        if is_fixed(&inputs) && has(&sample.node().input, 0) {
            // A gap keeps this from being an input of another version.
            let outcome = sample.import_with_input(inputs.len() + 3);
            faults.extend(outcome.ok().map(|_| format!("{operator:?}: an input")));
        }
        if is_fixed(&outputs) {
            let outcome = sample.import_with_output(outputs.len() + 3);
            faults.extend(outcome.ok().map(|_| format!("{operator:?}: an output")));
        }
    });
    assert!(faults.is_empty(), "{faults:#?}");
}

/// An attribute of this kind, if that is a number or a string.
fn attribute(name: &str, kind: &str, value: &str) -> Option<AttributeProto> {
    let mut attribute = AttributeProto {
        name: name.to_owned(),
        ..AttributeProto::default()
    };
    attribute.kind = match kind {
        "int" => {
            attribute.i = value.parse().ok();
            Kind::Int
        }
        "float" => {
            attribute.f = value.parse().ok();
            Kind::Float
        }
        "string" => {
            attribute.s = Some(value.into());
            Kind::String
        }
        _ => return None,
    } as i32;
    Some(attribute)
}

#[test]
fn attributes_at_their_defaults_change_nothing() {
    let mut faults = Vec::new();
    walk(|operator, samples| {
        for &sample in samples {
            let with_defaults = sample.import_with(|node| {
                for (name, kind, default) in sample.schema.attributes() {
                    if node.attribute.iter().all(|other| other.name != name) {
                        let default = default.and_then(|value| attribute(name, kind, value));
                        node.attribute.extend(default);
                    }
                }
            });
            if with_defaults != import(sample.model) {
                faults.push(format!("{operator:?}: {:?}", with_defaults.err()));
            }
        }
    });
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn every_attribute_of_every_version_is_in_its_row_or_its_limits() {
    let mut faults = Vec::new();
    for operator in operators() {
        let schemas = operator.opsets().filter_map(|opset| operator.schema(opset));
        let listed: BTreeSet<&str> = schemas
            .flat_map(Schema::attributes)
            .map(|each| each.0)
            .collect();
        let known: BTreeSet<&str> = operator.attributes().chain(["consumed_inputs"]).collect();
        let is_documented = |name: &str| operator.caveat().is_some_and(|text| text.contains(name));
        let unlisted = listed
            .difference(&known)
            .filter(|name| !is_documented(name));
        faults.extend(unlisted.map(|name| format!("{operator:?} {name}")));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// A lowering that reads an attribute refuses one of the wrong kind. One that does not must refuse
/// it too, unless its row says that the attribute may be ignored.
#[test]
fn no_attribute_is_silently_ignored() {
    let mut faults = Vec::new();
    walk(|operator, samples| {
        let sample = samples[0];
        let is_ignorable = |name: &str| operator.ignorable.split(' ').any(|other| other == name);
        for name in operator.attributes().chain(["unheard_of"]) {
            let outcome = sample.import_with(|node| {
                node.attribute.retain(|other| other.name != name);
                node.attribute.push(AttributeProto {
                    name: name.to_owned(),
                    kind: -1,
                    ..AttributeProto::default()
                });
            });
            if outcome.is_ok() && !is_ignorable(name) {
                faults.push(format!("{operator:?} {name}"));
            }
        }
    });
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_docs_name_every_operator_that_is_refused() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/operators.md");
    let page = fs::read_to_string(path).unwrap();
    let (prose, _tables) = page.split_once("<!--").unwrap();
    let is_named = |name: &str| prose.contains(&format!("`{name}`"));
    let mut unnamed = BTreeSet::new();
    for &(domain, name) in SCHEMAS.keys() {
        let is_whole_domain_refused =
            domain != STANDARD && operators().all(|each| each.domain() != domain);
        let is_documented = is_named(name) || (is_whole_domain_refused && is_named(domain));
        if find(domain, name).is_none() && !is_documented {
            unnamed.insert(name);
        }
    }
    assert!(unnamed.is_empty(), "{unnamed:?}");
}
