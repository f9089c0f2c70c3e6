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
    let members = 0..archive.len();
    let mut room = npy::LARGEST_ARRAY as u64;
    let read_member = |index| {
        let member = archive.by_index(index)?;
        let name = member
            .name()
            .strip_suffix(".npy")
            .unwrap_or(member.name())
            .to_owned();
        let size = member.size();
        room = room
            .checked_sub(size)
            .with_context(|| format!("it unpacks to over {} bytes", npy::LARGEST_ARRAY))?;
        // The checksum is compared on reading past the end.
        let tensor = npy::read(member.take(size + 1)).with_context(|| format!("array {name:?}"))?;
        Ok((name, tensor))
    };
    members.map(read_member).collect()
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
