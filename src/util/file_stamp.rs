//! Tells whether a file has changed, without reading it.

use std::{os::unix::fs::MetadataExt, path::Path};

/// A file's inode, size and change time. Links are followed, so a ConfigMap update shows, as does an editor's rename.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileStamp(Option<(u64, u64, i64, i64)>);

impl FileStamp {
    pub fn of(path: &Path) -> Self {
        Self(path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
    }
}
