//! Finding a context in kubeconfig files, as kubectl does.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    entries::{self, KubeconfigCluster, KubeconfigUser},
    error::{KubeconfigError, KubeconfigSyntaxError},
    hub_secret::{HubSecret, HubSecretError},
};
use crate::{
    domain::types::names::short_hash,
    schema::{scalars::or_empty, yaml},
    util::file_stamp::FileStamp,
};

/// Room for 20,000 clusters, each with a certificate authority and a client certificate.
const MAX_BYTES: u64 = 128 << 20;

/// Where a cluster's address and credentials are. It holds no secret, so an attempt can store it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub kubeconfigs: Vec<PathBuf>,
    pub context: String,
    /// If set, `kubeconfigs` and `context` lead to a hub, and this Secret in the hub has the cluster's kubeconfig.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<HubSecret>,
}

impl Endpoint {
    pub fn new(kubeconfigs: Vec<PathBuf>, context: &str) -> Self {
        Self { kubeconfigs, context: context.to_owned(), secret: None }
    }

    /// A key that is equal for two endpoints that name the same files, context and Secret.
    pub fn address(&self) -> String {
        let secret =
            self.secret.as_ref().map(|secret| format!("/{}/{}", secret.namespace, secret.name)).unwrap_or_default();
        let files: Vec<_> = self.kubeconfigs.iter().map(|file| file.to_string_lossy()).collect();
        format!("{}/{}{secret}", short_hash(&files.join(":")), self.context)
    }
}

/// The files that kubectl would read.
pub fn default_paths() -> Vec<PathBuf> {
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let paths: Vec<_> = std::env::split_paths(&listed).filter_map(|path| std::path::absolute(path).ok()).collect();
    if paths.is_empty() {
        std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect()
    } else {
        paths
    }
}

/// An entry's body as JSON. It is parsed only when it is used, so a bad entry hurts only its own contexts.
#[derive(Default, Deserialize)]
#[serde(from = "Value")]
struct EntryBody(Box<str>);

