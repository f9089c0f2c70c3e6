//! Saving to a file. Everything is written under names that nothing uses yet, and one rename then
//! makes it the model.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::Export;
use super::encode::{check_length, copy};
use crate::error::{Error, Result};

/// External weights start on a page, so that other engines can map them.
const PAGE: u64 = 4096;

impl Export {
    /// Writes the model to `path`, whole or not at all, and gives the bytes written in all.
    ///
    /// The weights of a [large](crate::ExportOptions::with_largest_file) model go beside it, in
    /// `NAME.data`. Another model may need a file that already has that name, so it is left alone,
    /// and `NAME.1.data` is tried next.
    ///
    /// # Errors
    ///
    /// [`Error::Write`] if a file cannot be written, or if something other than a regular file is
    /// at `path`. It also fails if a weight cannot be read, or if the model takes 2 GiB even
    /// without them. What was at `path` then stays.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<u64> {
        let path = path.as_ref();
        // A rename would replace a device or a pipe.
        let is_replaceable = fs::metadata(path).map_or(true, |existing| existing.is_file());
        let name = match path.file_name() {
            Some(name) if is_replaceable => name.to_string_lossy(),
            _ => {
                let error = io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file");
                return Err(Error::write(path, &error));
            }
        };
        let mut model = NewFile::create(path, &name, "partial")?;
        let whole = self.whole();
        let mut data = None;
        if whole.length <= self.largest_file || self.weights.is_empty() {
            whole.write(&mut |bytes| model.write(bytes))?;
        } else {
            let data = data.insert(NewFile::create(path, &name, "data")?);
            let mut offsets = Vec::new();
            for weight in &self.weights {
                let padding = data.length.next_multiple_of(PAGE) - data.length;
                data.write(&[0; PAGE as usize][..padding as usize])?;
                offsets.push(data.length);
                copy(weight, &mut |bytes| data.write(bytes))?;
            }
            data.sync()?;
            model.write(&self.with_external_data(|index| (data.name.clone(), offsets[index])))?;
        }
        check_length(model.length, "split the graph")?;
        model.sync()?;
        fs::rename(&model.path, path).map_err(|error| Error::write(path, &error))?;
        Ok(model.keep() + data.map_or(0, NewFile::keep))
    }
}

/// A file that did not exist before, and is removed again unless it is kept.
struct NewFile<'a> {
    /// The model that it is written for, which errors name.
    model: &'a Path,
    name: String,
    path: PathBuf,
    file: BufWriter<File>,
    length: u64,
    is_kept: bool,
}

impl<'a> NewFile<'a> {
    fn create(model: &'a Path, stem: &str, extension: &str) -> Result<Self> {
        let mut name = format!("{stem}.{extension}");
        let mut attempts = 0u64;
        loop {
            let path = model.with_file_name(&name);
            match File::create_new(&path) {
                Ok(file) => {
                    return Ok(Self {
                        model,
                        name,
                        path,
                        file: BufWriter::new(file),
                        length: 0,
                        is_kept: false,
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempts += 1,
                Err(error) => return Err(Error::write(model, &error)),
            }
            name = format!("{stem}.{attempts}.{extension}");
        }
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.length += bytes.len() as u64;
        self.file
            .write_all(bytes)
            .map_err(|error| Error::write(self.model, &error))
    }

    fn sync(&mut self) -> Result<()> {
        let synced = self
            .file
            .flush()
            .and_then(|()| self.file.get_ref().sync_all());
        synced.map_err(|error| Error::write(self.model, &error))
    }

    fn keep(mut self) -> u64 {
        self.is_kept = true;
        self.length
    }
}

impl Drop for NewFile<'_> {
    fn drop(&mut self) {
        if !self.is_kept {
            _ = fs::remove_file(&self.path);
        }
    }
}
