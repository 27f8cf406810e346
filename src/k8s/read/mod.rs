//! Reads that turn into watches.
//!
//! The first read of a query lists resource. Awaiting [`Reader::changed`] then keeps every query current, so
//! drivers and checks are written once for a single probe and for following an upgrade.

pub mod served;

use std::{
    any::{Any, TypeId},
    collections::BTreeMap,
    fmt::Debug,
    future::poll_fn,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::watcher::{self, Event, watcher},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    client::{CALL_DEADLINE, Client},
    connect::kubeconfig::Endpoint,
    error::{ApiError, ErrorKind},
};

/// A watch that died silently is noticed and opened again after about this long.
const WATCH_SECONDS: u32 = 60;

/// Objects are trimmed as they arrive, so the page size bounds the memory that a large list takes on the way.
const PAGE_SIZE: u32 = 100;
const MAX_PAGES: u32 = 1000;
/// For all objects of one list, as JSON and with the size of their type.
const MAX_LIST_BYTES: usize = 80 << 20;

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

/// Which objects of a kind to list.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Filter {
    All,
    Name(String),
    Labels(String),
    /// The pods of one node.
    Node(String),
}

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
            created_at: Instant::now(),
        }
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
            self.peers.push(Self::new(client.clone()));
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

    /// Reads an object once, and does not watch resource. Also returns `None` if the cluster has no such kind.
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

    /// An empty namespace means all namespaces, or a cluster-scoped kind.
    pub async fn list<K: Object>(&mut self, namespace: &str, filter: Filter) -> Result<Vec<Arc<K>>, ApiError> {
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
        let api = any_api(self.client.kube(), resource, namespace);
        self.list_cached(api, format!("{}{}", resource.plural, in_namespace(namespace)), filter).await
    }

    /// The kinds of a group and version, each with whether it is namespaced. Empty if the version is not served.
    pub async fn discover(&mut self, api_version: &str) -> Result<Vec<(ApiResource, bool)>, ApiError> {
        if let Some(known) =
            self.fetched.get(api_version).and_then(|known| known.downcast_ref::<Vec<(ApiResource, bool)>>())
        {
            return Ok(known.clone());
        }
        let kube = self.client.kube();
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let list = async {
            if group.is_empty() {
                kube.list_core_api_resources(version).await
            } else {
                kube.list_api_group_resources(api_version).await
            }
        };
        let path = format!("/{}/{api_version}", if group.is_empty() { "api" } else { "apis" });
        let list = served::get(&self.client, &format!("the kinds of {api_version}"), &path, list).await?;
        let resources =
            list.into_iter().flat_map(|list| list.resources).filter(|resource| !resource.name.contains('/'));
        let kinds: Vec<_> = resources
            .map(|resource| {
                (
                    ApiResource::from_gvk_with_plural(
                        &GroupVersionKind::gvk(group, version, &resource.kind),
                        &resource.name,
                    ),
                    resource.namespaced,
                )
            })
            .collect();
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
            return Ok(watch.objects.values().cloned().collect());
        }
        let watch = Box::pin(WatchCache::open(&self.client, api, description, &key.2)).await?;
        let objects = watch.objects.values().cloned().collect();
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

/// A watched list, whatever the type of its objects.
trait AnyWatchCache: Any + Send {
    fn apply_pending_events(&mut self, cx: &mut Context<'_>) -> Result<bool, ApiError>;

    fn snapshot(&self) -> (u64, Instant);

    fn update(&mut self, object: &Value) -> bool;
}

/// Objects by namespace and name, each with its size in bytes.
struct ObjectSet<K> {
    all: BTreeMap<(Option<String>, String), (Arc<K>, usize)>,
    bytes: usize,
}

impl<K> Default for ObjectSet<K> {
    fn default() -> Self {
        Self { all: BTreeMap::new(), bytes: 0 }
    }
}

impl<K: Watched> ObjectSet<K> {
    fn insert(&mut self, object: K) {
        self.remove(&object);
        let size = size_of::<K>() + serde_json::to_vec(&object).map_or(0, |json| json.len());
        self.bytes += size;
        self.all.insert((object.namespace(), object.name_any()), (Arc::new(object), size));
    }

    fn remove(&mut self, object: &K) {
        self.bytes -= self.all.remove(&(object.namespace(), object.name_any())).map_or(0, |(_, size)| size);
    }

