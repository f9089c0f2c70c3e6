//! ONNX's test-data layout: a folder with `model.onnx` and `test_data_set_N/{input,output}_K.pb`.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tindra::ir::{Port, Type};
use tindra::{Model, Tensor, Value};

use crate::files::{self, LARGEST_MESSAGE};

pub fn model(case: &Path) -> PathBuf {
    case.join("model.onnx")
}

/// The case's data sets, in order. There is at least one.
pub fn data_sets(case: &Path) -> Result<Vec<PathBuf>> {
    let sets = numbered(case, "test_data_set_", "")?;
    ensure!(!sets.is_empty(), "{case:?} has no folder test_data_set_0");
    Ok(sets.into_iter().map(|(_, path)| path).collect())
}

/// The entries of a folder that are named `{prefix}N{suffix}`, in the order of their numbers.
fn numbered(folder: &Path, prefix: &str, suffix: &str) -> Result<Vec<(usize, PathBuf)>> {
    let number = |path: &Path| {
        let name = path.file_name()?.to_str()?;
        let digits = name.strip_prefix(prefix)?.strip_suffix(suffix)?;
        digits.parse().ok()
    };
    let mut found: Vec<_> = entries(folder)?
        .into_iter()
        .filter_map(|path| Some((number(&path)?, path)))
        .collect();
    found.sort();
    Ok(found)
}

pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || {
        fs::read_dir(folder)?
            .map(|entry| Ok(entry?.path()))
            .collect::<std::io::Result<_>>()
    };
    list().with_context(|| format!("cannot list {folder:?}"))
}

/// The inputs or the outputs of a data set, read as far as they can be without the model.
pub struct StoredValues(Vec<ValueFile>);

struct ValueFile {
    position: usize,
    path: PathBuf,
    /// The contents, if they read as a tensor. Only the model can tell that they are not meant as a
    /// sequence.
    tensor: Option<(String, Tensor)>,
}

impl StoredValues {
    pub fn read(data_set: &Path, prefix: &str) -> Result<Self> {
        let mut values = Vec::new();
        for (position, path) in numbered(data_set, prefix, ".pb")? {
            let bytes = files::read(&path, LARGEST_MESSAGE)?;
            let tensor = tindra::onnx::read_tensor(&bytes).ok();
            values.push(ValueFile {
                position,
                path,
                tensor,
            });
        }
        Ok(Self(values))
    }

    pub fn into_inputs(self, model: &Model) -> Result<Vec<(String, Value)>> {
        self.assign(model.inputs(), model.inputs_with_defaults())
    }

    /// Pairs the files with the ports. That is by name if each file names a different one of the
    /// ports or the `others`, and otherwise by position.
    pub fn assign<'a>(
        self,
        ports: &'a [Port],
        others: impl Iterator<Item = &'a str>,
    ) -> Result<Vec<(String, Value)>> {
        let tensor_ports = ports
            .iter()
            .filter(|port| matches!(port.ty(), Type::Tensor(_)));
        let mut unclaimed: HashSet<&str> = tensor_ports.map(Port::name).chain(others).collect();
        let all_are_named = self.0.iter().all(|file| match &file.tensor {
            Some((name, _)) => unclaimed.remove(name.as_str()),
            None => false,
        });
        let files = self.0.into_iter();
        if all_are_named {
            let tensors = files.filter_map(|file| file.tensor);
            return Ok(tensors.map(|(name, x)| (name, x.into())).collect());
        }
        files.map(|file| file.assign_by_position(ports)).collect()
    }
}

impl ValueFile {
    fn assign_by_position(self, ports: &[Port]) -> Result<(String, Value)> {
        let path = &self.path;
        let port = ports
            .get(self.position)
            .with_context(|| format!("{path:?} is one more than the model has"))?;
        let value = match (port.ty(), self.tensor) {
            (Type::Tensor(_), Some((_, tensor))) => tensor.into(),
            // Read it again, now that its type is known.
            (ty, _) => {
                let bytes = files::read(path, LARGEST_MESSAGE)?;
                tindra::onnx::read_value(&bytes, ty)
                    .with_context(|| format!("cannot read {path:?}"))?
            }
        };
        Ok((port.name().to_owned(), value))
    }
}
