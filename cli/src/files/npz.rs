//! NumPy's file of several arrays: a zip archive of `.npy` files, each named after its array.

use std::io::{Read, Seek, Write};

use anyhow::{Context, Result};
use tindra::Tensor;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::npy;

pub const MAGIC: &[u8] = b"PK";

pub fn read(reader: impl Read + Seek) -> Result<Vec<(String, Tensor)>> {
    let mut archive = ZipArchive::new(reader).context("it is not a whole .npz file")?;
    // The limit holds for all the arrays together.
    let mut room = npy::LARGEST_ARRAY as u64;
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index)?;
        let file_name = member.name();
        let name = file_name
            .strip_suffix(".npy")
            .unwrap_or(file_name)
            .to_owned();
        let size = member.size();
        room = room
            .checked_sub(size)
            .with_context(|| format!("it unpacks to over {} bytes", npy::LARGEST_ARRAY))?;
        // The checksum is compared only on reading past the end, hence the extra byte.
        let tensor = npy::read(member.take(size + 1)).with_context(|| format!("array {name:?}"))?;
        arrays.push((name, tensor));
    }
    Ok(arrays)
}

pub fn write(arrays: &[(String, &Tensor)], writer: impl Write + Seek) -> Result<()> {
    let mut archive = ZipWriter::new(writer);
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Stored)
        .large_file(true);
    for (name, tensor) in arrays {
        archive
            .start_file(format!("{name}.npy"), options)
            .with_context(|| format!("array {name:?}"))?;
        npy::write(tensor, &mut archive)?;
    }
    Ok(archive.finish()?.flush()?)
}
