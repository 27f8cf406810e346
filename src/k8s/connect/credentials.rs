//! A kubeconfig's user as plain credentials with an expiry.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue};
use jiff::{SignedDuration, Timestamp};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::Url;

use super::{
    blocking,
    entries::{ClusterEntry, UserEntry, data_or_file, read_file},
    exec_plugin, oidc,
};

/// As often as kubectl reads a token file or a certificate file again.
const FILE_LIFE: SignedDuration = SignedDuration::from_mins(1);
const EXPIRY_MARGIN: SignedDuration = SignedDuration::from_secs(30);

#[derive(Default)]
pub struct Credentials {
    pub token: Option<String>,
    /// `user:password`.
    basic: Option<String>,
    pub certificate: Option<ClientCertificate>,
    pub expires_at: Option<Timestamp>,
}

/// Both in PEM.
pub struct ClientCertificate {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
}

impl Credentials {
    /// `authority` is the cluster's, in PEM.
    pub async fn fetch(user: UserEntry, cluster: &ClusterEntry, authority: Option<&[u8]>) -> Result<Self, String> {
        let (mut own, user) = blocking(move || Ok((Self::written_in(&user)?, user))).await?;
        let has_header = own.token.is_some() || own.basic.is_some();
        match (&user.exec, &user.auth_provider) {
            (Some(_), Some(_)) => return Err("the kubeconfig's user has both exec and auth-provider; keep one".into()),
            (Some(plugin), None) if !has_header && own.certificate.is_none() => {
                let issued = exec_plugin::run(plugin, cluster, authority).await?;
                own.token = issued.token;
                own.certificate = issued.certificate;
                own.expire_before(issued.expires_at);
            }
            (None, Some(provider)) if provider.name != "oidc" => {
                let name = &provider.name;
                return Err(format!("kubectl has no auth-provider {name:?}; use the provider's exec plugin"));
            }
            (None, Some(provider)) if !has_header => {
                let (token, expires_at) = oidc::id_token(&provider.config).await?;
                own.token = Some(token);
                own.expire_before(Some(expires_at));
            }
            _ => {}
        }
        Ok(own)
    }

    /// Blocks. Those that the entry holds, or names the files of.
    fn written_in(user: &UserEntry) -> Result<Self, String> {
        let mut own = Self::default();
        if !user.token_file.is_empty() {
            match token_in(&user.token_file) {
                Ok(token) => own.token = Some(token),
                Err(why) if user.token.is_empty() => return Err(why),
                Err(_) => {}
            }
        }
        if own.token.is_none() && !user.token.is_empty() {
            own.token = Some(user.token.clone());
        }
        if !user.username.is_empty() {
            if own.token.is_some() {
                return Err("the kubeconfig's user has both a token and a username; keep one".into());
            }
            own.basic = Some(format!("{}:{}", user.username, user.password));
        }
        if let Some(chain) =
            data_or_file("client-certificate", &user.client_certificate_data, &user.client_certificate)?
        {
            let key = data_or_file("client-key", &user.client_key_data, &user.client_key)?;
            let key = key.ok_or("the kubeconfig's user has a client-certificate and no client-key")?;
            own.certificate = Some(ClientCertificate { chain, key });
        }
        if !user.token_file.is_empty() || !user.client_certificate.is_empty() {
            own.expires_at = Timestamp::now().checked_add(FILE_LIFE).ok();
        }
        Ok(own)
    }

    fn expire_before(&mut self, expiry: Option<Timestamp>) {
        let Some(expiry) = expiry else { return };
        let margin = EXPIRY_MARGIN.min(expiry.duration_since(Timestamp::now()) / 2);
        let renew_at = expiry.checked_sub(margin).unwrap_or(expiry);
        self.expires_at = Some(self.expires_at.map_or(renew_at, |at| at.min(renew_at)));
    }

    /// As in kubectl, a user in the server's URL wins.
    pub fn authorization(&self, server: &Url) -> Result<Option<HeaderValue>, String> {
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

fn token_in(path: &str) -> Result<String, String> {
    match String::from_utf8_lossy(&read_file("the token file", path)?).trim() {
        "" => Err(format!("the token file {path} is empty")),
        token => Ok(token.to_owned()),
    }
}

fn header_value(what: &str, text: &str) -> Result<HeaderValue, String> {
    HeaderValue::from_bytes(text.as_bytes())
        .map_err(|_| format!("{what} has a newline or another control character, which no header may have"))
}

pub fn impersonation(user: &UserEntry) -> Result<HeaderMap, String> {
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
        return Err("the kubeconfig's user has as-uid, as-groups or as-user-extra without `as`".into());
    }
    let mut headers = HeaderMap::new();
    for (name, value) in pairs {
        let name = HeaderName::try_from(name).map_err(|_| "a key of as-user-extra is too long")?;
        let value = header_value("a name to impersonate", value)?;
        headers.try_append(name, value).map_err(|_| "as-user-extra has too many keys")?;
    }
    Ok(headers)
}
