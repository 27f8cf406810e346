//! Reads a cluster's address and credentials from a Secret in a hub: a Cluster API or Argo CD cluster.

use k8s_openapi::api::core::v1::Secret;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    entries::{ExecVariable, KubeconfigCluster, KubeconfigUser},
    error::{ConnectError, KubeconfigError, KubeconfigSyntaxError},
    kubeconfig::KubeContext,
};
use crate::k8s::{client::Client, read::Reader};

/// Any other variable, such as PATH or LD_PRELOAD, could turn an allowed plugin into another program.
const PLUGIN_VARIABLES: [&str; 15] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_STS_REGIONAL_ENDPOINTS",
    "AAD_ENVIRONMENT_NAME",
    "AAD_LOGIN_METHOD",
    "AAD_SERVICE_PRINCIPAL_CLIENT_ID",
    "AAD_SERVICE_PRINCIPAL_CLIENT_SECRET",
    AUTHORITY_HOST,
    "AZURE_CLIENT_ID",
    "AZURE_CLIENT_SECRET",
    "AZURE_FEDERATED_TOKEN_FILE",
    "AZURE_TENANT_ID",
];
const AUTHORITY_HOST: &str = "AZURE_AUTHORITY_HOST";
/// The plugin sends its token file to the authority, so that has to be one of Microsoft's.
const AUTHORITY_HOSTS: [&str; 4] = [
    "https://login.microsoftonline.com",
    "https://login.microsoftonline.us",
    "https://login.chinacloudapi.cn",
    "https://login.partner.microsoftonline.cn",
];

/// The software in a hub that keeps a Secret for each cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum HubKind {
    ClusterApi,
    ArgoCd,
}

/// Names the Secret with a cluster's credentials. The Secret is read for each new connection, and never stored.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HubSecret {
    pub kind: HubKind,
    pub namespace: String,
    pub name: String,
    /// The exec plugins that the Secret may name.
    pub plugins: Vec<String>,
    /// The UID of the object that stands for the cluster in the hub.
    #[serde(default)]
    pub object: Option<String>,
}

/// One key of a Secret as text, or an empty string.
pub fn field(secret: &Secret, key: &str) -> String {
    let bytes = secret.data.as_ref().and_then(|data| data.get(key));
    bytes.map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()).unwrap_or_default()
}

/// The key `config` of an Argo CD cluster Secret.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ArgoConfig {
    bearer_token: Value,
    username: Value,
    password: Value,
    proxy_url: Value,
    tls_client_config: Value,
    aws_auth_config: Value,
    exec_provider_config: Value,
}