impl From<Value> for EntryBody {
    fn from(value: Value) -> Self {
        // The copy has no spare capacity, which would add up over thousands of clusters.
        Self(value.to_string().as_str().into())
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedEntry {
    name: Option<String>,
    cluster: EntryBody,
    user: EntryBody,
    context: EntryBody,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct KubeconfigDocument {
    current_context: Option<String>,
    #[serde(deserialize_with = "or_empty")]
    clusters: Vec<Option<NamedEntry>>,
    #[serde(deserialize_with = "or_empty")]
    users: Vec<Option<NamedEntry>>,
    #[serde(deserialize_with = "or_empty")]
    contexts: Vec<Option<NamedEntry>>,
}

/// Entries by name. `None` stands for a name that one list has twice.
type Entries = HashMap<String, Option<EntryBody>>;

/// One kubeconfig file, with its entries by name.
#[derive(Default)]
struct KubeconfigIndex {
    /// The folder that the file's relative paths start from.
    folder: PathBuf,
    current_context: Option<String>,
    context_names: Vec<String>,
    contexts: Entries,
    clusters: Entries,
    users: Entries,
}

impl KubeconfigIndex {
    fn parse(text: &str) -> Result<Self, KubeconfigSyntaxError> {
        let mut indexed = Self::default();
        if let Ok(only) = serde_json::from_str(text) {
            indexed.add(only);
            return Ok(indexed);
        }
        let mut options = yaml::untyped_options();
        options.duplicate_keys = serde_saphyr::DuplicateKeyPolicy::LastWins;
        let mut bytes = text.as_bytes();
        for (position, document) in serde_saphyr::read_with_options(&mut bytes, options).enumerate() {
            match document {
                Ok(document) => indexed.add(document),
                // kubectl reads only the first document.
                Err(_) if position > 0 => break,
                Err(error) => {
                    return Err(KubeconfigSyntaxError { line: error.location().map(|location| location.line()) });
                }
            }
        }
        Ok(indexed)
    }

    fn add(&mut self, document: KubeconfigDocument) {
        let names = document.contexts.iter().flatten().filter_map(|entry| entry.name.clone());
        self.context_names.extend(names.filter(|name| !name.is_empty()));
        self.current_context = self.current_context.take().or(document.current_context);
        index(&mut self.contexts, document.contexts, |entry| entry.context);
        index(&mut self.clusters, document.clusters, |entry| entry.cluster);
        index(&mut self.users, document.users, |entry| entry.user);
    }
}

/// Adds the entries of one document. For a name that is known already, the earlier document wins.
fn index(known: &mut Entries, list: Vec<Option<NamedEntry>>, body: fn(NamedEntry) -> EntryBody) {
    let mut own = Entries::new();
    for mut entry in list.into_iter().flatten() {
        let name = entry.name.take().unwrap_or_default();
        own.entry(name).and_modify(|twice| *twice = None).or_insert(Some(body(entry)));
    }
    for (name, body) in own {
        known.entry(name).or_insert(body);
    }
}

/// Thousands of clusters may share one file, which is parsed once for as long as it stays the same.
static PARSED: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

/// Each file has its own lock, so that concurrent callers parse the file once, and a dead mount blocks no other file.
type Cache = HashMap<PathBuf, Arc<Mutex<Option<(FileStamp, Arc<KubeconfigIndex>)>>>>;

fn read(path: &Path) -> Result<Arc<KubeconfigIndex>, KubeconfigError> {
    let entry = PARSED.lock().unwrap_or_else(PoisonError::into_inner).entry(path.to_owned()).or_default().clone();
    let mut entry = entry.lock().unwrap_or_else(PoisonError::into_inner);
    let stamp = FileStamp::of(path);
    if let Some((_, indexed)) = entry.as_ref().filter(|(seen, _)| *seen == stamp) {
        return Ok(indexed.clone());
    }
    let mut bytes = Vec::new();
    let size = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if size.map_err(|cause| KubeconfigError::Read { path: path.to_owned(), cause })? as u64 > MAX_BYTES {
        return Err(KubeconfigError::TooLarge { path: path.to_owned(), max_mebibytes: MAX_BYTES >> 20 });
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let indexed =
        KubeconfigIndex::parse(&text).map_err(|cause| KubeconfigError::Syntax { path: path.to_owned(), cause })?;
    let indexed = KubeconfigIndex { folder: path.parent().unwrap_or(path).to_owned(), ..indexed };
    Ok(entry.insert((stamp, Arc::new(indexed))).1.clone())
}

/// Relative paths start at the kubeconfig. A plugin with a bare name is looked for on the PATH.
fn resolve_paths(entry: &mut Value, folder: &Path) {
    for pointer in ["/certificate-authority", "/client-certificate", "/client-key", "/tokenFile", "/exec/command"] {
        if let Some(Value::String(path)) = entry.pointer_mut(pointer)
            && !path.is_empty()
            && (pointer != "/exec/command" || path.contains('/'))
        {
            *path = folder.join(&*path).to_string_lossy().into_owned();
        }
    }
}

/// One context with its cluster and its user, as they are written.
pub struct KubeContext {
    name: String,
    context: Value,
    cluster: Value,
    user: Value,
}

impl KubeContext {
    pub fn new(cluster: Value, user: Value) -> Self {
        Self { name: "default".into(), context: json!({"cluster": "default", "user": "default"}), cluster, user }
    }

    /// The current context of the kubeconfig in a hub's Secret.
    pub fn current_in(text: &str) -> Result<Self, HubSecretError> {
        let indexed = KubeconfigIndex::parse(text)?;
        let name = indexed.current_context.clone().ok_or(HubSecretError::NoCurrentContext)?;
        Kubeconfigs(vec![Arc::new(indexed)]).select(&name).map_err(HubSecretError::Context)
    }

    pub fn cluster(&self) -> Result<KubeconfigCluster, KubeconfigError> {
        entries::parse("cluster", &self.cluster)
    }

    pub fn user(&self) -> Result<KubeconfigUser, KubeconfigError> {
        entries::parse("user", &self.user)
    }

    /// A hash of the server, the certificate authority and the proxy that the context names.
    pub fn destination(&self) -> String {
        let keys = ["server", "certificate-authority", "certificate-authority-data", "proxy-url"];
        short_hash(&json!(keys.map(|key| &self.cluster[key])).to_string())
    }

    /// A kubeconfig of this context alone, with its secrets.
    pub fn kubeconfig(&self) -> Value {
        let [cluster, user] = ["cluster", "user"].map(|key| self.context[key].as_str().unwrap_or_default());
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": self.name,
            "contexts": [{"name": self.name, "context": self.context}],
            "clusters": [{"name": cluster, "cluster": self.cluster}],
            "users": [{"name": user, "user": self.user}],
        })
    }
}

/// Several kubeconfigs read as one: the first file that has a name wins.
pub struct Kubeconfigs(Vec<Arc<KubeconfigIndex>>);

impl Kubeconfigs {
    /// Reads the files, blocking. As in kubectl, missing files are skipped as long as one file exists.
    pub fn read(paths: &[PathBuf]) -> Result<Self, KubeconfigError> {
        let any_exists = paths.iter().any(|path| path.exists());
        paths
            .iter()
            .filter(|path| !any_exists || path.exists())
            .map(|path| read(path))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub fn context_names(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        self.0
            .iter()
            .flat_map(|file| &file.context_names)
            .map(String::as_str)
            .filter(|name| seen.insert(*name))
            .collect()
    }

    pub fn has_context(&self, name: &str) -> bool {
        self.0.iter().any(|file| file.contexts.contains_key(name))
    }

    /// The entry of this `kind` from the first file that has its name.
    fn entry(
        &self,
        kind: &'static str,
        entries: fn(&KubeconfigIndex) -> &Entries,
        name: &str,
    ) -> Result<Option<Value>, KubeconfigError> {
        let Some((file, body)) = self.0.iter().find_map(|file| Some((file, entries(file).get(name)?))) else {
            return Ok(None);
        };
        let EntryBody(json) =
            body.as_ref().ok_or_else(|| KubeconfigError::DuplicateName { kind, name: name.to_owned() })?;
        let mut entry = serde_json::from_str(json).unwrap_or_default();
        resolve_paths(&mut entry, &file.folder);
        Ok(Some(entry))
    }

    pub fn select(&self, name: &str) -> Result<KubeContext, KubeconfigError> {
        let context = self.entry("context", |file| &file.contexts, name)?;
        let context = context.ok_or_else(|| KubeconfigError::NoContext(name.to_owned()))?;
        let [cluster_name, user_name] = ["cluster", "user"].map(|key| context[key].as_str().unwrap_or_default());
        let missing = |kind, entry: &str| KubeconfigError::MissingEntry {
            context: name.to_owned(),
            kind,
            name: entry.to_owned(),
        };
        let cluster = self.entry("cluster", |file| &file.clusters, cluster_name)?;
        let cluster = cluster.ok_or_else(|| missing("cluster", cluster_name))?;
        let user = self.entry("user", |file| &file.users, user_name)?;
        // Plain HTTP, as to `kubectl proxy`, takes no credentials.
        let needs_user = cluster["server"].as_str().is_some_and(|server| server.starts_with("https://"));
        if user.is_none() && needs_user && !user_name.is_empty() {
            return Err(missing("user", user_name));
        }
        Ok(KubeContext { name: name.to_owned(), context, cluster, user: user.unwrap_or_default() })
    }
}
