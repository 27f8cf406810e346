//! The `cluster` and `user` entries of a kubeconfig. As in kubectl, a null or an empty text counts as left out.

use std::{collections::BTreeMap, fs::File, io::Read};

use base64::{
    Engine, alphabet,
    engine::{GeneralPurpose, general_purpose::PAD},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::error::KubeconfigError;

/// The largest certificate, key or token file. The system's whole list of CAs is a twentieth of this size.
const MAX_FILE_BYTES: u64 = 4 << 20;
const BASE64: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));

/// A kubeconfig's `cluster`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct KubeconfigCluster {
    pub server: String,
    pub tls_server_name: String,
    pub insecure_skip_tls_verify: bool,
    pub certificate_authority: String,
    pub certificate_authority_data: String,
    pub proxy_url: String,
    pub disable_compression: bool,
    pub extensions: Vec<Value>,
}

/// A kubeconfig's `user`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct KubeconfigUser {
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
    pub exec: Option<KubeconfigExec>,
}

/// A user's `auth-provider`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AuthProvider {
    pub name: String,
    pub config: BTreeMap<String, String>,
}

/// A user's `exec`: a program that prints credentials.
#[derive(Default, Deserialize, serde::Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeconfigExec {
    pub api_version: String,
    pub command: String,
    pub args: Vec<Option<String>>,
    pub env: Vec<ExecVariable>,
    pub install_hint: String,
    pub provide_cluster_info: bool,
    pub interactive_mode: String,
}

/// An environment variable of an exec plugin.
#[derive(Default, Deserialize, serde::Serialize)]
#[serde(default)]
pub struct ExecVariable {
    pub name: String,
    pub value: Option<String>,
}

impl KubeconfigExec {
    pub fn arguments(&self) -> impl Iterator<Item = &str> {
        self.args.iter().map(|argument| argument.as_deref().unwrap_or_default())
    }
}

impl KubeconfigCluster {
    /// The cluster's CA, in PEM. Blocks on a file read.
    pub fn authority(&self) -> Result<Option<Vec<u8>>, KubeconfigError> {
        data_or_file("certificate-authority", &self.certificate_authority_data, &self.certificate_authority)
    }
}

/// `kind` is `cluster` or `user`. The parser's own message would quote values, so the error names only the key.
pub fn parse<T: DeserializeOwned>(kind: &'static str, entry: &Value) -> Result<T, KubeconfigError> {
    let mut without_nulls = json!({});
    if !entry.is_null() {
        json_patch::merge(&mut without_nulls, entry);
    }
    T::deserialize(&without_nulls).map_err(|_| {
        let mut fields = without_nulls.as_object().into_iter().flatten();
        match fields.find(|(key, value)| T::deserialize(json!({*key: value})).is_err()) {
            Some((key, _)) => KubeconfigError::WrongType { kind, key: key.clone() },
            None => KubeconfigError::NotAMap(kind),
        }
    })
}

/// The content of `KEY-data`, or of the file that `KEY` names. Blocks on a file read.
pub fn data_or_file(key: &'static str, data: &str, file: &str) -> Result<Option<Vec<u8>>, KubeconfigError> {
    match (data, file) {
        ("", "") => Ok(None),
        ("", file) => read_file(key, file).map(Some),
        (data, "") => match BASE64.decode(data.replace(['\r', '\n'], "")) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(_) => Err(KubeconfigError::NotBase64(key)),
        },
        _ => Err(KubeconfigError::DataAndFile(key)),
    }
}

/// Reads the file that `key` names, blocking.
pub fn read_file(key: &'static str, path: &str) -> Result<Vec<u8>, KubeconfigError> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    match read {
        Ok(size) if size as u64 > MAX_FILE_BYTES => {
            Err(KubeconfigError::NamedFileTooLarge { key, path: path.to_owned(), max_mebibytes: MAX_FILE_BYTES >> 20 })
        }
        Ok(_) => Ok(bytes),
        Err(cause) => Err(KubeconfigError::ReadNamedFile { key, path: path.to_owned(), cause }),
    }
}
