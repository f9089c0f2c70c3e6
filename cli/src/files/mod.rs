//! Reading and writing the files that users name.

mod destination;
mod literal;
pub mod npy;
pub mod npz;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use destination::{check_destination, write_whole};

/// Protobuf's own limit.
pub const LARGEST_MESSAGE: u64 = 2 << 30;
const LARGEST_TEXT: u64 = 256 << 20;

/// All that is left of a file, which must be at most `limit` bytes.
pub fn read_rest(file: impl Read, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= limit,
        "it is beyond the limit of {limit} bytes"
    );
    Ok(bytes)
}

pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || read_rest(File::open(path)?, limit);
    read().with_context(|| format!("cannot read {path:?}"))
}

pub fn read_text(path: &Path) -> Result<String> {
    let text = String::from_utf8(read(path, LARGEST_TEXT)?)
        .with_context(|| format!("{path:?} is not UTF-8 text"))?;
    // Some editors start a file with a byte order mark.
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
