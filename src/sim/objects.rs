//! One cluster's objects, with resource versions and watches.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::kinds::ResourceKind;
use crate::domain::types::{names::Labels, selector::Selector};

/// A watch that starts more revisions back than this, or than two for each object, must list again, as after an etcd
/// compaction.
const MIN_KEPT_REVISIONS: usize = 48;

/// Identifies one object in a cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: &'static ResourceKind,
    pub namespace: String,
    pub name: String,
}

/// Selects the objects of a list or a watch. An empty namespace or name in `key` matches every object.
pub struct ObjectFilter {
    pub key: Key,
    pub labels: Option<Selector>,
    pub node: Option<String>,
}

/// A failed request, which the client receives as a Kubernetes `Status`.
#[derive(Debug)]
pub struct StatusError {
    pub code: u16,
    pub reason: &'static str,
    pub message: String,
}

/// One change to one object.
struct ObjectRevision {
    number: u64,
    key: Key,
    before: Option<Arc<Value>>,
    after: Option<Arc<Value>>,
}

/// The objects of one cluster, with their recent changes and the open watches.
#[derive(Default)]
pub struct ObjectStorage {
    stored: BTreeMap<Key, Arc<Value>>,
    pub version: u64,
    history: VecDeque<ObjectRevision>,
    watches: Vec<(ObjectFilter, UnboundedSender<Vec<u8>>)>,
}

impl Key {
    pub fn error(&self, code: u16, reason: &'static str, problem: &str) -> StatusError {
        StatusError { code, reason, message: format!("{} {:?} {problem}", self.kind.plural, self.name) }
    }
}

