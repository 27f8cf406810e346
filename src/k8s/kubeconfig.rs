//! Finding a context in kubeconfig files, as kubectl does.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use kube::config::{Kubeconfig, KubeconfigError, NamedAuthInfo, NamedCluster, NamedContext};
use serde::{Deserialize, Serialize};

use super::hub::HubSecret;
use crate::config::stamp::Stamp;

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
    contexts: HashMap<String, NamedContext>,
    clusters: HashMap<String, NamedCluster>,
    users: HashMap<String, NamedAuthInfo>,
}

/// Thousands of clusters may share one file, which is parsed once for as long as it stays the same.
static PARSED: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

type Cache = HashMap<PathBuf, (Stamp, Arc<Indexed>)>;

fn read(path: &Path) -> Result<Arc<Indexed>, String> {
    let parsed = || PARSED.lock().unwrap_or_else(PoisonError::into_inner);
    let stamp = Stamp::of(path);
    if let Some((_, indexed)) = parsed().get(path).filter(|(seen, _)| *seen == stamp) {
        return Ok(indexed.clone());
    }
    let config = Kubeconfig::read_from(path).map_err(|error| match error {
        // The parser's own message quotes the file, and with it tokens and keys.
        KubeconfigError::Parse(error) => {
            let line = error.location().map(|at| format!(" (line {})", at.line())).unwrap_or_default();
            format!("{} is not a valid kubeconfig{line}", path.display())
        }
        KubeconfigError::ReadConfig(error, _) => format!("cannot read {}: {error}", path.display()),
        other => format!("{}: {other}", path.display()),
    })?;
    let indexed = Arc::new(Indexed {
        context_names: config.contexts.iter().map(|context| context.name.clone()).collect(),
        contexts: config.contexts.into_iter().map(|context| (context.name.clone(), context)).collect(),
        clusters: config.clusters.into_iter().map(|cluster| (cluster.name.clone(), cluster)).collect(),
        users: config.auth_infos.into_iter().map(|user| (user.name.clone(), user)).collect(),
    });
    parsed().insert(path.to_owned(), (stamp, indexed.clone()));
    Ok(indexed)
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
            self.0.iter().find_map(|file| file.users.get(user)).cloned().ok_or_else(|| missing("user", user))
        });
        Ok(Kubeconfig {
            clusters: vec![cluster.cloned().ok_or_else(|| missing("cluster", &context.cluster))?],
            auth_infos: user.transpose()?.into_iter().collect(),
            contexts: vec![named.clone()],
            current_context: Some(name.to_owned()),
            ..Kubeconfig::default()
        })
    }
}
