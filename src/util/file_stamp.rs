//! Telling whether a file has changed, without reading it.

use std::{os::unix::fs::MetadataExt, path::Path};

/// Links are followed, so a ConfigMap's swap shows, as does an editor's rename.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp(Option<(u64, u64, i64, i64)>);

impl Stamp {
    pub fn of(path: &Path) -> Self {
        Self(path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
    }
}
