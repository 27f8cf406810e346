//! Tokens and passwords, from files and variables. Errors never quote them.

use std::{fs, path::Path};

use anyhow::{Context, bail, ensure};

use crate::config::settings::TokenSetting;

fn checked(token: &str) -> anyhow::Result<String> {
    let token = token.trim_start_matches('\u{feff}').trim();
    ensure!(!token.is_empty(), "it is empty");
    ensure!(token.chars().all(|c| c.is_ascii_graphic()), "it must be one word of printable ASCII");
    Ok(token.to_owned())
}

pub fn token_from_file(file: &Path) -> anyhow::Result<String> {
    let token = fs::read_to_string(file).map_err(Into::into).and_then(|text| checked(&text));
    token.with_context(|| format!("cannot use the token in {}", file.display()))
}

pub fn token_from_env(name: &str) -> anyhow::Result<String> {
    checked(&std::env::var(name).unwrap_or_default()).with_context(|| format!("cannot use the variable {name}"))
}

/// Blocks. `None` if neither is given.
pub fn token_from_file_or_env(file: Option<&str>, variable: Option<&str>) -> anyhow::Result<Option<String>> {
    file.map(|file| token_from_file(Path::new(file))).or_else(|| variable.map(token_from_env)).transpose()
}

/// The same for a password or a header's value, which may have spaces and any letters.
pub fn line_from_file_or_env(file: Option<&str>, variable: Option<&str>) -> anyhow::Result<Option<String>> {
    let (source, text) = match (file, variable) {
        (Some(file), _) => (file, fs::read_to_string(file).with_context(|| format!("cannot read {file}"))?),
        (None, Some(name)) => (name, std::env::var(name).unwrap_or_default()),
        (None, None) => return Ok(None),
    };
    let line = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(!line.is_empty(), "{source} is empty");
    ensure!(!line.contains(char::is_control), "{source} has more than one line, or a control character");
    Ok(Some(line.to_owned()))
}

impl TokenSetting {
    pub fn secret(&self) -> anyhow::Result<String> {
        let secret = match (&self.file, &self.env) {
            (Some(file), None) => token_from_file(file),
            (None, Some(name)) => token_from_env(name),
            _ => bail!("token {:?} needs either `file` or `env`", self.name),
        };
        secret.with_context(|| format!("{} token {:?}", self.role, self.name))
    }
}
