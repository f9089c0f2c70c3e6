//! Bytes that are read by position: a file, or a buffer.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};
use std::{io, sync::Arc};

use tindra_ir::ByteSource;

use crate::error::{Error, Result};

/// So many bytes of a closed model's files are copied, and so outlast any change to the files.
pub const KEPT_IN_MEMORY: u64 = 256 << 10;
/// The most files that all models keep open. Those on workers keep theirs while they are served.
const MOST_OPEN_FILES: usize = 64;
/// File systems stamp with a clock that may advance this rarely.
const CLOCK_TICK: Duration = Duration::from_millis(10);

static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone)]
pub struct Source {
    pub bytes: Arc<dyn ByteSource>,
    pub length: u64,
    /// What `bytes` is, if it is a file.
    on_disk: Option<Arc<OnDisk>>,
}

impl Source {
    pub fn memory(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self {
            length: bytes.as_ref().len() as u64,
            bytes: Arc::new(InMemory(bytes)),
            on_disk: None,
        }
    }

    /// A file that is not kept open is opened for each read.
    pub fn open(path: &Path, keep_open: bool) -> io::Result<Self> {
        let file = open_regular(path)?;
        let stamp = FileStamp::of(&file)?;
        Ok(Self::on_disk(OnDisk {
            path: std::path::absolute(path)?,
            file: keep_open.then_some(file).and_then(KeptFile::if_allowed),
            stamp,
        }))
    }

    fn on_disk(on_disk: OnDisk) -> Self {
        let on_disk = Arc::new(on_disk);
        Self {
            length: on_disk.stamp.length,
            bytes: on_disk.clone(),
            on_disk: Some(on_disk),
        }
    }

    /// The same bytes without an open file. They are copied if `memory_left` allows it.
    pub fn closed(&self, memory_left: &mut u64) -> Self {
        let Some(on_disk) = &self.on_disk else {
            return self.clone();
        };
        if self.length <= *memory_left {
            let mut copy = vec![0; self.length as usize];
            if on_disk.read_at(0, &mut copy).is_ok() {
                *memory_left -= self.length;
                return Self::memory(copy);
            }
        }
        // A write within the same tick as the last would leave the stamp as it is.
        if let Some(Ok(age)) = on_disk.stamp.modified.map(|modified| modified.elapsed()) {
            std::thread::sleep(CLOCK_TICK.saturating_sub(age));
        }
        Self::on_disk(OnDisk {
            path: on_disk.path.clone(),
            file: None,
            stamp: on_disk.stamp,
        })
    }

    pub fn check_unchanged(&self) -> Result<()> {
        let Some(on_disk) = &self.on_disk else {
            return Ok(());
        };
        let read = on_disk.read(0, &mut []);
        read.map_err(|error| Error::read(&on_disk.path, &error))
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
    file: Option<KeptFile>,
    stamp: FileStamp,
}

/// A file that counts among the [`OPEN_FILES`].
struct KeptFile(File);

impl KeptFile {
    fn if_allowed(file: File) -> Option<Self> {
        let one_more = |open: usize| (open < MOST_OPEN_FILES).then_some(open + 1);
        OPEN_FILES.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        Some(Self(file))
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(1, Relaxed);
    }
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

/// What shows that a file has been written to, or that another has taken its name.
#[derive(Clone, Copy, PartialEq)]
struct FileStamp {
    length: u64,
    modified: Option<SystemTime>,
    identity: Identity,
}

impl FileStamp {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            length: metadata.len(),
            modified: metadata.modified().ok(),
            identity: identity(&metadata),
        })
    }
}

/// Copying can preserve a file's length and time, and a new file may get an old one's inode. But
/// nobody can set the time at which an inode last changed.
#[cfg(unix)]
type Identity = (u64, u64, i64, i64);

#[cfg(unix)]
fn identity(metadata: &fs::Metadata) -> Identity {
    use std::os::unix::fs::MetadataExt;
    (
        metadata.dev(),
        metadata.ino(),
        metadata.ctime(),
        metadata.ctime_nsec(),
    )
}

#[cfg(not(unix))]
type Identity = Option<SystemTime>;

#[cfg(not(unix))]
fn identity(metadata: &fs::Metadata) -> Identity {
    metadata.created().ok()
}

impl OnDisk {
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let reopened;
        let file = match &self.file {
            Some(kept) => &kept.0,
            None => {
                reopened = open_regular(&self.path)?;
                &reopened
            }
        };
        let outcome = read_exact_at(file, offset, into);

        // Bytes from a file that was overwritten would be another model's weights. One that has
        // stayed open is the same file, even if it has been renamed or removed.
        let mut stamp = FileStamp::of(file)?;
        if self.file.is_some() {
            stamp.identity = self.stamp.identity;
        }
        if stamp == self.stamp {
            outcome
        } else {
            Err(io::Error::other("it has changed since it was opened"))
        }
    }
}

impl ByteSource for OnDisk {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.read(offset, into)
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
