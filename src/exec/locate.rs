//! Finds a program's file without running it.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use super::Program;

/// Why a program could not be started.
#[derive(Debug, thiserror::Error)]
pub enum LocateError {
    #[error("there is no program {}; correct its path", .0.display())]
    NoFile(PathBuf),
    #[error("{} is not executable; run `chmod +x` on it", .0.display())]
    NotExecutable(PathBuf),
    #[error("there is no program {0:?} in the PATH; install it, or write ./{0} for a file next to the fleet file")]
    NotInPath(String),
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

impl Program {
    /// The file that [`Self::to_command`] would run.
    pub fn locate(&self) -> Result<PathBuf, LocateError> {
        let name = self.name();
        if !name.contains('/') {
            let search_path = std::env::var_os("PATH").unwrap_or_default();
            let mut candidates = std::env::split_paths(&search_path).map(|folder| self.folder.join(folder).join(name));
            return candidates.find(|path| is_executable(path)).ok_or_else(|| LocateError::NotInPath(name.to_owned()));
        }
        let path: PathBuf = self.folder.join(name).components().collect();
        if is_executable(&path) {
            Ok(path)
        } else if path.exists() {
            Err(LocateError::NotExecutable(path))
        } else {
            Err(LocateError::NoFile(path))
        }
    }
}
