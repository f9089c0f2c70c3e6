//! The model that a command names.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use tindra::onnx::{self, ModelFile, ModelLimits};

use crate::case;

/// What follows `hf:`, if the path starts with that.
pub fn hub_name(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix("hf:")
}

/// Replaces a name on the hub by its model's file, which is downloaded if need be.
pub fn fetch(path: &mut PathBuf) -> Result<()> {
    if let Some(name) = hub_name(path) {
        *path = tindra_text::hub::download(name)?.model;
    }
    Ok(())
}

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
