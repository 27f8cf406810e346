//! Tests that load real fleet files from a temporary folder.

mod hooks;
mod loading;
mod removed_guards;
mod truncated_files;

use std::path::Path;

use super::{Loader, fleet::Fleet, fleet_files::FleetPath, load_context::LoadContext};
use crate::schema::diagnostic::Diagnostics;

const KUBECONFIG: &str = r#"
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: u, user: {token: s3cret}}]
contexts:
  - {name: dev-1, context: {cluster: c, user: u}}
  - {name: prod-1, context: {cluster: c, user: u}}
  - {name: "arn:aws:eks:eu-west-1:1:cluster/shop", context: {cluster: c, user: u}}
"#;

/// Loads a file or a folder as `fleetup check` does.
fn load(path: &Path) -> Result<Fleet, Diagnostics> {
    let path = FleetPath { path: path.to_owned(), is_recursive: false };
    Loader { path, exec_plugins: Vec::new(), reads_git_history: false }.check(&LoadContext::default())
}
