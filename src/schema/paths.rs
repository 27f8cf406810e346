//! Paths in the fleet file.

use std::path::{Path, PathBuf};

/// Makes a path of the fleet file absolute.
pub type PathResolver<'a> = dyn Fn(&Path) -> PathBuf + 'a;
