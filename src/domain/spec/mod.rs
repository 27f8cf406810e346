//! The desired state: the resolved fleet file, and the differences between two revisions of that file.

pub mod after;
pub mod config_revision;
pub mod edit;
pub mod fleet;
pub mod rollout;
pub mod selector_matches;
pub mod upgrade_path;
