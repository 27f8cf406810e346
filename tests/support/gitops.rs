//! Stand-ins for Flux and Argo CD. They follow the branch's tip, and write the status that their upstream documents.
//! They render nothing: the version in the cluster's file becomes the image's tag.

use std::{fs, path::PathBuf, time::Duration};

use fleetup::sim::{
    Faults,
    kinds::{self, ResourceKind},
    remote::{JsonApi, now},
};
use serde_json::{Value, json};

use super::{
    crds::{APPLICATION, KUSTOMIZATION},
    git::{Repository, git},
    member::Member,
    wait_until,
};

const STATEFUL_SET: &ResourceKind = &kinds::namespaced("apps/v1", "statefulsets", "StatefulSet");

/// A cluster's file, as people save it.
pub fn manifest(version: &str) -> String {
    format!(
        "# The shop's cart\r\nspec:\r\n  chart:\r\n    spec:\r\n      version:  '{version}'   # see the changelog\r\n"
    )
}

pub fn file_of(cluster: &str) -> String {
    format!("clusters/{cluster}/cart.yaml")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Controller {
    HelmRelease,
    /// With no health check, which is Flux's default.
    Kustomization,
    ArgoCd,
    /// Applies the version, and has no object of its own.
    Other,
}

struct Syncer {
    controller: Controller,
    objects: JsonApi,
    sets: JsonApi,
    namespace: String,
    repository: PathBuf,
    file: String,
    /// The last commit that was fetched, and the version in it.
    source: (String, String),
}

impl Controller {
    pub fn verify_key(self) -> &'static str {
        match self {
            Self::HelmRelease => "helmRelease",
            Self::Kustomization => "kustomization",
            Self::ArgoCd => "argoCd",
            Self::Other => "statefulSet",
        }
    }

    pub fn kind(self) -> &'static ResourceKind {
        match self {
            Self::HelmRelease => kinds::HELM_RELEASE,
            Self::Kustomization => KUSTOMIZATION,
            Self::ArgoCd => APPLICATION,
            Self::Other => STATEFUL_SET,
        }
    }

    pub async fn install(self, member: &Member, repository: &Repository) {
        let (objects, sets) = (member.remote(self.kind()), member.remote(STATEFUL_SET));
        let spec = match self {
            Self::HelmRelease => json!({"chart": {"spec": {"chart": "cart", "version": "1.0.0"}}}),
            Self::ArgoCd => {
                json!({"source": {"path": "clusters", "targetRevision": "HEAD"}, "syncPolicy": {"automated": {}}})
            }
            Self::Kustomization | Self::Other => json!({"path": "./clusters"}),
        };
        if self != Self::Other {
            objects.create("cart", json!({"spec": spec})).await.unwrap();
        }
        if self == Self::HelmRelease {
            let labels =
                json!({"helm.toolkit.fluxcd.io/name": "cart", "helm.toolkit.fluxcd.io/namespace": member.namespace});
            sets.patch("cart", json!({"metadata": {"labels": labels}})).await.unwrap();
        }
        let mut syncer = Syncer {
            controller: self,
            objects,
            sets,
            namespace: member.namespace.clone(),
            repository: repository.path.clone(),
            file: file_of(&member.name),
            source: Default::default(),
        };
        member.spawn_operator(async move |faults| {
            loop {
                let faults = faults.borrow().clone();
                syncer.sync(&faults).await.ok();
                tokio::time::sleep(Duration::from_millis(150)).await;
            }
        });
        wait_until(
            async || member.remote(self.kind()).get("cart").await.unwrap(),
            |object| !object["status"].is_null(),
        )
        .await;
    }
}

impl Syncer {
    fn fetch(&mut self) {
        let Ok(commit) = fs::read_to_string(self.repository.join("refs/heads/main")) else { return };
        if commit.trim() != self.source.0 {
            let text = git(&self.repository, &["show", &format!("{}:{}", commit.trim(), self.file)]);
            self.source = (commit.trim().to_owned(), text.split('\'').rev().nth(1).unwrap().to_owned());
        }
    }

