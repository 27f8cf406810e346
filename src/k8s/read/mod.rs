//! Reads that turn into watches.
//!
//! The first read of a query lists its objects. Awaiting [`Reader::changed`] then keeps every query current, so
//! drivers and checks are written once for a single probe and for following an upgrade.

pub mod served;
mod shared_lists;
mod watch_cache;

use std::{
    any::{Any, TypeId},
    collections::BTreeMap,
    fmt::Debug,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

pub use self::shared_lists::SharedLists;
use self::watch_cache::{AnyWatchCache, WatchCache};
use super::{
    client::Client,
    connect::kubeconfig::Endpoint,
    error::{ApiError, ErrorKind},
};

/// A resource type that can be listed and watched.
pub trait Watched: Resource + Clone + DeserializeOwned + Serialize + Debug + Send + Sync + 'static {}

impl<K: Resource + Clone + DeserializeOwned + Serialize + Debug + Send + Sync + 'static> Watched for K {}

/// A resource type that is known at compile time.
pub trait Object: Watched + Resource<DynamicType = (), Scope = NamespaceResourceScope> {}

impl<K: Watched + Resource<DynamicType = (), Scope = NamespaceResourceScope>> Object for K {}

pub fn api<K: Object>(client: kube::Client, namespace: &str) -> Api<K> {
    if namespace.is_empty() { Api::all(client) } else { Api::namespaced(client, namespace) }
}

pub fn any_api(client: kube::Client, resource: &ApiResource, namespace: &str) -> Api<DynamicObject> {
    if namespace.is_empty() {
        Api::all_with(client, resource)
    } else {
        Api::namespaced_with(client, namespace, resource)
    }
}

/// " in namespace NAME", or nothing for an empty namespace.
pub fn in_namespace(namespace: &str) -> String {
    if namespace.is_empty() { String::new() } else { format!(" in namespace {namespace}") }
}

/// Turns `NotFound` into `None`. `NotFound` for a list means that the cluster has no such kind.
pub fn if_served<T>(read: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match read {
        Ok(found) => Ok(Some(found)),
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

async fn read_kinds(client: &Client, api_version: &str) -> Result<ServedKinds, ApiError> {
    let kube = client.kube();
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let list = async {
        if group.is_empty() {
            kube.list_core_api_resources(version).await
        } else {
            kube.list_api_group_resources(api_version).await
        }
    };
    let path = format!("/{}/{api_version}", if group.is_empty() { "api" } else { "apis" });
    let list = served::get(client, &format!("the kinds of {api_version}"), &path, list).await?;
    let mut kinds = Vec::new();
    for resource in list.into_iter().flat_map(|list| list.resources).filter(|resource| !resource.name.contains('/')) {
        let kind = GroupVersionKind::gvk(group, version, &resource.kind);
        kinds.push((ApiResource::from_gvk_with_plural(&kind, &resource.name), resource.namespaced));
    }
    Ok(kinds)
}

/// Which objects of a kind to list.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Filter {
    All,
    Name(String),
    Labels(String),
    /// The pods of one node.
    Node(String),
}

/// The kinds of a group and version, each with whether it is namespaced.
type ServedKinds = Vec<(ApiResource, bool)>;

type ListKey = (TypeId, String, Filter);

/// For each list, a hash of its objects' versions and the time of its last watch event.
#[derive(Default)]
pub struct WatchSnapshot(BTreeMap<ListKey, (u64, Instant)>);

/// Reads objects from one cluster, caches them, and can then watch everything that it has read.
pub struct Reader {
    client: Client,
    watches: BTreeMap<ListKey, Box<dyn AnyWatchCache>>,
    /// Objects that are read once and not watched, by their paths.
    fetched: BTreeMap<String, Box<dyn Any + Send>>,
    /// Values that were read from outside the API server.
    external: BTreeMap<TypeId, Box<dyn Any + Send>>,
    /// The readers of management clusters.
    peers: Vec<Self>,
    /// An earlier probe's lists. Each moves to the watched lists when it is asked for, so that none is watched in vain.
    reusable: BTreeMap<ListKey, Box<dyn AnyWatchCache>>,
    /// Set for a reader that is never watched, and takes what it can from these lists.
    shared: Option<Arc<SharedLists>>,
    created_at: Instant,
}

impl Reader {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            watches: BTreeMap::new(),
            fetched: BTreeMap::new(),
            external: BTreeMap::new(),
            peers: Vec::new(),
            reusable: BTreeMap::new(),
            shared: None,
            created_at: Instant::now(),
        }
    }

    pub fn with_shared_lists(client: Client, shared: Option<Arc<SharedLists>>) -> Self {
        Self { shared, ..Self::new(client) }
    }

    /// A new reader that may reuse this reader's lists, until [`Self::drop_reusable_lists`].
    pub fn reuse_lists(self, client: Client) -> Self {
        Self { reusable: self.watches, created_at: self.created_at, ..Self::new(client) }
    }

    pub fn drop_reusable_lists(&mut self) {
        self.reusable.clear();
    }

    /// Nothing in this reader was read before this time.
    pub fn created_at(&self) -> Instant {
        self.created_at
    }

    /// The next read of this kind lists it again, which takes fewer requests than opening every watch.
    pub fn relist(&mut self, url: &str) {
        self.watches.retain(|(_, list_url, _), _| list_url != url);
        for peer in &mut self.peers {
            peer.relist(url);
        }
    }

    /// Replaces a cached object with the response to a patch. Returns false if that object was never read.
    pub fn update(&mut self, url: &str, object: &Value) -> bool {
        let mut is_updated = false;
        for ((_, list_url, _), watch) in &mut self.watches {
            if list_url == url {
                is_updated |= watch.update(object);
            }
        }
        is_updated
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub async fn get<K: Object>(&mut self, namespace: &str, name: &str) -> Result<Option<Arc<K>>, ApiError> {
        Ok(self.list(namespace, Filter::Name(name.to_owned())).await?.pop())
    }

    /// A reader of another cluster, whose changes also wake [`Self::changed`].
    pub async fn peer(&mut self, endpoint: &Endpoint) -> Result<&mut Self, ApiError> {
        let client = self.client.peer(endpoint).await?;
        let index = self.peers.iter().position(|peer| peer.client.endpoint() == endpoint).unwrap_or(self.peers.len());
        if index == self.peers.len() {
            self.peers.push(Self::with_shared_lists(client.clone(), self.shared.clone()));
        }
        self.peers[index].use_client(client);
        Ok(&mut self.peers[index])
    }

    /// Sets the client for later reads.
    pub fn use_client(&mut self, client: Client) {
        self.client = client;
    }

    pub fn cache_external<T: Any + Send>(&mut self, value: T) {
        self.external.insert(TypeId::of::<T>(), Box::new(value));
    }

    pub fn cached_external<T: Any + Clone>(&self) -> Option<T> {
        self.external.get(&TypeId::of::<T>())?.downcast_ref().cloned()
    }

    /// Call this after a write that no watch will show.
    pub fn clear_external(&mut self) {
        self.external.clear();
    }

    /// Reads an object once, and does not watch it. Also returns `None` if the cluster has no such kind.
    pub async fn fetch<K: Object>(&mut self, namespace: &str, name: &str) -> Result<Option<Arc<K>>, ApiError> {
        let api = api::<K>(self.client.kube(), namespace);
        let path = format!("{}/{name}", api.resource_url());
        if let Some(known) = self.fetched.get(&path).and_then(|known| known.downcast_ref::<Option<Arc<K>>>()) {
            return Ok(known.clone());
        }
        let description = format!("{} {name}{}", K::kind(&()), in_namespace(namespace));
        let found = served::get(&self.client, &description, api.resource_url(), api.get(name)).await?.map(Arc::new);
        self.fetched.insert(path, Box::new(found.clone()));
        Ok(found)
    }

    /// Reads an object that never changes after a cluster is installed, once for each connection.
    pub async fn fetch_fixed<K: Object>(&mut self, name: &str) -> Result<Option<Arc<K>>, ApiError> {
        let key = format!("{}/{name}", K::plural(&()));
        if let Some(known) = self.client.cached(&key) {
            return Ok(known);
        }
        let found = self.fetch::<K>("", name).await?;
        self.client.cache(&key, found.clone());
        Ok(found)
    }

    /// The objects, if this reader has shared lists that can answer the read.
    pub async fn list_shared<K: Object>(
        &self,
        namespace: &str,
        filter: &Filter,
    ) -> Result<Option<Vec<Arc<K>>>, ApiError> {
        let Some(shared) = &self.shared else { return Ok(None) };
        let api_in = |namespace: &str| api(self.client.kube(), namespace);
        Box::pin(shared.list(&self.client, api_in, &K::plural(&()), namespace, filter)).await
    }

    /// An empty namespace means all namespaces, or a cluster-scoped kind.
    pub async fn list<K: Object>(&mut self, namespace: &str, filter: Filter) -> Result<Vec<Arc<K>>, ApiError> {
        if let Some(objects) = self.list_shared(namespace, &filter).await? {
            return Ok(objects);
        }
        self.list_cached(
            api(self.client.kube(), namespace),
            format!("{}{}", K::plural(&()), in_namespace(namespace)),
            filter,
        )
        .await
    }

    /// Lists a kind that is known only at run time.
    pub async fn list_any(
        &mut self,
        resource: &ApiResource,
        namespace: &str,
        filter: Filter,
    ) -> Result<Vec<Arc<DynamicObject>>, ApiError> {
        let api_in = |namespace: &str| any_api(self.client.kube(), resource, namespace);
        if let Some(shared) = &self.shared
            && let Some(objects) =
                Box::pin(shared.list(&self.client, api_in, &resource.plural, namespace, &filter)).await?
        {
            return Ok(objects);
        }
        let api = api_in(namespace);
        self.list_cached(api, format!("{}{}", resource.plural, in_namespace(namespace)), filter).await
    }

    /// The kinds of a group and version, each with whether it is namespaced. Empty if the version is not served.
    pub async fn discover(&mut self, api_version: &str) -> Result<ServedKinds, ApiError> {
        if let Some(known) = self.fetched.get(api_version).and_then(|known| known.downcast_ref::<ServedKinds>()) {
            return Ok(known.clone());
        }
        let kinds = match &self.shared {
            Some(shared) => Box::pin(shared.kinds(&self.client, api_version)).await?,
            None => read_kinds(&self.client, api_version).await?,
        };
        self.fetched.insert(api_version.to_owned(), Box::new(kinds.clone()));
        Ok(kinds)
    }

    pub async fn kind(&mut self, api_version: &str, kind: &str) -> Result<Option<ApiResource>, ApiError> {
        Ok(self
            .discover(api_version)
            .await?
            .into_iter()
            .map(|(resource, _)| resource)
            .find(|resource| resource.kind == kind))
    }

    /// Each `group/version` in which a group is served.
    pub async fn versions_of(&self, group: &str) -> Result<Vec<String>, ApiError> {
        let all = self.client.call("get", "the API groups", self.client.kube().list_api_groups()).await?.groups;
        Ok(all
            .into_iter()
            .filter(|served| served.name == group)
            .flat_map(|served| served.versions)
            .map(|version| version.group_version)
            .collect())
    }

    async fn list_cached<K: Watched>(
        &mut self,
        api: Api<K>,
        description: String,
        filter: Filter,
    ) -> Result<Vec<Arc<K>>, ApiError> {
        let key = (TypeId::of::<K>(), api.resource_url().to_owned(), filter);
        self.watches.extend(self.reusable.remove_entry(&key));
        let known =
            self.watches.get(&key).and_then(|watch| (watch.as_ref() as &dyn Any).downcast_ref::<WatchCache<K>>());
        if let Some(watch) = known {
            return Ok(watch.objects());
        }
        let watch = Box::pin(WatchCache::open(&self.client, api, description, &key.2)).await?;
        let objects = watch.objects();
        self.watches.insert(key, Box::new(watch));
        Ok(objects)
    }

    /// For how long a watch of `earlier` may have been dead: this later read shows a change that it did not.
    pub fn missed_by(&self, earlier: &WatchSnapshot) -> Duration {
        let missed = self.snapshot().0.into_iter().filter_map(|(query, (versions, _))| {
            earlier.0.get(&query).filter(|(known, _)| *known != versions).map(|(_, at)| at.elapsed())
        });
        missed.max().unwrap_or_default()
    }

    pub fn snapshot(&self) -> WatchSnapshot {
        let watches = self.watches.iter().chain(self.peers.iter().flat_map(|peer| &peer.watches));
        WatchSnapshot(watches.map(|(key, watch)| (key.clone(), watch.snapshot())).collect())
    }

    /// Waits until something that was read has changed. It is safe to cancel.
    /// After an error the reader is out of date for good: make a new one.
    pub async fn changed(&mut self) -> Result<(), ApiError> {
        poll_fn(|cx| if self.apply_pending_events(cx)? { Poll::Ready(Ok(())) } else { Poll::Pending }).await
    }

    fn apply_pending_events(&mut self, cx: &mut Context<'_>) -> Result<bool, ApiError> {
        let mut changed = false;
        for watch in self.watches.values_mut() {
            changed |= watch.apply_pending_events(cx).map_err(|error| self.client.record_error(error))?;
        }
        for peer in &mut self.peers {
            changed |= peer.apply_pending_events(cx)?;
        }
        Ok(changed)
    }
}
