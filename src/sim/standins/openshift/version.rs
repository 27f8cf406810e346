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
        let (cluster, operators) = (self.versions.get("version").await?, self.operators.list().await?);
        let (spec, mut status) = (&cluster["spec"], cluster["status"].clone());
        let desired = text(&cluster["status"]["desired"]["version"]);
        let obstacle = self.obstacle(desired, &operators).await?;
        set_condition(
            &mut status,
            "Upgradeable",
            obstacle.is_none(),
            "Checked",
            obstacle.as_deref().unwrap_or_default(),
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
        (status["availableUpdates"], status["conditionalUpdates"]) = (available.into(), conditional.into());
        status["observedGeneration"] = cluster["metadata"]["generation"].clone();
        let is_moving = status["history"][0]["state"] != "Completed";
        let mut moved = false;
        if is_moving {
            moved = self.advance(&mut status, &operators, faults).await?;
        } else {
            consider(&spec["desiredUpdate"], &mut status, obstacle, faults);
        }
        let is_failing = is_moving && operators.iter().any(|operator| is_true(&operator["status"], "Degraded"));
        set_condition(
            &mut status,
            "Failing",
            is_failing,
            "Checked",
            if is_failing { "an operator is degraded" } else { "" },
        );
        let is_moving = status["history"][0]["state"] != "Completed";
        set_condition(&mut status, "Progressing", is_moving, "Checked", "");
        set_condition(&mut status, "Available", true, "Checked", "");
        Ok(self.versions.set_status(&cluster, status).await? || moved)
    }

    /// Why the cluster may not leave its minor version.
    async fn obstacle(&self, release: &str, operators: &[Value]) -> kube::Result<Option<String>> {
        let (gates, acks) = (self.managed.get("admin-gates").await?, self.settings.get("admin-acks").await?);
        let (major, minor) = Version::from(release).major_minor().unwrap_or_default();
        let mut keys = gates["data"].as_object().into_iter().flat_map(|data| data.keys());
        let gate = keys.find(|key| key.starts_with(&format!("ack-{major}.{minor}-")) && acks["data"][key] != "true");
        let objects = |it: &&Value| {
            items(&it["status"]["conditions"]).any(|it| it["type"] == "Upgradeable" && it["status"] == "False")
        };
        let operator =
            operators.iter().find(objects).map(|operator| format!("operator {} is not upgradeable", name(operator)));
        Ok(operator.or(gate.map(|_| "an administrator has to acknowledge a change".into())))
    }

    /// Moves one operator on, or completes the release once the masters have it. True if an operator changed.
    async fn advance(&self, status: &mut Value, operators: &[Value], faults: &Faults) -> kube::Result<bool> {
        let release = text(&status["desired"]["version"]).to_owned();
        let Some(operator) = operators.iter().find(|it| it["status"]["versions"][0]["version"] != release) else {
            if self.pools.get("master").await?["status"]["configuration"]["name"]
                == super::pools::config("master", &release)
            {
                json_patch::merge(&mut status["history"][0], &json!({"state": "Completed", "completionTime": now()}));
            }
            return Ok(false);
        };
        let (mut next, is_first) = (operator["status"].clone(), name(operator) == super::OPERATORS[0]);
        let crashes = !is_first && faults.crashing.contains(&release);
        set_condition(&mut next, "Degraded", crashes, "Checked", "");
        if is_first || !(crashes || faults.hanging.contains(&release)) {
            next["versions"][0]["version"] = release.into();
        }
        self.operators.set_status(operator, next).await
    }
}

/// Accepts or refuses a request. As in a real cluster, a refused one is tried again for as long as it stands.
fn consider(asked: &Value, status: &mut Value, obstacle: Option<String>, faults: &Faults) {
    let current = text(&status["desired"]["version"]).to_owned();
    // It applies a release from the moment that it has loaded it, and only then moves `desired`. If the request is
    // gone by then, it applies the old release over that.
    let loaded = items(&status["conditions"]).find(|it| it["type"] == "ReleaseAccepted" && it["status"] == "True");
    let quoted = loaded.map(|it| text(&it["message"]).split('"').map(String::from).collect::<Vec<_>>());
    if let Some([_, version, _, image, ..]) = quoted.as_deref().filter(|words| words.get(1) != Some(&current)) {
        begin(status, version, image);
        if asked["version"] != **version {
            begin(status, &current, &graph::image(&current));
            set_condition(status, "ReleaseAccepted", true, "PayloadLoaded", &format!("version={current:?}"));
        }
        return;
    }
    let wanted = Some(text(&asked["version"])).filter(|version| !version.is_empty()).unwrap_or(&current);
    let is_offered = items(&status["availableUpdates"]).any(|release| release["version"] == wanted);
    let is_invalid = wanted != current && text(&asked["image"]).is_empty() && !is_offered;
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
        Some(text(&asked["image"]).to_owned()).filter(|image| !image.is_empty()).unwrap_or(graph::image(wanted));
    let refusal = match obstacle {
        _ if wanted == current || asked["force"] == true => None,
        _ if faults.unsigned.contains(wanted) => Some(("RetrievePayload", "its signature cannot be verified".into())),
        Some(why) if Version::from(current.as_str()).stream_to(&wanted.into()) != Stream::Z => {
            Some(("PreconditionChecks", why))
        }
        _ => None,
    };
    let (reason, why) = refusal.clone().unwrap_or(("PayloadLoaded", "loaded".into()));
    set_condition(
        status,
        "ReleaseAccepted",
        refusal.is_none(),
        reason,
        &format!("version={wanted:?} image={image:?}: {why}"),
    );
}

fn begin(status: &mut Value, version: &str, image: &str) {
    let entry = json!({"state": "Partial", "version": version, "image": image, "startedTime": now(), "completionTime": null, "verified": true});
    status["history"] = [&entry].into_iter().chain(items(&status["history"])).cloned().collect();
    status["desired"] = json!({"version": version, "image": image, "channels": graph::channels(version)});
}
