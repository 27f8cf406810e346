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
    entries::{self, ClusterEntry, UserEntry},
    hub_secret::HubSecret,
};
use crate::{
    domain::types::names::short_hash,
    schema::{scalars::or_empty, yaml},
    util::file_stamp::Stamp,
};

/// Room for 20,000 clusters, each with a certificate authority and a client certificate.
const MAX_BYTES: u64 = 128 << 20;

/// Where a cluster's address and credentials are. It holds no secret, so an attempt can store it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub kubeconfigs: Vec<PathBuf>,
    pub context: String,
    /// With this, the two above lead to a hub, and the Secret there to the cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<HubSecret>,
}

impl Endpoint {
    pub fn new(kubeconfigs: Vec<PathBuf>, context: &str) -> Self {
        Self { kubeconfigs, context: context.to_owned(), secret: None }
    }

    /// Equal for two that name the same files, context and Secret.
    pub fn address(&self) -> String {
        let secret = self.secret.as_ref().map(|it| format!("/{}/{}", it.namespace, it.name)).unwrap_or_default();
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
struct Body(Box<str>);

impl From<Value> for Body {
    fn from(value: Value) -> Self {
        Self(value.to_string().into())
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedEntry {
    name: Option<String>,
    cluster: Body,
    user: Body,
    context: Body,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Document {
    current_context: Option<String>,
    #[serde(deserialize_with = "or_empty")]
    clusters: Vec<Option<NamedEntry>>,
    #[serde(deserialize_with = "or_empty")]
    users: Vec<Option<NamedEntry>>,
    #[serde(deserialize_with = "or_empty")]
    contexts: Vec<Option<NamedEntry>>,
}

/// By name. `None` stands for a name that one list has twice.
type Entries = HashMap<String, Option<Body>>;

#[derive(Default)]
struct Indexed {
    /// Where its relative paths start.
    folder: PathBuf,
    current_context: Option<String>,
    context_names: Vec<String>,
    contexts: Entries,
    clusters: Entries,
    users: Entries,
}

impl Indexed {
    /// The error gives only the line, since the parser's own message would quote tokens and keys.
    fn parse(text: &str) -> Result<Self, String> {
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
                    let line = error.location().map(|at| format!(" (line {})", at.line())).unwrap_or_default();
                    return Err(format!("is not a valid kubeconfig{line}"));
                }
            }
        }
        Ok(indexed)
    }

    fn add(&mut self, document: Document) {
        let names = document.contexts.iter().flatten().filter_map(|entry| entry.name.clone());
        self.context_names.extend(names.filter(|name| !name.is_empty()));
        self.current_context = self.current_context.take().or(document.current_context);
        index(&mut self.contexts, document.contexts, |entry| entry.context);
        index(&mut self.clusters, document.clusters, |entry| entry.cluster);
        index(&mut self.users, document.users, |entry| entry.user);
    }
}

/// An earlier document wins.
fn index(known: &mut Entries, list: Vec<Option<NamedEntry>>, body: fn(NamedEntry) -> Body) {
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

/// Each file has a lock of its own, so that many who ask at once parse it once, and a dead mount holds up no other.
type Cache = HashMap<PathBuf, Arc<Mutex<Option<(Stamp, Arc<Indexed>)>>>>;

fn read(path: &Path) -> Result<Arc<Indexed>, String> {
    let entry = PARSED.lock().unwrap_or_else(PoisonError::into_inner).entry(path.to_owned()).or_default().clone();
    let (mut entry, stamp) = (entry.lock().unwrap_or_else(PoisonError::into_inner), Stamp::of(path));
    if let Some((_, indexed)) = entry.as_ref().filter(|(seen, _)| *seen == stamp) {
        return Ok(indexed.clone());
    }
    let mut bytes = Vec::new();
    let size = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if size.map_err(|error| format!("cannot read {}: {error}", path.display()))? as u64 > MAX_BYTES {
        return Err(format!("{} is over the limit of {} MiB", path.display(), MAX_BYTES >> 20));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let indexed = Indexed::parse(&text).map_err(|why| format!("{} {why}", path.display()))?;
    let indexed = Indexed { folder: path.parent().unwrap_or(path).to_owned(), ..indexed };
    Ok(entry.insert((stamp, Arc::new(indexed))).1.clone())
}

/// Relative paths start at the kubeconfig. A plugin with a bare name is looked for on the PATH.
fn anchor(entry: &mut Value, folder: &Path) {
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
pub struct Context {
    name: String,
    context: Value,
    cluster: Value,
    user: Value,
}

impl Context {
    pub fn new(cluster: Value, user: Value) -> Self {
        Self { name: "default".into(), context: json!({"cluster": "default", "user": "default"}), cluster, user }
    }

    /// The current context of a kubeconfig that is not a file.
    pub fn current_in(text: &str) -> Result<Self, String> {
        let indexed = Indexed::parse(text)?;
        let name = indexed.current_context.clone().ok_or("has no current-context")?;
        Kubeconfigs(vec![Arc::new(indexed)]).select(&name).map_err(|why| format!("cannot be used: {why}"))
    }

    pub fn cluster(&self) -> Result<ClusterEntry, String> {
        entries::parse("cluster", &self.cluster)
    }

    pub fn user(&self) -> Result<UserEntry, String> {
        entries::parse("user", &self.user)
    }

    /// A hash of the server, the certificate authority and the proxy that it names.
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

/// Several kubeconfigs read as one: the first to have a name wins.
pub struct Kubeconfigs(Vec<Arc<Indexed>>);

impl Kubeconfigs {
    /// Blocks. Like kubectl, it passes over missing files, as long as one is there.
    pub fn read(paths: &[PathBuf]) -> Result<Self, String> {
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
    fn entry(&self, kind: &str, entries: fn(&Indexed) -> &Entries, name: &str) -> Result<Option<Value>, String> {
        let Some((file, body)) = self.0.iter().find_map(|file| Some((file, entries(file).get(name)?))) else {
            return Ok(None);
        };
        let Body(json) = body.as_ref().ok_or(format!("the kubeconfig has two {kind}s with the name {name:?}"))?;
        let mut entry = serde_json::from_str(json).unwrap_or_default();
        anchor(&mut entry, &file.folder);
        Ok(Some(entry))
    }

    pub fn select(&self, name: &str) -> Result<Context, String> {
        let context = self.entry("context", |file| &file.contexts, name)?;
        let context = context.ok_or(format!("there is no context {name:?}"))?;
        let [cluster_name, user_name] = ["cluster", "user"].map(|key| context[key].as_str().unwrap_or_default());
        let missing = |kind: &str, which: &str| {
            format!("context {name:?} names the {kind} {which:?}, which the kubeconfig lacks")
        };
        let cluster = self.entry("cluster", |file| &file.clusters, cluster_name)?;
        let cluster = cluster.ok_or_else(|| missing("cluster", cluster_name))?;
        let user = self.entry("user", |file| &file.users, user_name)?;
        // Plain HTTP, as to `kubectl proxy`, takes no credentials.
        let needs_user = cluster["server"].as_str().is_some_and(|server| server.starts_with("https://"));
        if user.is_none() && needs_user && !user_name.is_empty() {
            return Err(missing("user", user_name));
        }
        Ok(Context { name: name.to_owned(), context, cluster, user: user.unwrap_or_default() })
    }
}
