//! The desired state: the fleet file after it has been resolved, and the differences between two such files.

pub mod config_revision;
pub mod edit;
pub mod fleet;
pub mod rollout;
pub mod selector_matches;
pub mod upgrade_path;
