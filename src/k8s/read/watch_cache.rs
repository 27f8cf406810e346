//! One list of objects, which a watch keeps current.

use std::{
    any::{Any, TypeId},
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::DynamicObject,
    runtime::watcher::{self, Event, watcher},
};
use serde_json::Value;

use super::{Filter, Watched, served};
use crate::k8s::{
    client::{CALL_DEADLINE, Client},
    error::ApiError,
};

/// A watch that died silently is noticed and opened again after about this long.
const WATCH_SECONDS: u32 = 60;

/// Objects are trimmed as they arrive, so the page size bounds the memory that a large list takes on the way.
const PAGE_SIZE: u32 = 100;
const MAX_PAGES: u32 = 1000;
/// For all objects of one list, as JSON and with the size of their type.
const MAX_LIST_BYTES: usize = 80 << 20;
/// A list that is read only if it is short is given up at this size, before another page can take it over the limit.
const MAX_SHORT_LIST_BYTES: usize = 56 << 20;

/// A watched list, whatever the type of its objects.
pub trait AnyWatchCache: Any + Send {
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
    fn insert(&mut self, mut object: K) {
        if let Some(pod) = (&mut object as &mut dyn Any).downcast_mut() {
            shrink_lists(pod);
        }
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

/// A parsed list has room for four items, and most pods have one container.
fn shrink_lists(pod: &mut Pod) {
    if let Some(spec) = &mut pod.spec {
        spec.containers.shrink_to_fit();
        spec.init_containers.iter_mut().for_each(Vec::shrink_to_fit);
        spec.volumes.iter_mut().for_each(Vec::shrink_to_fit);
    }
    if let Some(status) = &mut pod.status {
        status.container_statuses.iter_mut().chain(&mut status.init_container_statuses).for_each(Vec::shrink_to_fit);
    }
}

/// The objects of one list, which a watch keeps current.
pub struct WatchCache<K> {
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
    pub fn objects(&self) -> Vec<Arc<K>> {
        self.objects.values().cloned().collect()
    }

    /// Lists the objects. The watch starts when the cache is first polled for events.
    pub async fn open(client: &Client, api: Api<K>, description: String, filter: &Filter) -> Result<Self, ApiError> {
        let operation = format!("list {description}");
        let watch = Self::open_within(client, api, description, filter, MAX_PAGES, usize::MAX).await?;
        let cause = || format!("the list has more than {} objects", MAX_PAGES * PAGE_SIZE);
        watch.ok_or_else(|| ApiError::unavailable(&operation, cause()))
    }

    /// Lists all objects of the kind. `None` if they take more than `max_pages`, or too much memory.
    pub async fn open_if_short(
        client: &Client,
        api: Api<K>,
        description: String,
        max_pages: u32,
    ) -> Result<Option<Self>, ApiError> {
        Self::open_within(client, api, description, &Filter::All, max_pages, MAX_SHORT_LIST_BYTES).await
    }

    async fn open_within(
        client: &Client,
        api: Api<K>,
        description: String,
        filter: &Filter,
        max_pages: u32,
        max_bytes: usize,
    ) -> Result<Option<Self>, ApiError> {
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
        for _ in 0..max_pages {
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
                return Ok(Some(watch));
            }
            if watch.incoming.bytes > max_bytes {
                break;
            }
        }
        Ok(None)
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
