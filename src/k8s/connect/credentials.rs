//! Turns a kubeconfig's user into plain credentials with an expiry.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue};
use jiff::{SignedDuration, Timestamp};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::Url;

use super::{
    blocking,
    entries::{KubeconfigCluster, KubeconfigUser, data_or_file, read_file},
    error::{ConnectError, CredentialError},
    exec_plugin, oidc,
};

/// As often as kubectl reads a token file or a certificate file again.
const FILE_REREAD_INTERVAL: SignedDuration = SignedDuration::from_mins(1);
const EXPIRY_MARGIN: SignedDuration = SignedDuration::from_secs(30);

/// The credentials that requests carry.
#[derive(Default)]
pub struct Credentials {
    pub token: Option<String>,
    /// `user:password`.
    basic: Option<String>,
    pub certificate: Option<ClientCertificate>,
    pub expires_at: Option<Timestamp>,
}

/// A client certificate and its key, both in PEM.
pub struct ClientCertificate {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
}

impl Credentials {
    /// Reads the user's files, or asks its exec plugin or OIDC issuer. `authority` is the cluster's CA, in PEM.
    pub async fn fetch(
        user: KubeconfigUser,
        cluster: &KubeconfigCluster,
        authority: Option<&[u8]>,
    ) -> Result<Self, ConnectError> {
        let (mut credentials, user) = blocking(move || Ok((Self::from_entry(&user)?, user))).await?;
        let has_header = credentials.token.is_some() || credentials.basic.is_some();
        match (&user.exec, &user.auth_provider) {
            (Some(_), Some(_)) => return Err(CredentialError::ExecAndAuthProvider.into()),
            (Some(plugin), None) if !has_header && credentials.certificate.is_none() => {
                let issued = exec_plugin::fetch_credentials(plugin, cluster, authority).await?;
                credentials.token = issued.token;
                credentials.certificate = issued.certificate;
                credentials.expire_before(issued.expires_at);
            }
            (None, Some(provider)) if provider.name != "oidc" => {
                return Err(CredentialError::UnknownAuthProvider(provider.name.clone()).into());
            }
            (None, Some(provider)) if !has_header => {
                let (token, expires_at) = oidc::id_token(&provider.config).await?;
                credentials.token = Some(token);
                credentials.expire_before(Some(expires_at));
            }
            _ => {}
        }
        Ok(credentials)
    }

    /// The credentials that the entry holds, or whose files it names. Blocks on file reads.
    fn from_entry(user: &KubeconfigUser) -> Result<Self, ConnectError> {
        let mut credentials = Self::default();
        if !user.token_file.is_empty() {
            match read_token(&user.token_file) {
                Ok(token) => credentials.token = Some(token),
                Err(error) if user.token.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
        if credentials.token.is_none() && !user.token.is_empty() {
            credentials.token = Some(user.token.clone());
        }
        if !user.username.is_empty() {
            if credentials.token.is_some() {
                return Err(CredentialError::TokenAndUsername.into());
            }
            credentials.basic = Some(format!("{}:{}", user.username, user.password));
        }
        if let Some(chain) =
            data_or_file("client-certificate", &user.client_certificate_data, &user.client_certificate)?
        {
            let key = data_or_file("client-key", &user.client_key_data, &user.client_key)?;
            let key = key.ok_or(CredentialError::NoClientKey)?;
            credentials.certificate = Some(ClientCertificate { chain, key });
        }
        if !user.token_file.is_empty() || !user.client_certificate.is_empty() {
            credentials.expires_at = Timestamp::now().checked_add(FILE_REREAD_INTERVAL).ok();
        }
        Ok(credentials)
    }

    fn expire_before(&mut self, expiry: Option<Timestamp>) {
        let Some(expiry) = expiry else { return };
        let margin = EXPIRY_MARGIN.min(expiry.duration_since(Timestamp::now()) / 2);
        let renew_at = expiry.checked_sub(margin).unwrap_or(expiry);
        self.expires_at = Some(self.expires_at.map_or(renew_at, |at| at.min(renew_at)));
    }

    /// The `Authorization` header. As in kubectl, a user in the server's URL wins.
    pub fn authorization(&self, server: &Url) -> Result<Option<HeaderValue>, CredentialError> {
        let text = if !server.username().is_empty() {
            let pair = format!("{}:{}", server.username(), server.password().unwrap_or_default());
            format!("Basic {}", STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>()))
        } else if let Some(token) = &self.token {
            format!("Bearer {}", token.trim_end_matches(' '))
        } else if let Some(pair) = &self.basic {
            format!("Basic {}", STANDARD.encode(pair))
        } else {
            return Ok(None);
        };
        let mut value = header_value("the token", &text)?;
        value.set_sensitive(true);
        Ok(Some(value))
    }
}

fn read_token(path: &str) -> Result<String, ConnectError> {
    match String::from_utf8_lossy(&read_file("the token file", path)?).trim() {
        "" => Err(CredentialError::EmptyTokenFile(path.to_owned()).into()),
        token => Ok(token.to_owned()),
    }
}

fn header_value(source: &'static str, text: &str) -> Result<HeaderValue, CredentialError> {
    HeaderValue::from_bytes(text.as_bytes()).map_err(|_| CredentialError::ControlCharacter(source))
}

pub fn impersonation(user: &KubeconfigUser) -> Result<HeaderMap, CredentialError> {
    let mut pairs = Vec::new();
    if !user.as_uid.is_empty() {
        pairs.push(("impersonate-uid".to_owned(), &user.as_uid));
    }
    pairs.extend(user.as_groups.iter().map(|group| ("impersonate-group".to_owned(), group)));
    for (key, values) in &user.as_user_extra {
        let name = format!("impersonate-extra-{}", utf8_percent_encode(key, NON_ALPHANUMERIC));
        pairs.extend(values.iter().map(|value| (name.clone(), value)));
    }
    if !user.r#as.is_empty() {
        pairs.push(("impersonate-user".to_owned(), &user.r#as));
    } else if !pairs.is_empty() {
        return Err(CredentialError::ImpersonationWithoutUser);
    }
    let mut headers = HeaderMap::new();
    for (name, value) in pairs {
        let name = HeaderName::try_from(name).map_err(|_| CredentialError::ExtraKeyTooLong)?;
        let value = header_value("a name to impersonate", value)?;
        headers.try_append(name, value).map_err(|_| CredentialError::TooManyExtraKeys)?;
    }
    Ok(headers)
}
