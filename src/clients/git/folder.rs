//! The private, temporary folder that holds this process's clones.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use tempfile::TempDir;

const PREFIX: &str = "fleetup-git-";
const LOCK_FILE: &str = "lock";

/// The folder, and the lock that shows that its process is alive.
static FOLDER: Mutex<Option<(TempDir, File)>> = Mutex::new(None);

/// A new, empty folder for one clone. Blocks.
pub fn new_clone_folder() -> io::Result<PathBuf> {
    let mut current = FOLDER.lock().unwrap_or_else(PoisonError::into_inner);
    let (folder, _) = match current.take() {
        Some(existing) => current.insert(existing),
        None => current.insert(create()?),
    };
    Ok(TempDir::new_in(folder.path())?.keep())
}

/// Call this before the process exits.
pub fn remove_clones() {
    FOLDER.lock().unwrap_or_else(PoisonError::into_inner).take();
}

fn create() -> io::Result<(TempDir, File)> {
    remove_abandoned()?;
    let folder = tempfile::Builder::new().prefix(PREFIX).permissions(fs::Permissions::from_mode(0o700)).tempdir()?;
    // The file is locked before it gets its name, so that no other process takes this folder for abandoned.
    let lock = tempfile::NamedTempFile::new_in(folder.path())?;
    lock.as_file().lock()?;
    let lock = lock.persist(folder.path().join(LOCK_FILE))?;
    Ok((folder, lock))
}

/// Removes the folders of processes that were killed.
fn remove_abandoned() -> io::Result<()> {
    let user = rustix::process::geteuid().as_raw();
    for entry in fs::read_dir(std::env::temp_dir())?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.metadata().is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == user)
            && File::open(entry.path().join(LOCK_FILE)).is_ok_and(|lock| lock.try_lock().is_ok())
        {
            fs::remove_dir_all(entry.path()).ok();
        }
    }
    Ok(())
}
