//! What ONNX's and ONNX Runtime's schemas say of each operator: the names of its inputs and
//! outputs, and its attributes with their defaults.
//!
//! `tests/make_schemas.py` writes the list. It is read only for a node that has something which its
//! lowering does not know.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::LazyLock;

use crate::proto::{AttributeProto, Kind};

/// One version of one operator. Its lists are separated by spaces.
#[derive(Clone, Copy, Debug)]
pub struct Schema {
    since: i64,
    inputs: &'static str,
    outputs: &'static str,
    /// Each is `name:kind`, or `name:kind=default`.
    attributes: &'static str,
}

/// By domain and name, each operator's versions from the oldest on.
static SCHEMAS: LazyLock<HashMap<(&str, &str), Vec<Schema>>> = LazyLock::new(|| {
    let mut schemas = HashMap::<_, Vec<_>>::new();
    let lines = include_str!("schemas.txt").lines();
    for line in lines.filter(|line| !line.starts_with('#')) {
        let fields: Vec<&str> = line.split('|').collect();
        let [domain, name, since, inputs, outputs, attributes] = fields[..] else {
            unreachable!("a test parses the list");
        };
        schemas.entry((domain, name)).or_default().push(Schema {
            since: since.parse().expect("a test parses the list"),
            inputs,
            outputs,
            attributes,
        });
    }
    schemas
});

impl Schema {
    /// The version that holds in an opset. In one that is older than the operator, it is the first.
    pub fn find(domain: &'static str, name: &'static str, opset: i64) -> Option<Self> {
        let versions = SCHEMAS.get(&(domain, name))?;
        let current = versions.iter().rfind(|schema| schema.since <= opset);
        current.or(versions.first()).copied()
    }

    /// A name that ends in `*` stands for any number of inputs.
    pub fn inputs(self) -> Vec<&'static str> {
        self.inputs.split_whitespace().collect()
    }

    pub fn outputs(self) -> Vec<&'static str> {
        self.outputs.split_whitespace().collect()
    }

    /// Each attribute's name, its kind, and its default if it has one.
    fn attributes(
        self,
    ) -> impl Iterator<Item = (&'static str, &'static str, Option<&'static str>)> {
        self.attributes.split_whitespace().filter_map(|entry| {
            let (name, rest) = entry.split_once(':')?;
            Some(match rest.split_once('=') {
                Some((kind, default)) => (name, kind, Some(default)),
                None => (name, rest, None),
            })
        })
    }

    /// Whether the value is the default of the attribute `name`.
    pub fn is_default(self, name: &str, value: &AttributeProto) -> bool {
        let Some((_, kind, Some(default))) = self.attributes().find(|each| each.0 == name) else {
            return false;
        };
        let is = |kind: Kind| value.kind == kind as i32 && value.ref_attr_name.is_empty();
        match kind {
            "int" => is(Kind::Int) && default.parse() == Ok(value.i.unwrap_or_default()),
            "float" => is(Kind::Float) && default.parse() == Ok(value.f.unwrap_or_default()),
            "string" => {
                is(Kind::String) && default.as_bytes() == value.s.as_deref().unwrap_or_default()
            }
            _ => false,
        }
    }
}
