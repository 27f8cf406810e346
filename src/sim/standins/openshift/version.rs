//! The cluster-version operator.

use serde_json::{Value, json};

use super::{OpenShift, graph};
use crate::{
    domain::types::version::{Stream, Version},
    sim::{
        Faults,
        remote::{is_true, items, name, now, set_condition, text},
    },
};

impl OpenShift {
    pub(super) async fn reconcile_version(&self, faults: &Faults) -> kube::Result<bool> {
        let cluster = self.versions.get("version").await?;
        let operators = self.operators.list().await?;
        let spec = &cluster["spec"];
        let mut status = cluster["status"].clone();
        let desired = text(&cluster["status"]["desired"]["version"]);
        let minor_upgrade_blocker = self.minor_upgrade_blocker(desired, &operators).await?;
        set_condition(
            &mut status,
            "Upgradeable",
            minor_upgrade_blocker.is_none(),
            "Checked",
            minor_upgrade_blocker.as_deref().unwrap_or_default(),
        );
        let is_listed = graph::channels(desired).iter().any(|channel| spec["channel"] == **channel);
        let reason = if is_listed {
            "Retrieved"
        } else if spec["channel"].is_null() {
            "NoChannel"
        } else {
            "VersionNotFound"
        };
        set_condition(&mut status, "RetrievedUpdates", is_listed, reason, "");
        let (available, conditional) = graph::updates(desired, if is_listed { text(&spec["channel"]) } else { "" });
        status["availableUpdates"] = available.into();
        status["conditionalUpdates"] = conditional.into();
        status["observedGeneration"] = cluster["metadata"]["generation"].clone();
        let is_updating = status["history"][0]["state"] != "Completed";
        let mut changed = false;
        if is_updating {
            changed = self.advance(&mut status, &operators, faults).await?;
        } else {
            handle_update_request(&spec["desiredUpdate"], &mut status, minor_upgrade_blocker, faults);
        }
        let is_failing = is_updating && operators.iter().any(|operator| is_true(&operator["status"], "Degraded"));
        set_condition(
            &mut status,
            "Failing",
            is_failing,
            "Checked",
            if is_failing { "an operator is degraded" } else { "" },
        );
        let is_updating = status["history"][0]["state"] != "Completed";
        set_condition(&mut status, "Progressing", is_updating, "Checked", "");
        set_condition(&mut status, "Available", true, "Checked", "");
        Ok(self.versions.set_status(&cluster, status).await? || changed)
    }

    /// Returns why the cluster may not be upgraded to another minor version, if there is a reason.
    async fn minor_upgrade_blocker(&self, release: &str, operators: &[Value]) -> kube::Result<Option<String>> {
        let gates = self.managed.get("admin-gates").await?;
        let acks = self.settings.get("admin-acks").await?;
        let (major, minor) = Version::from(release).major_minor().unwrap_or_default();
        let mut keys = gates["data"].as_object().into_iter().flat_map(|data| data.keys());
        let gate = keys.find(|key| key.starts_with(&format!("ack-{major}.{minor}-")) && acks["data"][key] != "true");
        let is_blocking = |operator: &&Value| {
            items(&operator["status"]["conditions"])
                .any(|condition| condition["type"] == "Upgradeable" && condition["status"] == "False")
        };
        let operator = operators
            .iter()
            .find(is_blocking)
            .map(|operator| format!("operator {} is not upgradeable", name(operator)));
        Ok(operator.or(gate.map(|_| "an administrator has to acknowledge a change".into())))
    }

    /// Upgrades one operator, or completes the release once the master pool is on it. Returns whether an operator changed.
    async fn advance(&self, status: &mut Value, operators: &[Value], faults: &Faults) -> kube::Result<bool> {
        let release = text(&status["desired"]["version"]).to_owned();
        let Some(operator) = operators.iter().find(|operator| operator["status"]["versions"][0]["version"] != release)
        else {
            if self.pools.get("master").await?["status"]["configuration"]["name"]
                == super::pools::config("master", &release)
            {
                json_patch::merge(&mut status["history"][0], &json!({"state": "Completed", "completionTime": now()}));
            }
            return Ok(false);
        };
        let mut next = operator["status"].clone();
        let is_first = name(operator) == super::OPERATORS[0];
        let crashes = !is_first && faults.crashing.contains(&release);
        set_condition(&mut next, "Degraded", crashes, "Checked", "");
        if is_first || !(crashes || faults.hanging.contains(&release)) {
            next["versions"][0]["version"] = release.into();
        }
        self.operators.set_status(operator, next).await
    }
}

/// Accepts or refuses a request. As in a real cluster, a refused request is retried until it is withdrawn.
fn handle_update_request(request: &Value, status: &mut Value, minor_upgrade_blocker: Option<String>, faults: &Faults) {
    let current = text(&status["desired"]["version"]).to_owned();
    // The operator applies a release as soon as the release is loaded, and only then changes `desired`. If the request
    // has been withdrawn by then, the operator applies the old release on top of the new release.
    let loaded = items(&status["conditions"])
        .find(|condition| condition["type"] == "ReleaseAccepted" && condition["status"] == "True");
    let quoted = loaded.map(|condition| text(&condition["message"]).split('"').map(String::from).collect::<Vec<_>>());
    if let Some([_, version, _, image, ..]) = quoted.as_deref().filter(|words| words.get(1) != Some(&current)) {
        begin_update(status, version, image);
        if request["version"] != **version {
            begin_update(status, &current, &graph::image(&current));
            set_condition(status, "ReleaseAccepted", true, "PayloadLoaded", &format!("version={current:?}"));
        }
        return;
    }
    let wanted = Some(text(&request["version"])).filter(|version| !version.is_empty()).unwrap_or(&current);
    let is_offered = items(&status["availableUpdates"]).any(|release| release["version"] == wanted);
    let is_invalid = wanted != current && text(&request["image"]).is_empty() && !is_offered;
    set_condition(
        status,
        "Invalid",
        is_invalid,
        "InvalidClusterVersion",
        if is_invalid { "the version is not among the updates" } else { "" },
    );
    if is_invalid {
        return;
    }
    let image =
        Some(text(&request["image"]).to_owned()).filter(|image| !image.is_empty()).unwrap_or(graph::image(wanted));
    let refusal = match minor_upgrade_blocker {
        _ if wanted == current || request["force"] == true => None,
        _ if faults.unsigned.contains(wanted) => Some(("RetrievePayload", "its signature cannot be verified".into())),
        Some(message) if Version::from(current.as_str()).stream_to(&wanted.into()) != Stream::Z => {
            Some(("PreconditionChecks", message))
        }
        _ => None,
    };
    let (reason, message) = refusal.clone().unwrap_or(("PayloadLoaded", "loaded".into()));
    set_condition(
        status,
        "ReleaseAccepted",
        refusal.is_none(),
        reason,
        &format!("version={wanted:?} image={image:?}: {message}"),
    );
}

fn begin_update(status: &mut Value, version: &str, image: &str) {
    let entry = json!({"state": "Partial", "version": version, "image": image, "startedTime": now(), "completionTime": null, "verified": true});
    status["history"] = [&entry].into_iter().chain(items(&status["history"])).cloned().collect();
    status["desired"] = json!({"version": version, "image": image, "channels": graph::channels(version)});
}