    fn values(&self) -> impl Iterator<Item = &Arc<K>> {
        self.all.values().map(|(object, _)| object)
    }
}

/// The objects of one list, which a watch keeps current.
struct WatchCache<K> {
    description: String,
    objects: ObjectSet<K>,
    /// The objects of a list that is still arriving, as after a watch has fallen behind.
    incoming: ObjectSet<K>,
    last_event_at: Instant,
    /// True for pods and nodes, which are many, and whose field managers nothing reads.
    drops_managed_fields: bool,
    events: BoxStream<'static, watcher::Result<Event<K>>>,
}

impl<K: Watched> WatchCache<K> {
    async fn open(client: &Client, api: Api<K>, description: String, filter: &Filter) -> Result<Self, ApiError> {
        let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE_SIZE);
        let config = match filter {
            Filter::All => config,
            Filter::Name(name) => config.fields(&format!("metadata.name={name}")),
            Filter::Labels(selector) => config.labels(selector),
            Filter::Node(name) => config.fields(&format!("spec.nodeName={name}")),
        };
        let is_typed = TypeId::of::<K>() != TypeId::of::<DynamicObject>();
        let drops_managed_fields = is_typed && ["/pods", "/nodes"].iter().any(|end| api.resource_url().ends_with(end));
        let operation = format!("list {description}");
        let path = api.resource_url().to_owned();
        let mut watch = Self {
            description,
            objects: ObjectSet::default(),
            incoming: ObjectSet::default(),
            last_event_at: Instant::now(),
            drops_managed_fields,
            events: watcher(api, config).boxed(),
        };
        // Each page has a deadline of its own, or a large list could never be read from a slow server.
        for _ in 0..MAX_PAGES {
            let page = async {
                for _ in 0..=PAGE_SIZE {
                    let next = match event(watch.events.next().await, &operation) {
                        Ok(next) => next,
                        Err(error) => return Err(served::confirm(&client.kube(), &path, error).await),
                    };
                    if watch.apply(next)? {
                        return Ok(true);
                    }
                }
                Ok(false)
            };
            if client.with_deadline(CALL_DEADLINE, "list", &operation, page).await? {
                return Ok(watch);
            }
        }
        Err(ApiError::unavailable(&operation, format!("the list has more than {} objects", MAX_PAGES * PAGE_SIZE)))
    }

    /// Applies a watch event. Returns true if the objects may have changed.
    fn apply(&mut self, mut event: Event<K>) -> Result<bool, ApiError> {
        if let (Event::InitApply(object) | Event::Apply(object), true) = (&mut event, self.drops_managed_fields) {
            object.meta_mut().managed_fields = None;
        }
        self.last_event_at = Instant::now();
        let changes = !matches!(event, Event::Init | Event::InitApply(_));
        match event {
            Event::Init => self.incoming = ObjectSet::default(),
            Event::InitApply(object) => self.incoming.insert(object),
            Event::InitDone => self.objects = std::mem::take(&mut self.incoming),
            Event::Apply(object) => self.objects.insert(object),
            Event::Delete(object) => self.objects.remove(&object),
        }
        if self.objects.bytes.max(self.incoming.bytes) > MAX_LIST_BYTES {
            let cause = format!("the list is over the limit of {} MiB", MAX_LIST_BYTES >> 20);
            return Err(ApiError::unavailable(&format!("list {}", self.description), cause));
        }
        Ok(changes)
    }
}

impl<K: Watched> AnyWatchCache for WatchCache<K> {
    fn update(&mut self, object: &Value) -> bool {
        let is_known = |object: &K| self.objects.values().any(|known| known.meta().uid == object.meta().uid);
        let Some(object) = K::deserialize(object).ok().filter(is_known) else { return false };
        self.objects.insert(object);
        true
    }

    fn snapshot(&self) -> (u64, Instant) {
        let mut hasher = DefaultHasher::new();
        for object in self.objects.values() {
            object.meta().resource_version.hash(&mut hasher);
        }
        (hasher.finish(), self.last_event_at)
    }

    fn apply_pending_events(&mut self, cx: &mut Context<'_>) -> Result<bool, ApiError> {
        let mut changed = false;
        while let Poll::Ready(next) = self.events.poll_next_unpin(cx) {
            // The watcher goes on to list again by itself.
            if !matches!(&next, Some(Err(watcher::Error::WatchError(status))) if status.code == 410) {
                changed |= self.apply(event(next, &format!("watch {}", self.description))?)?;
            }
        }
        Ok(changed)
    }
}

fn event<K>(next: Option<watcher::Result<Event<K>>>, operation: &str) -> Result<Event<K>, ApiError> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    next.ok_or_else(|| ApiError::unavailable(operation, "the stream ended"))?.map_err(|error| match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => ApiError::new(operation, &error),
        WatchError(status) => ApiError::from_status(operation, &status),
        other => ApiError::unavailable(operation, other),
    })
}
