//! The state folder. It holds the SQLite store, the lock that keeps a second daemon out, and the address and token
//! with which the CLI reaches the running daemon.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

/// A CLI command holds the lock for a moment to learn whether a daemon runs, so a busy lock is tried again.
const LOCK_ATTEMPTS: usize = 20;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The path of a state folder, which may not exist yet.
#[derive(Clone, Debug)]
pub struct StateFolder(PathBuf);

/// The exclusive lock on a state folder. The kernel releases it when the process ends, even after a crash.
#[derive(Debug)]
pub struct FolderLock {
    _file: File,
}

/// Why a state folder could not be locked.
#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("another fleetup is already running on the state folder {}; stop that process, or give --state another folder", .0.display())]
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

    /// Where `fleetup inventory` keeps what it has last seen. Only a daemon may write to the store.
    pub fn inventory_path(&self) -> PathBuf {
        self.0.join("inventory.json")
    }

    pub fn token_path(&self) -> PathBuf {
        self.0.join("token")
    }

    /// Takes the folder's lock, and creates the folder if needed.
    pub async fn lock(&self) -> Result<FolderLock, LockError> {
        let io_error = |error| LockError::Io(self.0.clone(), error);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(io_error)?;
        let file = File::create(self.0.join("lock")).map_err(io_error)?;
        for _ in 0..LOCK_ATTEMPTS {
            match file.try_lock() {
                Ok(()) => {
                    // Another process may have taken the address of the last daemon.
                    fs::remove_file(self.0.join("address")).ok();
                    return Ok(FolderLock { _file: file });
                }
                Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY_INTERVAL).await,
                Err(TryLockError::Error(error)) => return Err(io_error(error)),
            }
        }
        Err(LockError::Taken(self.0.clone()))
    }

    /// The URL of the daemon that holds this folder's lock, or `None` if no daemon runs.
    pub fn daemon_url(&self) -> Option<String> {
        let lock = File::open(self.0.join("lock")).ok()?;
        if !matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)) {
            return None;
        }
        Some(fs::read_to_string(self.0.join("address")).ok()?.trim().to_owned())
    }

    pub fn write_daemon_url(&self, url: &str) -> io::Result<()> {
        self.write_private(&self.0.join("address"), url)
    }

    /// Atomically writes one line to a file of mode 0600.
    pub fn write_private(&self, path: &Path, line: &str) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        writeln!(file, "{line}")?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    }
}
