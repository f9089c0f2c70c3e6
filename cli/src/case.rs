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

fn numbered(folder: &Path, prefix: &str, suffix: &str) -> Result<Vec<(usize, PathBuf)>> {
    let number = |path: &Path| {
        path.file_name()?
            .to_str()?
            .strip_prefix(prefix)?
            .strip_suffix(suffix)?
            .parse()
            .ok()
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
pub struct Stored(Vec<File>);

struct File {
    position: usize,
    path: PathBuf,
    /// The contents, if they read as a tensor. Only the model can tell that they are not meant as a
    /// sequence.
    tensor: Option<(String, Tensor)>,
}

impl Stored {
    pub fn read(data_set: &Path, prefix: &str) -> Result<Self> {
        let read = |(position, path): (usize, PathBuf)| {
            let tensor = tindra::onnx::read_tensor(&files::read(&path, LARGEST_MESSAGE)?).ok();
            Ok(File {
                position,
                path,
                tensor,
            })
        };
        numbered(data_set, prefix, ".pb")?
            .into_iter()
            .map(read)
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn into_inputs(self, model: &Model) -> Result<Vec<(String, Value)>> {
        self.assign(model.inputs(), model.inputs_with_defaults())
    }

    /// Pairs the files with the ports: by name if each file names another, and otherwise by
    /// position.
    pub fn assign<'a>(
        self,
        ports: &'a [Port],
        others: impl Iterator<Item = &'a str>,
    ) -> Result<Vec<(String, Value)>> {
        let tensor_ports = ports
            .iter()
            .filter(|port| matches!(port.ty(), Type::Tensor(_)));
        let mut unclaimed: HashSet<&str> = tensor_ports.map(Port::name).chain(others).collect();
        if self.0.iter().all(|file| {
            file.tensor
                .as_ref()
                .is_some_and(|(name, _)| unclaimed.remove(name.as_str()))
        }) {
            return Ok(self
                .0
                .into_iter()
                .filter_map(|file| file.tensor)
                .map(|(name, x)| (name, x.into()))
                .collect());
        }
        let by_position = |File {
                               position,
                               path,
                               tensor,
                           }| {
            let port = ports
                .get(position)
                .with_context(|| format!("{path:?} is one more than the model has"))?;
            let value = match (port.ty(), tensor) {
                (Type::Tensor(_), Some((_, tensor))) => tensor.into(),
                (ty, _) => tindra::onnx::read_value(&files::read(&path, LARGEST_MESSAGE)?, ty)
                    .with_context(|| format!("cannot read {path:?}"))?,
            };
            Ok((port.name().to_owned(), value))
        };
        self.0.into_iter().map(by_position).collect()
    }
}
