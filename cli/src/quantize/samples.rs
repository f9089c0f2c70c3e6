//! A folder of `.npz` files as samples.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tindra::Tensor;
use tindra::quantizer::{Failure, Samples};

use crate::files::npz;

#[derive(Default)]
pub struct Folder(Vec<PathBuf>);

impl Folder {
    /// Takes the `.npz` files in order of name, but for hidden ones.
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
            !is_hidden
                && path
                    .extension()
                    .is_some_and(|extension| extension.eq_ignore_ascii_case("npz"))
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

impl Samples for Folder {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn read(&self, index: usize) -> Result<Vec<(String, Tensor)>, Failure> {
        // Opening a pipe would wait for a writer.
        if !fs::metadata(&self.0[index])?.is_file() {
            return Err("it is not a file".into());
        }
        npz::read(BufReader::new(File::open(&self.0[index])?))
            .map_err(|error| format!("{error:#}").into())
    }

    fn name(&self, index: usize) -> String {
        self.0[index].display().to_string()
    }
}
