//! Finding a context in kubeconfig files, as kubectl does.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use kube::config::{Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext};
use serde::{Deserialize, Serialize};

use super::hub::HubSecret;
use crate::{
    config::{stamp::Stamp, yaml},
    domain::names::short_hash,
};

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

#[derive(Default)]
struct Indexed {
    context_names: Vec<String>,
    contexts: HashMap<String, Box<NamedContext>>,
    clusters: HashMap<String, Box<NamedCluster>>,
    users: HashMap<String, Box<NamedAuthInfo>>,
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
    let (mut indexed, folder) = (Indexed::default(), path.parent().unwrap_or(path));
    for mut config in parse(path)? {
        anchor(&mut config, folder);
        indexed.context_names.extend(config.contexts.iter().map(|context| context.name.clone()));
        // An earlier document wins.
        indexed.contexts = by_name(config.contexts, |it| &it.name).chain(indexed.contexts).collect();
        indexed.clusters = by_name(config.clusters, |it| &it.name).chain(indexed.clusters).collect();
        indexed.users = by_name(config.auth_infos, |it| &it.name).chain(indexed.users).collect();
    }
    Ok(entry.insert((stamp, Arc::new(indexed))).1.clone())
}

fn by_name<T>(all: Vec<T>, name: fn(&T) -> &String) -> impl Iterator<Item = (String, Box<T>)> {
    all.into_iter().map(move |it| (name(&it).clone(), Box::new(it)))
}

/// kube's own reader gives up short of 10,000 clusters.
fn parse(path: &Path) -> Result<Vec<Kubeconfig>, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let documents = serde_json::from_str(&text).map(|only| vec![only]);
    documents.or_else(|_| serde_saphyr::from_multiple_with_options(&text, yaml::options())).map_err(|error| {
        // The parser's own message quotes the file, and with it tokens and keys.
        let line = error.location().map(|at| format!(" (line {})", at.line())).unwrap_or_default();
        format!("{} is not a valid kubeconfig{line}", path.display())
    })
}

/// Relative paths start at the kubeconfig. A plugin with a bare name is looked for on the PATH.
fn anchor(config: &mut Kubeconfig, folder: &Path) {
    let clusters = config.clusters.iter_mut().filter_map(|it| it.cluster.as_mut()?.certificate_authority.as_mut());
    let users = config.auth_infos.iter_mut().filter_map(|it| it.auth_info.as_mut()).flat_map(|user| {
        let plugin = user.exec.as_mut().and_then(|exec| exec.command.as_mut()).filter(|it| it.contains('/'));
        [user.client_certificate.as_mut(), user.client_key.as_mut(), user.token_file.as_mut(), plugin]
    });
    clusters.chain(users.flatten()).for_each(|path| *path = folder.join(&*path).to_string_lossy().into_owned());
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

    /// A kubeconfig of this context alone.
    pub fn select(&self, name: &str) -> Result<Kubeconfig, String> {
        let named =
            self.0.iter().find_map(|file| file.contexts.get(name)).ok_or(format!("there is no context {name:?}"))?;
        let context = named.context.as_ref().ok_or(format!("context {name:?} is empty"))?;
        let missing = |what: &str, which: &str| {
            format!("context {name:?} names the {what} {which:?}, which the kubeconfig lacks")
        };
        let cluster = self.0.iter().find_map(|file| file.clusters.get(&context.cluster));
        let user = context.user.as_ref().filter(|user| !user.is_empty()).map(|user| {
            self.0
                .iter()
                .find_map(|file| file.users.get(user))
                .map(|it| (**it).clone())
                .ok_or_else(|| missing("user", user))
        });
        Ok(Kubeconfig {
            clusters: vec![cluster.map(|it| (**it).clone()).ok_or_else(|| missing("cluster", &context.cluster))?],
            auth_infos: user.transpose()?.into_iter().collect(),
            contexts: vec![(**named).clone()],
            current_context: Some(name.to_owned()),
            ..Kubeconfig::default()
        })
    }
}
