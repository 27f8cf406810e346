//! The simulated API server's routes: turns an HTTP request into an operation on the cluster's objects.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE, request::Parts};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Bytes, Frame};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::SelectorExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    SimCluster, kinds,
    objects::{Key, ObjectFilter, ObjectStorage, StatusError, check_preconditions},
    patch,
    standins::nodes,
};
use crate::domain::types::{names::Labels, version::Version};

/// An HTTP response of the simulated API server.
pub type SimResponse = Response<UnsyncBoxBody<Bytes, Infallible>>;

pub fn reply(result: Result<Value, StatusError>) -> SimResponse {
    let (code, body) = match result {
        Ok(body) => (200, body),
        Err(error) => (error.code, error.status()),
    };
    let mut reply = json_response(&body);
    *reply.status_mut() = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    reply
}

fn json_response(body: &impl Serialize) -> SimResponse {
    as_json(Full::from(serde_json::to_vec(body).unwrap_or_default()).boxed_unsync())
}

#[derive(Serialize)]
struct ObjectList<'a> {
    #[serde(flatten)]
    head: Value,
    items: Vec<&'a Arc<Value>>,
}

fn as_json(body: UnsyncBoxBody<Bytes, Infallible>) -> SimResponse {
    let mut reply = Response::new(body);
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

fn stream(events: impl Stream<Item = Vec<u8>> + Send + 'static) -> SimResponse {
    as_json(StreamBody::new(events.map(|event| Ok(Frame::data(event.into())))).boxed_unsync())
}

pub fn bad_request(message: impl ToString) -> StatusError {
    StatusError { code: 400, reason: "BadRequest", message: message.to_string() }
}

fn unknown_route(head: &Parts) -> StatusError {
    StatusError {
        code: 404,
        reason: "NotFound",
        message: format!("the simulator has no {} {}", head.method, head.uri.path()),
    }
}

/// Returns the body of `/version`: the kubelet version of the control plane node, if the cluster has that node.
fn version(cluster: &SimCluster) -> Value {
    let node =
        cluster.objects().get(&Key { kind: kinds::NODE, namespace: String::new(), name: nodes::SERVER.into() }).ok();
    let version = Version::from(node.as_deref().map_or("v1.34.0+simulated", nodes::version));
    let (major, minor) = version.major_minor().unwrap_or_default();
    json!({"major": major.to_string(), "minor": minor.to_string(), "gitVersion": version})
}

pub fn handle_request(cluster: &SimCluster, head: &Parts, body: &[u8]) -> SimResponse {
    route(cluster, head, body).unwrap_or_else(|error| reply(Err(error)))
}

fn route(cluster: &SimCluster, head: &Parts, body: &[u8]) -> Result<SimResponse, StatusError> {
    let found = |value| Ok(reply(Ok(value)));
    let path: Vec<_> = head.uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
    let (api_version, rest) = match path[..] {
        ["version"] => return found(version(cluster)),
        ["metrics"] => return Ok(Response::new(Full::from("apiserver_current_inflight_requests 0\n").boxed_unsync())),
        ["api"] => return found(json!({"kind": "APIVersions", "versions": ["v1"]})),
        ["apis"] => return found(kinds::groups()),
        ["apis", "authorization.k8s.io", _, "selfsubjectrulesreviews"] => {
            let rules = [json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"]})];
            return found(json!({"status": {"resourceRules": rules, "nonResourceRules": [], "incomplete": false}}));
        }
        ["api", version, ref rest @ ..] => (version.to_owned(), rest),
        ["apis", group, version, ref rest @ ..] => (format!("{group}/{version}"), rest),
        _ => return Err(unknown_route(head)),
    };
    let (namespace, plural, rest) = match *rest {
        [] => return found(kinds::resources(&api_version)),
        ["namespaces", namespace, plural, ref rest @ ..] => (namespace, plural, rest),
        [plural, ref rest @ ..] => ("", plural, rest),
    };
    let kind = kinds::find(&api_version, plural).ok_or_else(|| unknown_route(head))?;
    let key = Key { kind, namespace: namespace.to_owned(), name: rest.first().copied().unwrap_or_default().to_owned() };
    let parameters = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let parameters: HashMap<_, _> = parameters.into_owned().filter(|(_, value)| !value.is_empty()).collect();
    let body = if body.is_empty() {
        Value::Null
    } else {
        serde_json::from_slice(body)
            .map_err(|error| bad_request(format!("the simulator accepts only JSON bodies: {error}")))?
    };
    let is_dry_run = parameters.contains_key("dryRun") || !body["dryRun"].is_null();
    if is_dry_run && head.method != "PATCH" && rest.last() != Some(&"eviction") {
        return Err(bad_request("the simulator supports dry runs only for patches and evictions"));
    }

    let mut objects = cluster.objects();
    let object = match (head.method.as_str(), rest) {
        ("GET", []) => return list(&mut objects, key, &parameters),
        ("GET", [_] | [_, "status"]) => objects.get(&key)?,
        ("POST", []) => {
            let name = body["metadata"]["name"].as_str().filter(|name| !name.is_empty());
            objects.create(Key { name: name.ok_or_else(|| bad_request("a name is required"))?.into(), ..key }, body)?
        }
        ("PUT", [_] | [_, "status"]) => objects.update(key, body, rest.len() > 1)?,
        ("PATCH", [_] | [_, "status"]) => {
            let mut object = Arc::unwrap_or_clone(objects.get(&key)?);
            let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
            patch::apply(content_type.unwrap_or_default(), &mut object, body).map_err(bad_request)?;
            if is_dry_run { object.into() } else { objects.update(key, object, rest.len() > 1)? }
        }
        ("DELETE", [_]) => objects.delete(key, &body)?,
        ("POST", [_, "eviction"]) if kind == kinds::POD => {
            evict(&mut objects, key, &body["deleteOptions"], is_dry_run)?;
            return found(json!({"apiVersion": "v1", "kind": "Status", "status": "Success", "code": 201}));
        }
        _ => return Err(unknown_route(head)),
    };
    Ok(json_response(&object))
}

fn list(
    objects: &mut ObjectStorage,
    mut key: Key,
    parameters: &HashMap<String, String>,
) -> Result<SimResponse, StatusError> {
    let mut node = None;
    if let Some(fields) = parameters.get("fieldSelector") {
        let is_single = !fields.contains(',');
        match fields.split_once('=') {
            Some(("metadata.name", name)) if is_single => key.name = name.trim_start_matches('=').into(),
            Some(("spec.nodeName", name)) if is_single => node = Some(name.trim_start_matches('=').into()),
            _ => {
                return Err(bad_request(
                    "the simulator supports only the field selectors metadata.name and spec.nodeName",
                ));
            }
        }
    }
    let labels = parameters.get("labelSelector").map(|text| text.parse()).transpose().map_err(bad_request)?;
    let number = |name| parameters.get(name).map(|text| text.parse::<u64>()).transpose().map_err(bad_request);
    let filter = ObjectFilter { key, labels, node };
    if parameters.get("watch").is_some_and(|watch| watch == "true" || watch == "1") {
        let timeout = Duration::from_secs(number("timeoutSeconds")?.unwrap_or(1800));
        let events = objects.watch(filter, number("resourceVersion")?.filter(|version| *version > 0));
        return Ok(stream(events.take_until(tokio::time::sleep(timeout))));
    }
    // The token holds the first page's resource version, and the next object. Later pages show the objects as they are
    // by then, which a watch from that version repeats.
    let first_page = format!("{}/{}/", objects.version, filter.key.namespace);
    let token = parameters.get("continue").unwrap_or(&first_page);
    let [version, namespace, name] = token.split('/').collect::<Vec<_>>()[..] else {
        return Err(bad_request("the continue token is not valid"));
    };
    let limit = number("limit")?.and_then(|limit| usize::try_from(limit).ok()).filter(|limit| *limit > 0);
    let mut remaining =
        objects.list_from(&filter, Key { kind: filter.key.kind, namespace: namespace.into(), name: name.into() });
    let items = remaining.by_ref().take(limit.unwrap_or(usize::MAX)).map(|(_, object)| object).collect();
    let mut head = json!({
        "apiVersion": filter.key.kind.api_version,
        "kind": format!("{}List", filter.key.kind.name),
        "metadata": {"resourceVersion": version},
    });
    if let Some((next, _)) = remaining.next() {
        head["metadata"]["continue"] = json!(format!("{version}/{}/{}", next.namespace, next.name));
    }
    Ok(json_response(&ObjectList { head, items }))
}

fn evict(objects: &mut ObjectStorage, key: Key, options: &Value, is_dry_run: bool) -> Result<(), StatusError> {
    let pod = objects.get(&key)?;
    check_preconditions(&key, &pod, &options["preconditions"])?;
    let labels = Labels::deserialize(&pod["metadata"]["labels"]).unwrap_or_default();
    let covers = |budget: &Value| {
        let selector = LabelSelector::deserialize(&budget["spec"]["selector"]).ok();
        let selector = selector.and_then(|selector| kube::core::Selector::try_from(selector).ok());
        selector.is_some_and(|selector| selector.matches(&labels))
    };
    let budgets = ObjectFilter {
        key: Key { kind: kinds::POD_DISRUPTION_BUDGET, name: String::new(), ..key.clone() },
        labels: None,
        node: None,
    };
    let budget = objects.list(&budgets).find(|(_, budget)| covers(budget));
    let budget = budget.map(|(key, budget)| (key.clone(), Value::clone(budget)));
    let is_running = pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null();
    if is_running && let Some((budget_key, mut budget)) = budget {
        let allowed = budget["status"]["disruptionsAllowed"].as_u64().and_then(|allowed| allowed.checked_sub(1));
        let left = allowed.ok_or_else(|| key.error(429, "DisruptionBudget", "is needed by its disruption budget"))?;
        budget["status"]["disruptionsAllowed"] = json!(left);
        if !is_dry_run {
            objects.update(budget_key, budget, true)?;
        }
    }
    if is_dry_run { Ok(()) } else { objects.delete(key, options).map(drop) }
}
