//! Lists that many targets of one probe share, so that the probe costs pages of a list and not a request for each.
//!
//! A target's read by name or by labels is answered from one list of the whole kind. Such a list is never watched.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use kube::{Api, ResourceExt};
use tokio::sync::Mutex;

use super::{Filter, ServedKinds, Watched, read_kinds, watch_cache::WatchCache};
use crate::{
    domain::types::selector::Selector,
    k8s::{
        client::Client,
        error::{ApiError, ErrorKind},
    },
};

/// A list that has turned out to be too long is not tried again for this time.
const RETRY_LONG_LIST_AFTER: Duration = Duration::from_hours(1);

/// The lists of one rollout's targets in one probe.
pub struct SharedLists {
    spans_namespaces: bool,
    /// With more pages than this, it is cheaper to read each target by itself.
    max_pages: u32,
    /// By type and by server and path. Each value is a [`ListOutcome`].
    lists: Mutex<HashMap<(TypeId, String), Box<dyn Any + Send>>>,
    kinds: Mutex<HashMap<String, Result<ServedKinds, ApiError>>>,
}

/// `None` if the list is forbidden or too long.
type ListOutcome<K> = Result<Option<IndexedList<K>>, ApiError>;

/// The objects of one list, in the order of their namespaces and names.
struct IndexedList<K> {
    objects: Vec<Arc<K>>,
    /// The positions of the objects with each `key=value`. It is built when a read by labels first needs it.
    by_label: Option<HashMap<String, Vec<usize>>>,
}

fn namespace_of(object: &impl ResourceExt) -> &str {
    object.meta().namespace.as_deref().unwrap_or_default()
}

impl<K: Watched> IndexedList<K> {
    fn in_namespace(&self, namespace: &str) -> &[Arc<K>] {
        if namespace.is_empty() {
            return &self.objects;
        }
        let start = self.objects.partition_point(|object| namespace_of(object.as_ref()) < namespace);
        let end = self.objects.partition_point(|object| namespace_of(object.as_ref()) <= namespace);
        &self.objects[start..end]
    }

    fn named(&self, namespace: &str, name: &str) -> Vec<Arc<K>> {
        let has_name = |object: &&Arc<K>| object.meta().name.as_deref() == Some(name);
        self.in_namespace(namespace).iter().filter(has_name).cloned().collect()
    }

    fn matching(&mut self, namespace: &str, selector: &Selector) -> Vec<Arc<K>> {
        let by_label = self.by_label.take().unwrap_or_else(|| self.index_labels());
        let positions_of = |label: String| by_label.get(&label).map(Vec::as_slice).unwrap_or_default();
        let rarest = selector.required_labels().map(positions_of).min_by_key(|positions| positions.len());
        let in_namespace = self.in_namespace(namespace);
        let candidates: Vec<_> = match rarest.filter(|positions| positions.len() < in_namespace.len()) {
            Some(positions) => positions.iter().map(|position| &self.objects[*position]).collect(),
            None => in_namespace.iter().collect(),
        };
        let is_match = |object: &&Arc<K>| {
            (namespace.is_empty() || namespace_of(object.as_ref()) == namespace) && selector.matches(object.labels())
        };
        let found = candidates.into_iter().filter(is_match).cloned().collect();
        self.by_label = Some(by_label);
        found
    }

    fn index_labels(&self) -> HashMap<String, Vec<usize>> {
        let mut by_label = HashMap::<_, Vec<_>>::new();
        for (position, object) in self.objects.iter().enumerate() {
            for (key, value) in object.labels() {
                by_label.entry(format!("{key}={value}")).or_default().push(position);
            }
        }
        by_label
    }
}

impl SharedLists {
    /// `spans_namespaces` says that the targets may be in any namespace.
    pub fn new(spans_namespaces: bool, target_count: usize) -> Self {
        Self {
            spans_namespaces,
            max_pages: (target_count / 2).try_into().unwrap_or(u32::MAX),
            lists: Mutex::default(),
            kinds: Mutex::default(),
        }
    }

