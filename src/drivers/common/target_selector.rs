//! Expands a driver's `selector` into targets, and narrows the driver's settings to one of those targets.

use kube::ResourceExt;
use serde::Deserialize;
use serde_json::json;

use crate::{
    domain::types::{
        names::{TargetName, short_list},
        wait::{Reason, Wait},
    },
    drivers::{DriverSpec, TargetObject},
    k8s::read::{Filter, Reader},
    schema::text::SelectorText,
};

/// A target's name is `kind/namespace/name`, or `kind/name` for a cluster-scoped object.
fn namespace_and_name(target: &TargetName) -> (Option<&str>, &str) {
    let after_kind = target.as_str().split_once('/').map_or("", |(_, rest)| rest);
    after_kind.split_once('/').map_or((None, after_kind), |(namespace, name)| (Some(namespace), name))
}

impl DriverSpec {
    pub fn selector(&self) -> Option<&SelectorText> {
        self.driver().target_ref()?.selector
    }

    /// The targets that the driver's selector matches. A cluster without the kind's API group has no targets.
    /// With `only`, no other object is read.
    pub async fn matching_targets(
        &self,
        only: Option<&TargetName>,
        reader: &mut Reader,
    ) -> Result<Vec<TargetName>, Wait> {
        let driver = self.driver();
        let Some(target_ref) = driver.target_ref() else { return Ok(Vec::new()) };
        let Some(selector) = target_ref.selector else { return Ok(Vec::new()) };
        let target = driver.target();
        for api_version in driver.api_versions() {
            let kinds = reader.discover(&api_version).await.map_err(|error| error.wait())?;
            if kinds.is_empty() {
                continue;
            }
            let Some((resource, is_namespaced)) = kinds.iter().find(|(resource, _)| resource.kind == target.kind)
            else {
                let served = short_list(kinds.iter().map(|(resource, _)| &resource.kind));
                let message = format!("{api_version} has no kind {}; its kinds are: {served}", target.kind);
                return Err(Wait::new(Reason::Invalid, message));
            };
            if let Err(error) = target_ref.check_scope(&target.kind, *is_namespaced) {
                return Err(Wait::new(Reason::Invalid, error.to_string()));
            }
            let (namespace, filter) = match only.map(namespace_and_name) {
                Some((namespace, name)) => (namespace.unwrap_or_default(), Filter::Name(name.to_owned())),
                None => (target_ref.namespace(), Filter::Labels(selector.to_string())),
            };
            let mut objects = reader.list_any(resource, namespace, filter).await.map_err(|error| error.wait())?;
            if only.is_some() {
                let selector = selector.selector().map_err(|error| Wait::new(Reason::Invalid, error.to_string()))?;
                objects.retain(|object| selector.matches(object.labels()));
            }
            let mut matches = Vec::new();
            for object in objects.iter().filter(|object| object.metadata.deletion_timestamp.is_none()) {
                let namespace = object.namespace().unwrap_or_default();
                matches.push(TargetObject { namespace, name: object.name_any(), ..target.clone() }.id());
            }
            return Ok(matches);
        }
        let group = target.api_version.split_once('/').map_or("", |(group, _)| group);
        let served = reader.versions_of(group).await.map_err(|error| error.wait())?;
        if served.is_empty() {
            return Ok(Vec::new());
        }
        let message = format!("the cluster does not serve {}; it serves: {}", target.api_version, short_list(&served));
        Err(Wait::new(Reason::Invalid, message))
    }

    /// The same settings, with the selector replaced by the namespace and the name of one matching target.
    pub fn for_target(self, target: &TargetName) -> Result<Self, Wait> {
        if self.selector().is_none() {
            return Ok(self);
        }
        let (namespace, name) = namespace_and_name(target);
        let mut settings = json!(self);
        json_patch::merge(
            &mut settings[<&str>::from(&self)],
            &json!({"namespace": namespace, "name": name, "selector": null}),
        );
        Self::deserialize(&settings).map_err(|error| {
            Wait::new(Reason::Invalid, format!("the driver's settings cannot name the target {target}: {error}"))
        })
    }
}
