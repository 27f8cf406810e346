//! The `cluster` and `user` entries of a kubeconfig. As in kubectl, a null or an empty text counts as left out.

use std::{collections::BTreeMap, fs::File, io::Read};

use base64::{
    Engine, alphabet,
    engine::{GeneralPurpose, general_purpose::PAD},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

/// Of a certificate, a key or a token. The system's whole list of authorities takes a twentieth of it.
const MAX_FILE: u64 = 4 << 20;
const BASE64: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct ClusterEntry {
    pub server: String,
    pub tls_server_name: String,
    pub insecure_skip_tls_verify: bool,
    pub certificate_authority: String,
    pub certificate_authority_data: String,
    pub proxy_url: String,
    pub disable_compression: bool,
    pub extensions: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct UserEntry {
    pub client_certificate: String,
    pub client_certificate_data: String,
    pub client_key: String,
    pub client_key_data: String,
    pub token: String,
    #[serde(rename = "tokenFile")]
    pub token_file: String,
    pub username: String,
    pub password: String,
    pub r#as: String,
    pub as_uid: String,
    pub as_groups: Vec<String>,
    pub as_user_extra: BTreeMap<String, Vec<String>>,
    pub auth_provider: Option<AuthProvider>,
    pub exec: Option<ExecEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AuthProvider {
    pub name: String,
    pub config: BTreeMap<String, String>,
}

#[derive(Default, Deserialize, serde::Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExecEntry {
    pub api_version: String,
    pub command: String,
    pub args: Vec<Option<String>>,
    pub env: Vec<Variable>,
    pub install_hint: String,
    pub provide_cluster_info: bool,
    pub interactive_mode: String,
}

#[derive(Default, Deserialize, serde::Serialize)]
#[serde(default)]
pub struct Variable {
    pub name: String,
    pub value: Option<String>,
}

impl ExecEntry {
    pub fn arguments(&self) -> impl Iterator<Item = &str> {
        self.args.iter().map(|argument| argument.as_deref().unwrap_or_default())
    }
}

impl ClusterEntry {
    /// In PEM.
    pub fn authority(&self) -> Result<Option<Vec<u8>>, String> {
        data_or_file("certificate-authority", &self.certificate_authority_data, &self.certificate_authority)
    }
}

/// `kind` is `cluster` or `user`. The parser's own message would quote values, so the error names only the key.
pub fn parse<T: DeserializeOwned>(kind: &str, entry: &Value) -> Result<T, String> {
    let mut without_nulls = json!({});
    if !entry.is_null() {
        json_patch::merge(&mut without_nulls, entry);
    }
    T::deserialize(&without_nulls).map_err(|_| {
        let mut fields = without_nulls.as_object().into_iter().flatten();
        match fields.find(|(key, value)| T::deserialize(json!({*key: value})).is_err()) {
            Some((key, _)) => format!("{key} of the kubeconfig's {kind} has a value of the wrong type"),
            None => format!("the kubeconfig's {kind} is not a map"),
        }
    })
}

/// Blocks. The content of `KEY-data`, or of the file that `KEY` names.
pub fn data_or_file(key: &str, data: &str, file: &str) -> Result<Option<Vec<u8>>, String> {
    match (data, file) {
        ("", "") => Ok(None),
        ("", file) => read_file(key, file).map(Some),
        (data, "") => match BASE64.decode(data.replace(['\r', '\n'], "")) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(_) => Err(format!("{key}-data is not base64")),
        },
        _ => Err(format!("the kubeconfig has both {key} and {key}-data; keep one")),
    }
}

/// Blocks.
pub fn read_file(key: &str, path: &str) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
    match read {
        Ok(size) if size as u64 > MAX_FILE => Err(format!("{key} {path} is over the limit of {} MiB", MAX_FILE >> 20)),
        Ok(_) => Ok(bytes),
        Err(error) => Err(format!("cannot read {key} {path}: {error}")),
    }
}