    /// The objects that the API server would list for this filter. `None` if the caller has to ask the server itself.
    pub(super) async fn list<K: Watched>(
        &self,
        client: &Client,
        api_in: impl Fn(&str) -> Api<K>,
        plural: &str,
        namespace: &str,
        filter: &Filter,
    ) -> Result<Option<Vec<Arc<K>>>, ApiError> {
        let api = api_in(if self.spans_namespaces { "" } else { namespace });
        let key = (TypeId::of::<K>(), format!("{} {}", client.endpoint().address(), api.resource_url()));
        let mut lists = self.lists.lock().await;
        if !lists.contains_key(&key) {
            let outcome: ListOutcome<K> = self.read(client, api, plural).await;
            lists.insert(key.clone(), Box::new(outcome));
        }
        let list = match lists.get_mut(&key).and_then(|list| list.downcast_mut::<ListOutcome<K>>()) {
            Some(Ok(Some(list))) => list,
            Some(Err(error)) => return Err(error.clone()),
            Some(Ok(None)) | None => return Ok(None),
        };
        Ok(match filter {
            Filter::All => Some(list.in_namespace(namespace).to_vec()),
            Filter::Name(name) => Some(list.named(namespace, name)),
            Filter::Labels(text) => text.parse().ok().map(|selector| list.matching(namespace, &selector)),
            Filter::Node(_) => None,
        })
    }

    async fn read<K: Watched>(&self, client: &Client, api: Api<K>, plural: &str) -> ListOutcome<K> {
        let cache_key = format!("too long {} {}", api.resource_url(), self.max_pages.checked_ilog2().unwrap_or(0));
        if client.cached::<Instant>(&cache_key).is_some_and(|at| at.elapsed() < RETRY_LONG_LIST_AFTER) {
            return Ok(None);
        }
        match WatchCache::open_if_short(client, api, plural.to_owned(), self.max_pages).await {
            Ok(Some(list)) => Ok(Some(IndexedList { objects: list.objects(), by_label: None })),
            Ok(None) => {
                client.cache(&cache_key, Instant::now());
                Ok(None)
            }
            // Each target would wait for its own deadline to find the same.
            Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Unauthorized) => Err(error),
            Err(_) => Ok(None),
        }
    }

    pub(super) async fn kinds(&self, client: &Client, api_version: &str) -> Result<ServedKinds, ApiError> {
        let key = format!("{} {api_version}", client.endpoint().address());
        let mut kinds = self.kinds.lock().await;
        if let Some(known) = kinds.get(&key) {
            return known.clone();
        }
        let read = read_kinds(client, api_version).await;
        kinds.insert(key, read.clone());
        read
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_read_by_name_or_by_labels_finds_what_the_server_would_list() {
        let pod = |(namespace, name, app): (&str, &str, &str)| {
            let metadata = json!({"namespace": namespace, "name": name, "labels": {"app": app, "tier": "db"}});
            Arc::new(serde_json::from_value::<Pod>(json!({"metadata": metadata})).unwrap())
        };
        let pods = [("a", "x-0", "x"), ("a", "x-1", "x"), ("a", "y-0", "y"), ("a", "z-0", "z"), ("ab", "x-0", "x")];
        let mut list = IndexedList { objects: pods.map(pod).into(), by_label: None };
        let names = |pods: Vec<Arc<Pod>>| {
            pods.iter()
                .map(|pod| format!("{}/{}", namespace_of(pod.as_ref()), pod.name_any()))
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(names(list.named("ab", "x-0")), "ab/x-0");
        assert_eq!(names(list.named("b", "x-0")), "");
        for (namespace, selector, expected) in [
            ("a", "app=x,tier=db", "a/x-0 a/x-1"),
            ("", "app=x", "a/x-0 a/x-1 ab/x-0"),
            ("a", "app in (y,z)", "a/y-0 a/z-0"),
            ("a", "app!=x,tier", "a/y-0 a/z-0"),
            ("a", "app=none", ""),
        ] {
            assert_eq!(names(list.matching(namespace, &selector.parse().unwrap())), expected, "{selector}");
        }
    }
}
