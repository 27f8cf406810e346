//! An admission webhook for one member's namespace, which its real API server calls.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use fleetup::sim::kinds::{self, ResourceKind};
use serde_json::{Value, json};

use super::{
    http_server::{HttpServer, json_response},
    member::Member,
    wait_until,
};

pub const WEBHOOKS: &ResourceKind = &kinds::cluster_scoped(
    "admissionregistration.k8s.io/v1",
    "mutatingwebhookconfigurations",
    "MutatingWebhookConfiguration",
);

/// A registered mutating webhook.
pub struct Webhook {
    is_down: Arc<AtomicBool>,
    _server: HttpServer,
}

impl Webhook {
    /// `admit` may change the object, or refuse it with a code and a message.
    pub async fn start(
        member: &Member,
        resources: &[&str],
        admit: impl Fn(&mut Value) -> Result<(), (u16, &'static str)> + Send + Sync + 'static,
    ) -> Self {
        let is_down = Arc::<AtomicBool>::default();
        let is_called = Arc::<AtomicBool>::default();
        let down = is_down.clone();
        let called = is_called.clone();
        let server = HttpServer::start(true, move |request| {
            called.store(true, Ordering::Relaxed);
            let mut review: Value = serde_json::from_str(request.body()).unwrap();
            let request = review["request"].take();
            let mut object = request["object"].clone();
            // ConfigMaps serve only to detect that the webhook is active.
            let decision = if request["kind"]["kind"] == "ConfigMap" { Ok(()) } else { admit(&mut object) };
            review["response"] = match decision {
                Ok(()) => {
                    let patch = STANDARD.encode(json!(json_patch::diff(&request["object"], &object)).to_string());
                    json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch})
                }
                Err((code, message)) => {
                    json!({"uid": request["uid"], "allowed": false, "status": {"code": code, "message": message}})
                }
            };
            std::future::ready(json_response(if down.load(Ordering::Relaxed) { 503 } else { 200 }, &review))
        })
        .await;
        let resources = [resources, &["configmaps"]].concat();
        let webhook = json!({
            "name": "policy.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": {"url": server.url, "caBundle": STANDARD.encode(&server.ca_pem)},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": member.namespace}},
            "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": resources}],
        });
        let name = format!("{}-{:08x}", member.namespace, fastrand::u32(..));
        member.remote(WEBHOOKS).create(&name, json!({"webhooks": [webhook]})).await.unwrap();
        // The API server takes a moment to start calling a new webhook.
        let send_dry_run = async || {
            member.create("api/v1/configmaps?dryRun=All", json!({"metadata": {"name": "probe"}})).await;
            is_called.load(Ordering::Relaxed)
        };
        wait_until(send_dry_run, |is_called| *is_called).await;
        Self { is_down, _server: server }
    }

    /// Starts a webhook that passes each image of a pod or a pod template through `rewrite`.
    pub async fn rewriting(member: &Member, resources: &[&str], rewrite: fn(&str) -> String) -> Self {
        Self::start(member, resources, move |object| {
            let path = if object["kind"] == "Pod" { "/spec/containers" } else { "/spec/template/spec/containers" };
            for container in object.pointer_mut(path).and_then(Value::as_array_mut).into_iter().flatten() {
                container["image"] = rewrite(container["image"].as_str().unwrap()).into();
            }
            Ok(())
        })
        .await
    }

    pub fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, Ordering::Relaxed);
    }
}
