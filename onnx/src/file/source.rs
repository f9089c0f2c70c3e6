//! Bytes that are read by position: a file, or a buffer.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{io, sync::Arc, time::SystemTime};

use tindra_ir::ByteSource;

#[derive(Clone)]
pub struct Source {
    pub bytes: Arc<dyn ByteSource>,
    pub length: u64,
}

impl Source {
    pub fn memory(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self {
            length: bytes.as_ref().len() as u64,
            bytes: Arc::new(InMemory(bytes)),
        }
    }

    /// A file that is not kept open is opened for each read.
    pub fn open(path: &Path, keep_open: bool) -> io::Result<Self> {
        let file = open_regular(path)?;
        let stamp = FileStamp::of(&file)?;
        let on_disk = OnDisk {
            path: std::path::absolute(path)?,
            file: keep_open.then_some(file),
            stamp,
        };
        Ok(Self {
            length: stamp.length,
            bytes: Arc::new(on_disk),
        })
    }
}

/// Reads sources one after another.
pub struct Concatenation {
    waiting: VecDeque<Source>,
    /// Within the first of those.
    position: u64,
}

impl Concatenation {
    pub fn of(sources: impl Iterator<Item = Source>) -> Self {
        Self {
            waiting: sources.filter(|source| source.length > 0).collect(),
            position: 0,
        }
    }
}

impl io::Read for Concatenation {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some(source) = self.waiting.front() else {
            return Ok(0);
        };
        let count = (source.length - self.position).min(into.len() as u64) as usize;
        source.bytes.read_at(self.position, &mut into[..count])?;
        self.position += count as u64;
        if self.position == source.length {
            self.waiting.pop_front();
            self.position = 0;
        }
        Ok(count)
    }
}

struct InMemory<B>(B);

impl<B: AsRef<[u8]> + Send + Sync> ByteSource for InMemory<B> {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let bytes = self.0.as_ref();
        let start = usize::try_from(offset).unwrap_or(usize::MAX);
        let Some(wanted) = bytes.get(start..start.saturating_add(into.len())) else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        into.copy_from_slice(wanted);
        Ok(())
    }
}

struct OnDisk {
    path: PathBuf,
    file: Option<File>,
    stamp: FileStamp,
}

/// Opening a pipe would block, so the kind of file is checked first.
fn open_regular(path: &Path) -> io::Result<File> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "it is not a regular file",
        ));
    }
    File::open(path)
}

/// What shows that a file has been written to.
#[derive(Clone, Copy, PartialEq)]
struct FileStamp {
    length: u64,
    modified: Option<SystemTime>,
}

impl FileStamp {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            length: metadata.len(),
            modified: metadata.modified().ok(),
        })
    }
}

impl OnDisk {
    fn read_from(&self, file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let outcome = read_exact_at(file, offset, into);
        // Bytes from a file that was overwritten would be another model's weights.
        if FileStamp::of(file)? == self.stamp {
            outcome
        } else {
            Err(io::Error::other("it has changed since it was opened"))
        }
    }
}

impl ByteSource for OnDisk {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        match &self.file {
            Some(file) => self.read_from(file, offset, into),
            None => open_regular(&self.path).and_then(|file| self.read_from(&file, offset, into)),
        }
        .map_err(|error| io::Error::new(error.kind(), format!("{:?}: {error}", self.path)))
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, into, offset)
}

#[cfg(not(unix))]
fn read_exact_at(mut file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    use std::io::{Read, Seek};
    static CURSOR: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = CURSOR
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner);
    file.seek(io::SeekFrom::Start(offset))?;
    file.read_exact(into)
}