/// Encodes one watch event as a line of JSON.
fn watch_event(kind: &str, object: &Value) -> Vec<u8> {
    let mut line = format!(r#"{{"type":"{kind}","object":"#).into_bytes();
    serde_json::to_writer(&mut line, object).ok();
    line.extend(b"}\n");
    line
}

impl ObjectFilter {
    fn matches(&self, key: &Key, object: &Value) -> bool {
        let is_match = |wanted: &str, found: &str| wanted.is_empty() || wanted == found;
        let labels = || Labels::deserialize(&object["metadata"]["labels"]).unwrap_or_default();
        self.key.kind == key.kind
            && is_match(&self.key.namespace, &key.namespace)
            && is_match(&self.key.name, &key.name)
            && self.node.as_ref().is_none_or(|node| object["spec"]["nodeName"] == **node)
            && self.labels.as_ref().is_none_or(|selector| selector.matches(&labels()))
    }

    fn event(&self, revision: &ObjectRevision) -> Option<Vec<u8>> {
        let if_selected =
            |object: &Option<Arc<Value>>| object.clone().filter(|object| self.matches(&revision.key, object));
        Some(match (if_selected(&revision.before), if_selected(&revision.after)) {
            (None, Some(object)) => watch_event("ADDED", &object),
            (Some(_), Some(object)) => watch_event("MODIFIED", &object),
            (Some(mut object), None) => {
                Arc::make_mut(&mut object)["metadata"]["resourceVersion"] = json!(revision.number.to_string());
                watch_event("DELETED", &object)
            }
            (None, None) => return None,
        })
    }
}

impl ObjectStorage {
    pub fn get(&self, key: &Key) -> Result<Arc<Value>, StatusError> {
        self.stored.get(key).cloned().ok_or_else(|| key.error(404, "NotFound", "not found"))
    }

    pub fn list<'a>(&'a self, filter: &'a ObjectFilter) -> impl Iterator<Item = (&'a Key, &'a Arc<Value>)> {
        self.list_from(filter, Key { name: String::new(), ..filter.key.clone() })
    }

    /// The selected objects, from the key `first` on.
    pub fn list_from<'a>(
        &'a self,
        filter: &'a ObjectFilter,
        first: Key,
    ) -> impl Iterator<Item = (&'a Key, &'a Arc<Value>)> {
        let Key { kind, namespace, .. } = &filter.key;
        let is_in_range = move |key: &Key| key.kind == *kind && (namespace.is_empty() || key.namespace == *namespace);
        let in_range = self.stored.range(first..).take_while(move |(key, _)| is_in_range(key));
        in_range.filter(|(key, object)| filter.matches(key, object))
    }

    /// Starts a watch. Without a resource version in `since`, the watch begins with an event for each existing object.
    pub fn watch(&mut self, filter: ObjectFilter, since: Option<u64>) -> UnboundedReceiver<Vec<u8>> {
        let (sender, receiver) = unbounded();
        let send = |event| drop(sender.unbounded_send(event));
        match since {
            None => {
                for (_, object) in self.list(&filter) {
                    send(watch_event("ADDED", object));
                }
            }
            Some(since) if self.history.front().is_some_and(|oldest| oldest.number - 1 > since) => {
                let expired = StatusError { code: 410, reason: "Expired", message: "too old resource version".into() };
                send(watch_event("ERROR", &expired.status()));
                return receiver;
            }
            Some(since) => {
                let missed = self.history.iter().filter(|revision| revision.number > since);
                for event in missed.filter_map(|revision| filter.event(revision)) {
                    send(event);
                }
            }
        }
        self.watches.retain(|(_, sender)| !sender.is_closed());
        self.watches.push((filter, sender));
        receiver
    }

    pub fn create(&mut self, key: Key, mut object: Value) -> Result<Arc<Value>, StatusError> {
        if self.stored.contains_key(&key) {
            return Err(key.error(409, "AlreadyExists", "already exists"));
        }
        let namespace = Some(&key.namespace).filter(|namespace| !namespace.is_empty());
        let uid = uuid::Uuid::new_v4();
        let now = format!("{:.0}", Timestamp::now());
        let metadata = json!({"namespace": namespace, "uid": uid, "creationTimestamp": now, "generation": 1});
        let server_fields =
            json!({"apiVersion": key.kind.api_version, "kind": key.kind.name, "metadata": metadata, "status": null});
        json_patch::merge(&mut object, &server_fields);
        Ok(self.put(key, object))
    }

    /// Updates either the status or the rest of the object, as a real API server's two routes do.
    pub fn update(&mut self, key: Key, mut wanted: Value, status_only: bool) -> Result<Arc<Value>, StatusError> {
        let stored = self.get(&key)?;
        check_preconditions(&key, &stored, &wanted["metadata"])?;
        let (mut object, status) = if status_only {
            (Value::clone(&stored), wanted.get_mut("status").map(Value::take))
        } else {
            (wanted, stored.get("status").cloned())
        };
        let generation =
            stored["metadata"]["generation"].as_u64().unwrap_or(0) + u64::from(object["spec"] != stored["spec"]);
        let mut kept = json!({"metadata": {"generation": generation}, "status": null});
        for field in ["name", "namespace", "uid", "creationTimestamp", "deletionTimestamp", "resourceVersion"] {
            kept["metadata"][field] = stored["metadata"][field].clone();
        }
        json_patch::merge(&mut object, &kept);
        json_patch::merge(&mut object, &json!({"status": status}));
        Ok(if object == *stored { stored } else { self.put(key, object) })
    }

    /// Deletes an object. A pod on a node is only marked as terminating, until a request has a grace period of 0.
    pub fn delete(&mut self, key: Key, options: &Value) -> Result<Arc<Value>, StatusError> {
        let stored = self.get(&key)?;
        check_preconditions(&key, &stored, &options["preconditions"])?;
        if !stored["spec"]["nodeName"].is_string() || options["gracePeriodSeconds"] == 0 {
            let before = self.stored.remove(&key);
            self.publish(key, before, None);
        } else if stored["metadata"]["deletionTimestamp"].is_null() {
            let mut object = Value::clone(&stored);
            object["metadata"]["deletionTimestamp"] = json!(format!("{:.0}", Timestamp::now()));
            return Ok(self.put(key, object));
        }
        Ok(stored)
    }

    fn put(&mut self, key: Key, mut object: Value) -> Arc<Value> {
        object["metadata"]["resourceVersion"] = json!((self.version + 1).to_string());
        let object = Arc::new(object);
        let before = self.stored.insert(key.clone(), object.clone());
        self.publish(key, before, Some(object.clone()));
        object
    }

    fn publish(&mut self, key: Key, before: Option<Arc<Value>>, after: Option<Arc<Value>>) {
        self.version += 1;
        let revision = ObjectRevision { number: self.version, key, before, after };
        self.watches.retain(|(filter, sender)| {
            filter.event(&revision).is_none_or(|event| sender.unbounded_send(event).is_ok())
        });
        while self.history.len() >= MIN_KEPT_REVISIONS.max(2 * self.stored.len()) {
            self.history.pop_front();
        }
        self.history.push_back(revision);
    }
}

pub fn check_preconditions(key: &Key, stored: &Value, preconditions: &Value) -> Result<(), StatusError> {
    let differs = |field: &&str| !preconditions[field].is_null() && preconditions[field] != stored["metadata"][field];
    match ["uid", "resourceVersion"].into_iter().find(differs) {
        Some(field) => Err(key.error(409, "Conflict", &format!("has a different {field} than the precondition"))),
        None => Ok(()),
    }
}

impl StatusError {
    pub fn status(&self) -> Value {
        let Self { code, reason, message } = self;
        let causes = [json!({"reason": reason, "message": message})];
        json!({
            "apiVersion": "v1", "kind": "Status", "status": "Failure",
            "code": code, "reason": reason, "message": message, "details": {"causes": causes},
        })
    }
}
