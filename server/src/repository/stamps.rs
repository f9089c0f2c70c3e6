//! Tells whether files have changed. Notifications would be quicker, but network file systems and
//! Kubernetes' volumes do not send them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// How some files look. One that does not exist has no stamp.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Stamps(BTreeMap<PathBuf, Option<Stamp>>);

#[derive(Clone, PartialEq)]
struct Stamp {
    length: u64,
    modified: Option<SystemTime>,
    /// A copy may keep its time of modification, but not its inode and time of change.
    #[cfg(unix)]
    identity: (u64, i64, i64),
}

fn stamp(path: &Path) -> Option<Stamp> {
    #[cfg(unix)]
    use std::os::unix::fs::MetadataExt;
    let about = std::fs::metadata(path).ok()?;
    Some(Stamp {
        length: about.len(),
        modified: about.modified().ok(),
        #[cfg(unix)]
        identity: (about.ino(), about.ctime(), about.ctime_nsec()),
    })
}

impl Stamps {
    pub(super) fn of<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        let stamped = paths.into_iter().map(|path| (path.clone(), stamp(path)));
        Self(stamped.collect())
    }

    pub(super) fn are_current(&self) -> bool {
        *self == Self::of(self.0.keys())
    }
}
