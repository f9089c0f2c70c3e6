//! The model that a command names.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use tindra::onnx::{self, ModelFile, ModelLimits};

use crate::case;

/// Why the model at `path` was refused, with its name said once.
pub fn cannot_load(path: &Path, error: impl Into<tindra::Error>) -> anyhow::Error {
    let inside = case::model(path);
    if inside.is_file() {
        return anyhow!("{path:?} is a folder; name the model in it, {inside:?}");
    }
    let error = error.into();
    if let tindra::Error::Onnx(onnx::Error::Read { path: unread, .. }) = &error
        && unread == path
    {
        // This error names the file itself.
        return error.into();
    }
    anyhow::Error::from(error).context(format!("cannot load {path:?}"))
}

/// The model's own file, and those that hold its weights.
pub fn files(path: &Path) -> Vec<PathBuf> {
    let mut files = vec![path.to_owned()];
    if let Ok(file) = ModelFile::open(path, &ModelLimits::new()) {
        files.extend(file.data_files());
    }
    files
}
