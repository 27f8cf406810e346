//! The state folder: the store, the lock that keeps a second daemon out, and what the CLI needs to find the first.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

#[derive(Clone, Debug)]
pub struct StateFolder(PathBuf);

/// The kernel lets go of it when the process ends, however it ends.
#[derive(Debug)]
pub struct FolderLock {
    _file: File,
}

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("another fleetup is already running on the state folder {}; stop it, or give this one its own --state", .0.display())]
    Taken(PathBuf),
    #[error("cannot use the state folder {}: {}", .0.display(), .1)]
    Io(PathBuf, io::Error),
}

impl StateFolder {
    pub fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn database_path(&self) -> PathBuf {
        self.0.join("fleetup.db")
    }

    pub fn token_path(&self) -> PathBuf {
        self.0.join("token")
    }

    /// Creates the folder if it is not there.
    pub async fn lock(&self) -> Result<FolderLock, LockError> {
        let failed = |error| LockError::Io(self.0.clone(), error);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(failed)?;
        let file = File::create(self.0.join("lock")).map_err(failed)?;
        // A CLI command holds the lock for a moment, to learn whether a daemon runs.
        for _ in 0..20 {
            match file.try_lock() {
                Ok(()) => {
                    // An address from before may by now be someone else's.
                    fs::remove_file(self.0.join("address")).ok();
                    return Ok(FolderLock { _file: file });
                }
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(50)).await,
                Err(TryLockError::Error(error)) => return Err(failed(error)),
            }
        }
        Err(LockError::Taken(self.0.clone()))
    }

    /// The URL of the daemon that holds this folder, if one does.
    pub fn daemon_url(&self) -> Option<String> {
        let lock = File::open(self.0.join("lock")).ok()?;
        matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)).then_some(())?;
        Some(fs::read_to_string(self.0.join("address")).ok()?.trim().to_owned())
    }

    pub fn write_daemon_url(&self, url: &str) -> io::Result<()> {
        self.write_private(&self.0.join("address"), url)
    }

    /// Writes a line to a file of mode 0600, whole or not at all.
    pub fn write_private(&self, path: &Path, line: &str) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        writeln!(file, "{line}")?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    }
}
