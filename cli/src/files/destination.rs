//! Writing a result, without harm to what is there already.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// Refuses, before any long work, a place that cannot be written or that is one of the command's
/// other files.
pub fn check_destination(path: &Path, others: impl IntoIterator<Item: AsRef<Path>>) -> Result<()> {
    ensure!(!path.is_dir(), "cannot write {path:?}: it is a folder");
    if is_stream(path) {
        return Ok(());
    }
    let target = resolve(path).with_context(|| format!("cannot write {path:?}"))?;
    match others
        .into_iter()
        .find(|other| resolve(other.as_ref()).is_ok_and(|other| other == target))
    {
        Some(other) => bail!(
            "writing {path:?} would overwrite {:?}; choose another",
            other.as_ref()
        ),
        None => Ok(()),
    }
}

/// Whether this is a device or a pipe, which a rename would replace rather than write to.
fn is_stream(path: &Path) -> bool {
    path.exists() && !path.is_file()
}

/// Where a path leads, whether or not a file is there yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    path.canonicalize().or_else(|_| {
        ensure!(
            !path.to_string_lossy().ends_with(std::path::is_separator),
            "it names no file"
        );
        let absolute = std::path::absolute(path)?;
        let (folder, name) = absolute
            .parent()
            .zip(absolute.file_name())
            .context("it names no file")?;
        Ok(folder
            .canonicalize()
            .context("cannot find its folder")?
            .join(name))
    })
}

/// Writes a file that appears whole or not at all.
pub fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
) -> Result<()> {
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        write(&mut writer)?;
        writer.into_inner().map_err(|error| error.into_error())?;
        anyhow::Ok(())
    };
    let place = || {
        if is_stream(path) {
            // An archive's writer goes back to fill in lengths, which a pipe does not allow.
            let mut draft = tempfile::tempfile()?;
            fill(&draft)?;
            draft.rewind()?;
            io::copy(&mut draft, &mut File::create(path)?)?;
            return anyhow::Ok(());
        }
        let target = resolve(path)?;
        let draft = tempfile::Builder::new()
            .make_in(target.with_file_name(""), |draft| File::create_new(draft))?;
        fill(draft.as_file())?;
        if let Ok(existing) = fs::metadata(&target) {
            draft.as_file().set_permissions(existing.permissions())?;
        }
        draft.as_file().sync_all()?;
        draft.persist(&target).map_err(|error| error.error)?;
        Ok(())
    };
    place().with_context(|| format!("cannot write {path:?}"))
}