impl ArgoConfig {
    fn plugin(&self) -> Value {
        let aws = &self.aws_auth_config;
        let mut plugin = self.exec_provider_config.clone();
        if aws.is_object() {
            let flags = [("--cluster-name", "clusterName"), ("--role-arn", "roleARN"), ("--profile", "profile")];
            let flags = flags
                .into_iter()
                .filter_map(|(flag, key)| Some([flag, aws[key].as_str().filter(|value| !value.is_empty())?]));
            let args: Vec<_> = ["eks", "get-token"].into_iter().chain(flags.flatten()).collect();
            return json!({"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "aws", "args": args});
        }
        if let Some(variables) = plugin["env"].as_object() {
            plugin["env"] = variables.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        }
        if plugin.is_object() {
            plugin["interactiveMode"] = "Never".into();
        }
        plugin
    }

    fn context(&self, server: &str) -> KubeContext {
        let tls = &self.tls_client_config;
        let cluster = json!({
            "server": server, "proxy-url": self.proxy_url, "certificate-authority-data": tls["caData"],
            "tls-server-name": tls["serverName"], "insecure-skip-tls-verify": tls["insecure"],
        });
        let mut user = json!({"exec": self.plugin()});
        // Argo CD uses nothing else beside a plugin.
        if user["exec"].is_null() {
            user = json!({"token": self.bearer_token, "username": self.username, "password": self.password});
        }
        user["client-certificate-data"] = tls["certData"].clone();
        user["client-key-data"] = tls["keyData"].clone();
        KubeContext::new(cluster, user)
    }
}

/// Why a hub's Secret gives no usable context. Each message continues a sentence that names the Secret.
#[derive(Debug, thiserror::Error)]
pub enum HubSecretError {
    #[error("is not there")]
    NotFound,
    #[error(transparent)]
    Syntax(#[from] KubeconfigSyntaxError),
    #[error("has no current-context")]
    NoCurrentContext,
    #[error("cannot be used: {0}")]
    Context(KubeconfigError),
    /// The parser's own message is left out, because it could quote a key.
    #[error("has no valid config")]
    ArgoConfig,
    #[error("names a local file or an auth-provider, which a hub may not")]
    LocalFile,
    #[error("names the exec plugin {0:?} in a way that the setting exec_plugins does not allow")]
    PluginNotAllowed(String),
    #[error("sets {0:?} for its exec plugin; it may set only {allowed}", allowed = PLUGIN_VARIABLES.join(", "))]
    VariableNotAllowed(String),
    #[error("sets {AUTHORITY_HOST} to none of {allowed}", allowed = AUTHORITY_HOSTS.join(", "))]
    AuthorityHostNotAllowed,
}

impl HubSecret {
    pub async fn read(&self, hub: Client) -> Result<KubeContext, ConnectError> {
        let secret = Reader::new(hub).fetch::<Secret>(&self.namespace, &self.name).await?;
        let context = secret.ok_or(HubSecretError::NotFound).and_then(|secret| self.parse(&secret));
        let in_this_secret =
            |cause| ConnectError::HubSecret { namespace: self.namespace.clone(), name: self.name.clone(), cause };
        let context = context.map_err(in_this_secret)?;
        self.check_allowed(&context.cluster()?, &context.user()?).map_err(in_this_secret)?;
        Ok(context)
    }

    fn parse(&self, secret: &Secret) -> Result<KubeContext, HubSecretError> {
        match self.kind {
            HubKind::ClusterApi => KubeContext::current_in(&field(secret, "value")),
            HubKind::ArgoCd => match serde_json::from_str::<ArgoConfig>(&field(secret, "config")) {
                Ok(config) => Ok(config.context(&field(secret, "server"))),
                Err(_) => Err(HubSecretError::ArgoConfig),
            },
        }
    }

    /// A person who can write the Secret must not be able to run a program on this machine, or to read its files.
    fn check_allowed(&self, cluster: &KubeconfigCluster, user: &KubeconfigUser) -> Result<(), HubSecretError> {
        let files = [&cluster.certificate_authority, &user.token_file, &user.client_certificate, &user.client_key];
        if files.iter().any(|file| !file.is_empty()) || user.auth_provider.is_some() {
            return Err(HubSecretError::LocalFile);
        }
        let Some(plugin) = &user.exec else { return Ok(()) };
        let argv: Vec<_> = [plugin.command.as_str()].into_iter().chain(plugin.arguments()).collect();
        let allows = |entry: &String| {
            !entry.trim().is_empty() && argv.starts_with(&entry.split_whitespace().collect::<Vec<_>>())
        };
        if !self.plugins.iter().any(allows) {
            return Err(HubSecretError::PluginNotAllowed(plugin.command.clone()));
        }
        for ExecVariable { name, value } in &plugin.env {
            if !PLUGIN_VARIABLES.contains(&name.as_str()) {
                return Err(HubSecretError::VariableNotAllowed(name.clone()));
            }
            let host = value.as_deref().unwrap_or_default().trim_end_matches('/');
            if name == AUTHORITY_HOST && !AUTHORITY_HOSTS.contains(&host) {
                return Err(HubSecretError::AuthorityHostNotAllowed);
            }
        }
        Ok(())
    }
}
