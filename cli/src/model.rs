//! The model that a command names.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use tindra::onnx::{self, ModelFile, ModelLimits};

use crate::case;

/// Why the model at `path` was refused, with its name said once.
pub fn cannot_load(path: &Path, error: impl Into<tindra::Error>) -> anyhow::Error {
    let (error, inside) = (error.into(), case::model(path));
    match &error {
        _ if inside.is_file() => anyhow!("{path:?} is a folder; name the model in it, {inside:?}"),
        tindra::Error::Onnx(onnx::Error::Read { path: unread, .. }) if unread == path => {
            error.into()
        }
        _ => anyhow::Error::from(error).context(format!("cannot load {path:?}")),
    }
}

/// The model's own file, and those that hold its weights.
pub fn files(path: &Path) -> Vec<PathBuf> {
    let data = ModelFile::open(path, &ModelLimits::new())
        .map(|file| file.data_files())
        .unwrap_or_default();
    [vec![path.to_owned()], data].concat()
}
