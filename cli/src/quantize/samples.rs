//! A folder of `.npz` files as samples.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tindra::Tensor;
use tindra::quantizer::{Failure, Samples};

use crate::files::npz;

#[derive(Default)]
pub struct SampleFolder(Vec<PathBuf>);

impl SampleFolder {
    /// Takes the `.npz` files in order of name, and leaves out hidden ones.
    pub fn open(folder: &Path) -> Result<Self> {
        let list = || {
            fs::read_dir(folder)?
                .map(|entry| Ok(entry?.path()))
                .collect::<Result<Vec<_>>>()
        };
        let mut paths = list().with_context(|| format!("cannot read the folder {folder:?}"))?;
        paths.retain(|path| {
            let is_hidden = path
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            let extension = path.extension().unwrap_or_default();
            !is_hidden && extension.eq_ignore_ascii_case("npz")
        });
        ensure!(
            !paths.is_empty(),
            "{folder:?} holds no .npz file; save each sample as one, with an array for each input"
        );
        paths.sort();
        Ok(Self(paths))
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.0
    }
}

impl Samples for SampleFolder {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn read(&self, index: usize) -> Result<Vec<(String, Tensor)>, Failure> {
        let path = &self.0[index];
        // Opening a pipe would wait for a writer.
        if !fs::metadata(path)?.is_file() {
            return Err("it is not a file".into());
        }
        let file = BufReader::new(File::open(path)?);
        npz::read(file).map_err(|error| format!("{error:#}").into())
    }

    fn name(&self, index: usize) -> String {
        self.0[index].display().to_string()
    }
}