    async fn sync(&mut self, faults: &Faults) -> kube::Result<()> {
        let object = self.objects.get("cart").await?;
        if object["spec"]["suspend"] == true
            || (self.controller == Controller::ArgoCd && object["spec"]["syncPolicy"].is_null())
        {
            return Ok(());
        }
        self.fetch();
        let version = &self.source.1;
        if self.controller == Controller::HelmRelease && object["spec"]["chart"]["spec"]["version"] != *version {
            return self.objects.patch("cart", json!({"spec": {"chart": {"spec": {"version": version}}}})).await;
        }
        let mut set = self.sets.get("cart").await?;
        let containers = &mut set["spec"]["template"]["spec"]["containers"];
        let image = json!(format!("shop/cart:{version}"));
        if containers[0]["image"] != image {
            containers[0]["image"] = image;
            return self.sets.patch("cart", json!({"spec": {"template": {"spec": {"containers": containers}}}})).await;
        }
        let status = &set["status"];
        let is_healthy = status["observedGeneration"] == set["metadata"]["generation"]
            && status["updatedReplicas"] == 3
            && status["readyReplicas"] == 3;
        let status = match self.controller {
            Controller::HelmRelease => self.release_status(&object, is_healthy, faults.unsigned.contains(version)),
            Controller::Kustomization => self.kustomization_status(&object),
            Controller::ArgoCd => self.application_status(&object, is_healthy, faults.unsigned.contains(version)),
            Controller::Other => return Ok(()),
        };
        self.objects.set_status(&object, status).await.map(drop)
    }

    /// `observedGeneration` follows only when the upgrade has ended, and each condition has its own.
    fn release_status(&self, release: &Value, is_healthy: bool, has_failed_hook: bool) -> Value {
        let (generation, version) = (&release["metadata"]["generation"], &self.source.1);
        let mut status = if release["status"].is_null() { json!({}) } else { release["status"].clone() };
        let condition = |kind, value, reason| json!({"type": kind, "status": value, "reason": reason, "message": "Helm upgrade", "observedGeneration": generation});
        if status["observedGeneration"] == *generation {
            return status;
        }
        status["lastAttemptedRevision"] = json!(version);
        if !is_healthy {
            status["conditions"] =
                json!([condition("Ready", "Unknown", "Progressing"), condition("Reconciling", "True", "Progressing")]);
            return status;
        }
        let (value, reason, state) = if has_failed_hook {
            ("False", "UpgradeFailed", "failed")
        } else {
            ("True", "UpgradeSucceeded", "deployed")
        };
        let earlier = status["history"].as_array().cloned().unwrap_or_default();
        status["history"] = [json!({"chartVersion": format!("{version}+0123456789ab"), "status": state})]
            .into_iter()
            .chain(earlier)
            .collect();
        status["conditions"] = json!([condition("Ready", value, reason), condition("Released", value, reason)]);
        status["observedGeneration"] = generation.clone();
        status
    }

    fn kustomization_status(&self, kustomization: &Value) -> Value {
        let (generation, revision) = (&kustomization["metadata"]["generation"], format!("main@sha1:{}", self.source.0));
        json!({
            "observedGeneration": generation, "lastAppliedRevision": revision, "lastAttemptedRevision": revision,
            "conditions": [{"type": "Ready", "status": "True", "reason": "ReconciliationSucceeded", "observedGeneration": generation}],
            "inventory": {"entries": [{"id": format!("{}_cart_apps_StatefulSet", self.namespace), "v": "v1"}]},
        })
    }

    fn application_status(&self, application: &Value, is_healthy: bool, has_failed_hook: bool) -> Value {
        let commit = &self.source.0;
        let mut operation = application["status"]["operationState"].clone();
        if operation["syncResult"]["revision"] != *commit {
            let phase = if has_failed_hook { "Failed" } else { "Succeeded" };
            operation = json!({"phase": phase, "message": "a PostSync hook", "finishedAt": now(), "syncResult": {"revision": commit}});
        }
        json!({
            "sync": {"status": "Synced", "revision": commit, "comparedTo": {"source": application["spec"]["source"]}},
            "health": {"status": if is_healthy { "Healthy" } else { "Progressing" }},
            "reconciledAt": operation["finishedAt"], "operationState": operation,
            "resources": [{"group": "apps", "kind": "StatefulSet", "namespace": self.namespace, "name": "cart"}],
        })
    }
}
