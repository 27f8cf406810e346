//! Clusters that a hub knows of, and the Secrets there that lead to them.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    domain::types::names::Labels,
    k8s::{
        client::Client,
        connect::{
            entries::{ClusterEntry, UserEntry, Variable},
            kubeconfig::{Context, Endpoint},
        },
        connection::Connection,
        read::{Filter, Reader},
    },
    metrics::daemon::DaemonMetrics,
};

/// The best first.
pub const CLUSTER_API: [&str; 2] = ["cluster.x-k8s.io/v1beta2", "cluster.x-k8s.io/v1beta1"];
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Hub {
    ClusterApi,
    ArgoCd,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Query {
    pub kind: Hub,
    pub hub: Endpoint,
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registered {
    pub name: String,
    pub labels: Labels,
    pub secret: HubSecret,
}

/// It is read for each new connection, and never kept.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HubSecret {
    pub kind: Hub,
    pub namespace: String,
    pub name: String,
    /// The exec plugins that it may name.
    pub plugins: Vec<String>,
    /// The UID of the object that stands for the cluster in the hub.
    #[serde(default)]
    pub object: Option<String>,
}

fn field(secret: &Secret, key: &str) -> String {
    let bytes = secret.data.as_ref().and_then(|data| data.get(key));
    bytes.map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()).unwrap_or_default()
}

impl Query {
    /// The name under which what it finds is stored.
    pub fn key(&self) -> String {
        json!([self.kind, self.hub.address(), self.namespace]).to_string()
    }

    pub async fn ask(&self, metrics: &DaemonMetrics) -> Result<Vec<Registered>, String> {
        let client = Connection::new(self.hub.clone(), metrics.clone()).client().await;
        let mut reader = Reader::new(client.map_err(|error| error.to_string())?);
        match self.kind {
            Hub::ClusterApi => self.of_cluster_api(&mut reader).await,
            Hub::ArgoCd => self.of_argo_cd(&mut reader).await,
        }
        .map_err(|error| error.to_string())
    }

    fn registered(&self, object: &impl ResourceExt, name: String, secret: String) -> Registered {
        let (namespace, mut labels) = (object.namespace().unwrap_or_default(), object.labels().clone());
        labels.insert("fleetup.io/namespace".into(), namespace.clone());
        Registered {
            name,
            labels,
            secret: HubSecret { kind: self.kind, namespace, name: secret, plugins: Vec::new(), object: object.uid() },
        }
    }

    async fn of_cluster_api(&self, reader: &mut Reader) -> anyhow::Result<Vec<Registered>> {
        for version in CLUSTER_API {
            let Some(kind) = reader.kind(version, "Cluster").await? else { continue };
            let all = reader.list_any(&kind, self.namespace.as_deref().unwrap_or_default(), Filter::All).await?;
            let alive = all.iter().filter(|it| it.metadata.deletion_timestamp.is_none());
            return Ok(alive.map(|it| self.registered(&**it, it.name_any(), it.name_any() + "-kubeconfig")).collect());
        }
        anyhow::bail!("the hub has no kind Cluster in {}", CLUSTER_API.join(" or "))
    }

    async fn of_argo_cd(&self, reader: &mut Reader) -> anyhow::Result<Vec<Registered>> {
        let filter = Filter::Labels("argocd.argoproj.io/secret-type=cluster".into());
        let all = reader.list::<Secret>(self.namespace.as_deref().unwrap_or("argocd"), filter).await?;
        // From outside, that address is no cluster, or the wrong one.
        let outside = all.iter().filter(|it| !field(it, "server").starts_with("https://kubernetes.default.svc"));
        let name = |it: &Secret| Some(field(it, "name")).filter(|name| !name.is_empty()).unwrap_or(it.name_any());
        Ok(outside.map(|it| self.registered(&**it, name(it), it.name_any())).collect())
    }
}

/// Argo CD's `config`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Argo {
    bearer_token: Value,
    username: Value,
    password: Value,
    proxy_url: Value,
    tls_client_config: Value,
    aws_auth_config: Value,
    exec_provider_config: Value,
}

impl Argo {
    fn plugin(&self) -> Value {
        let (aws, mut plugin) = (&self.aws_auth_config, self.exec_provider_config.clone());
        if aws.is_object() {
            let flags = [("--cluster-name", "clusterName"), ("--role-arn", "roleARN"), ("--profile", "profile")];
            let flags = flags
                .into_iter()
                .filter_map(|(flag, key)| Some([flag, aws[key].as_str().filter(|it| !it.is_empty())?]));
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

    fn context(&self, server: &str) -> Context {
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
        Context::new(cluster, user)
    }
}

impl HubSecret {
    pub async fn read(&self, hub: Client) -> Result<Context, String> {
        let title = format!("the Secret {}/{} in the hub", self.namespace, self.name);
        let secret =
            Reader::new(hub).fetch::<Secret>(&self.namespace, &self.name).await.map_err(|it| it.to_string())?;
        let secret = secret.ok_or_else(|| format!("{title} is not there"))?;
        let context = match self.kind {
            Hub::ClusterApi => Context::current_in(&field(&secret, "value")),
            // The parser's own message could quote a key.
            Hub::ArgoCd => match serde_json::from_str::<Argo>(&field(&secret, "config")) {
                Ok(config) => Ok(config.context(&field(&secret, "server"))),
                Err(_) => Err("has no valid config".to_owned()),
            },
        };
        let context = context.map_err(|why| format!("{title} {why}"))?;
        match self.objection(&context.cluster()?, &context.user()?) {
            Some(why) => Err(format!("{title} {why}")),
            None => Ok(context),
        }
    }

    /// Whoever can write the Secret must not get to run a program here, or to have a file of ours sent to them.
    fn objection(&self, cluster: &ClusterEntry, user: &UserEntry) -> Option<String> {
        let files = [&cluster.certificate_authority, &user.token_file, &user.client_certificate, &user.client_key];
        if files.iter().any(|file| !file.is_empty()) || user.auth_provider.is_some() {
            return Some("names a local file or an auth-provider, which a hub may not".into());
        }
        let plugin = user.exec.as_ref()?;
        let argv: Vec<_> = [plugin.command.as_str()].into_iter().chain(plugin.arguments()).collect();
        let allows = |entry: &String| {
            !entry.trim().is_empty() && argv.starts_with(&entry.split_whitespace().collect::<Vec<_>>())
        };
        if !self.plugins.iter().any(allows) {
            let program = &plugin.command;
            return Some(format!(
                "names the exec plugin {program:?} in a way that the setting exec_plugins does not allow"
            ));
        }
        plugin.env.iter().find_map(|Variable { name, value }| {
            let host = value.as_deref().unwrap_or_default().trim_end_matches('/');
            if !PLUGIN_VARIABLES.contains(&name.as_str()) {
                Some(format!("sets {name:?} for its exec plugin; it may set only {}", PLUGIN_VARIABLES.join(", ")))
            } else if name == AUTHORITY_HOST && !AUTHORITY_HOSTS.contains(&host) {
                Some(format!("sets {name} to none of {}", AUTHORITY_HOSTS.join(", ")))
            } else {
                None
            }
        })
    }
}
