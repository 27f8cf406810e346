//! The sign-ins that `fleetup login` keeps: one private file for each daemon.

use std::{env, fs, path::PathBuf};

use anyhow::Context;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::clients::oidc::hash_base64;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedSignIn {
    server: String,
    secret: String,
    expires_at: Timestamp,
}

fn folder() -> anyhow::Result<PathBuf> {
    let config = env::var_os("XDG_CONFIG_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let config = config.or_else(|| Some(env::home_dir()?.join(".config")));
    Ok(config.context("there is no home folder to keep the sign-in in; set HOME")?.join("fleetup/sign-ins"))
}

fn path(server: &Url) -> anyhow::Result<PathBuf> {
    Ok(folder()?.join(hash_base64(server.as_str())))
}

/// `None` if there is no sign-in for this daemon, or it has expired.
pub fn secret_for(server: &Url) -> Option<String> {
    let saved: SavedSignIn = serde_json::from_slice(&fs::read(path(server).ok()?).ok()?).ok()?;
    (saved.expires_at > Timestamp::now()).then_some(saved.secret)
}

pub fn save(server: &Url, secret: String, expires_at: Timestamp) -> anyhow::Result<()> {
    let folder = folder()?;
    let write = || {
        fs::create_dir_all(&folder)?;
        // A temporary file has the mode 0600.
        let file = tempfile::NamedTempFile::new_in(&folder)?;
        serde_json::to_writer(&file, &SavedSignIn { server: server.to_string(), secret, expires_at })?;
        file.persist(path(server)?)?;
        anyhow::Ok(())
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))
}

pub fn forget(server: &Url) -> anyhow::Result<()> {
    Ok(fs::remove_file(path(server)?)?)
}
