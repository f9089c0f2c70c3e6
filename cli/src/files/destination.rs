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
    for other in others {
        let other = other.as_ref();
        if resolve(other).is_ok_and(|resolved| resolved == target) {
            bail!("writing {path:?} would overwrite {other:?}; choose another");
        }
    }
    Ok(())
}

/// Whether this is a device or a pipe, which a rename would replace rather than write to.
fn is_stream(path: &Path) -> bool {
    path.exists() && !path.is_file()
}

/// Where a path leads, whether or not a file is there yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    if let Ok(existing) = path.canonicalize() {
        return Ok(existing);
    }
    // The file is not there, but its folder must be.
    let names_a_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    ensure!(!names_a_folder, "it names no file");
    let absolute = std::path::absolute(path)?;
    let (Some(folder), Some(name)) = (absolute.parent(), absolute.file_name()) else {
        bail!("it names no file");
    };
    let folder = folder.canonicalize().context("cannot find its folder")?;
    Ok(folder.join(name))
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
    let written = if is_stream(path) {
        write_to_stream(path, fill)
    } else {
        replace_file(path, fill)
    };
    written.with_context(|| format!("cannot write {path:?}"))
}

/// Goes through a temporary file, because an archive's writer seeks back to fill in lengths, which
/// a pipe does not allow.
fn write_to_stream(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let mut draft = tempfile::tempfile()?;
    fill(&draft)?;
    draft.rewind()?;
    io::copy(&mut draft, &mut File::create(path)?)?;
    Ok(())
}

/// Writes a temporary file in the same folder, and renames it once it is safely on disk.
fn replace_file(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let target = resolve(path)?;
    let folder = target.with_file_name("");
    // Creating it ourselves gives it the usual permissions, not those of a private temporary file.
    let draft = tempfile::Builder::new().make_in(folder, |draft| File::create_new(draft))?;
    fill(draft.as_file())?;
    if let Ok(existing) = fs::metadata(&target) {
        draft.as_file().set_permissions(existing.permissions())?;
    }
    draft.as_file().sync_all()?;
    draft.persist(&target).map_err(|error| error.error)?;
    Ok(())
}
