//! The driver `images`, whose target is an app: the workloads that share some labels and run some repositories.
//!
//! The workloads move one after another, each through the observation that its own driver uses. This module decides
//! whose turn it is, and combines what the workloads report into one status and one result.

mod assessment;
mod cleanup;
mod cron_job;
mod kinds;
mod next;
mod observation;
mod plan;
mod status;
mod turns;
mod undo;
mod workload;
mod writes;

use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use strum::IntoEnumIterator;

use self::{kinds::AppKind, observation::AppObservation};
use crate::{
    domain::{
        spec::rollout::Capabilities,
        types::{
            names::{is_object_name, short_hash},
            version::Version,
        },
    },
    drivers::{
        Driver, Observation, ObserveContext, TargetObject,
        common::{container::ImageSettings, error::into_observation, image},
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::{
        scalars::not_blank,
        text::{FieldError, SelectorText, Text},
    },
};

/// The settings of the driver `images`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ImagesDriver {
    /// The app's namespace.
    namespace: Text,
    /// The labels of the app's Deployments, StatefulSets, DaemonSets and CronJobs. Together they are one target.
    selector: SelectorText,
    /// The image repositories that get the version. Containers of other repositories are left alone.
    repositories: Vec<Text>,
    /// The workloads that go first, each as `NAME` or `KIND/NAME`. The others follow.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    order: Option<Vec<Text>>,
    /// The tag to write, such as `"{{ to }}-alpine"`. Default: the version.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    tag: Option<Text>,
    /// Allows an image that is pinned by a digest to be replaced by a tag without a digest. Default: false.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    unpin: bool,
    /// Looks up each tag's digest in its registry, once for each run, and writes the images with them. Default: false.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pin: bool,
}

impl ImagesDriver {
    /// The image settings of one workload. `containers` are those that run one of the repositories.
    fn image_settings<'a>(&'a self, containers: Option<&'a [Text]>) -> ImageSettings<'a> {
        ImageSettings {
            container: None,
            containers,
            repository: None,
            tag: self.tag.as_ref(),
            unpin: self.unpin,
            pin: self.pin,
        }
    }

    fn order(&self) -> &[Text] {
        self.order.as_deref().unwrap_or_default()
    }

    /// The selector's last word, for people, and its hash, which tells the apps of a namespace apart. The repositories
    /// are left out, so that an app keeps its history when it gains one.
    fn app_name(&self) -> String {
        let selector = self.selector.selector().map_or(self.selector.to_string(), |parsed| parsed.to_string());
        let mut words = selector.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        let word = words.rfind(|word| !word.is_empty()).unwrap_or_default();
        format!("{}-{}", word.to_lowercase(), short_hash(&selector))
    }

    fn validate_repositories(&self, to: &Version) -> Result<(), FieldError> {
        let invalid = |message: String| Err(FieldError::at("repositories", message));
        if self.repositories.is_empty() {
            return invalid("list the image repositories that get the version".to_owned());
        }
        for (index, repository) in self.repositories.iter().enumerate() {
            if !image::is_repository(&repository.sample()) {
                return invalid(format!(
                    "{repository:?} is not an image repository; leave out any tag, digest or https://"
                ));
            }
            let is_same = |earlier: &Text| image::short_repository(earlier) == image::short_repository(repository);
            if self.repositories[..index].iter().any(is_same) {
                return invalid(format!("{repository:?} is listed twice; list each repository once"));
            }
        }
        if to.digest().is_some() && self.repositories.len() > 1 {
            let message = "a digest belongs to one repository, and the driver lists several; write the version alone";
            return Err(FieldError::in_version(message.to_owned()));
        }
        Ok(())
    }

    fn validate_order(&self) -> Result<(), FieldError> {
        let order = self.order();
        for (index, entry) in order.iter().enumerate() {
            let sample = entry.sample();
            let is_valid = match sample.split_once('/') {
                Some((kind, name)) => kind.parse::<AppKind>().is_ok() && is_object_name(name),
                None => is_object_name(&sample),
            };
            if !is_valid {
                let message = format!(
                    "{entry:?} does not name a workload; write NAME, or KIND/NAME with the kind deployment, statefulSet, daemonSet or cronJob"
                );
                return Err(FieldError::at("order", message));
            }
            if order[..index].iter().any(|earlier| earlier.eq_ignore_ascii_case(entry)) {
                return Err(FieldError::at("order", format!("{entry:?} is listed twice; list each workload once")));
            }
        }
        Ok(())
    }
}

#[async_trait(?Send)]
impl Driver for ImagesDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.namespace.validate_name("namespace")?;
        self.validate_repositories(to)?;
        self.validate_order()?;
        self.image_settings(None).validate(to)
    }

    fn accepts_digest(&self) -> bool {
        true
    }

    /// No object stands for an app, so this one does not exist in the cluster.
    fn target(&self) -> TargetObject {
        TargetObject {
            api_version: "fleetup.io/v1".into(),
            kind: "Images".into(),
            namespace: self.namespace.to_string(),
            name: self.app_name(),
        }
    }

    fn identity(&self) -> Value {
        let Self { namespace, selector, repositories, tag, pin, order: _, unpin: _ } = self;
        json!({"namespace": namespace, "selector": selector, "repositories": repositories, "tag": tag, "pin": pin})
    }

    fn permissions(&self) -> Vec<Permission> {
        kinds::permissions(&self.namespace, AppKind::iter())
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_mins(10)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: true, pausable: true, whole_cluster: false }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(AppObservation::read(self, context).await)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn driver(extra: Value) -> ImagesDriver {
        let mut settings = json!({"namespace": "shop", "selector": "part-of=shop", "repositories": ["corp/api"]});
        json_patch::merge(&mut settings, &extra);
        serde_json::from_value(settings).unwrap()
    }

    #[test]
    fn only_the_namespace_and_the_meaning_of_the_selector_name_the_target() {
        let id = |extra| driver(extra).target().id();
        let plain = id(json!({}));
        assert!(plain.as_str().starts_with("images/shop/shop-"), "{plain}");
        assert_eq!(id(json!({"selector": "part-of = shop", "repositories": ["corp/web"], "order": ["web"]})), plain);
        assert_eq!(id(json!({"selector": {"part-of": "shop"}})), plain);
        assert_ne!(id(json!({"selector": "part-of!=shop"})), plain);
        assert_ne!(id(json!({"selector": "team=shop"})), plain);
    }

    #[test]
    fn invalid_settings_are_refused_at_their_key() {
        let digest = format!("1.1.0@sha256:{}", "a".repeat(64));
        for (extra, version, key) in [
            (json!({"namespace": "*"}), "1.1.0", Some("namespace")),
            (json!({"repositories": []}), "1.1.0", Some("repositories")),
            (json!({"repositories": ["corp/api:1.0.0"]}), "1.1.0", Some("repositories")),
            (json!({"repositories": ["redis", "docker.io/library/redis"]}), "1.1.0", Some("repositories")),
            (json!({"repositories": ["corp/api", "corp/web"]}), digest.as_str(), None),
            (json!({"order": ["job/migrate"]}), "1.1.0", Some("order")),
            (json!({"order": ["cronJob/a", "cronjob/a"]}), "1.1.0", Some("order")),
            (json!({"tag": "alpine"}), "1.1.0", Some("tag")),
        ] {
            assert_eq!(driver(extra.clone()).validate(&version.into()).map_err(|error| error.key), Err(key), "{extra}");
        }
        let valid = driver(json!({"order": ["StatefulSet/db", "api-{{ cluster.name }}"]}));
        assert_eq!(valid.validate(&digest.as_str().into()), Ok(()));
    }
}
