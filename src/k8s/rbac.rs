//! Asks a cluster whether fleetup has the permissions that an upgrade needs.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, ResourceRule, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec, SelfSubjectRulesReview,
    SelfSubjectRulesReviewSpec,
};
use kube::{Api, api::PostParams};

use super::{SYSTEM_NAMESPACE, client::Client, error::ApiError, read::in_namespace};
use crate::domain::types::{
    names::short_hash,
    wait::{Reason, Wait},
};

/// How long a review that found nothing missing is trusted. The probe before a start often directly follows another probe.
const GRANT_CACHE_TTL: Duration = Duration::from_secs(10);

/// One verb on one resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    /// Empty for the whole cluster.
    pub namespace: String,
    pub group: String,
    /// With its subresource, as in `pods/eviction`.
    pub resource: String,
    pub verb: &'static str,
    /// Set where a grant for this one object is enough.
    pub name: Option<String>,
    /// Preflight does not check this permission: an upgrade can do without it, or another server enforces it.
    pub is_optional: bool,
}

impl Permission {
    pub fn for_verbs(verbs: &[&'static str], group: &str, resource: &str, namespace: &str) -> Vec<Self> {
        verbs
            .iter()
            .map(|verb| Self {
                namespace: namespace.to_owned(),
                group: group.into(),
                resource: resource.into(),
                verb,
                name: None,
                is_optional: false,
            })
            .collect()
    }

    /// Narrows permissions to one object.
    pub fn on_object(name: &str, each: Vec<Self>) -> impl Iterator<Item = Self> {
        each.into_iter().map(move |needed| Self { name: Some(name.to_owned()), ..needed })
    }

    pub fn optional(each: impl IntoIterator<Item = Self>) -> Vec<Self> {
        each.into_iter().map(|needed| Self { is_optional: true, ..needed }).collect()
    }

    /// The permission to read the UID that identifies a cluster. Without it, a cluster is identified by its server and its CA.
    pub fn identity() -> Vec<Self> {
        Self::optional(Self::on_object(SYSTEM_NAMESPACE, Self::for_verbs(&["get"], "", "namespaces", "")))
    }

    pub fn is_wider_than(&self, other: &Self) -> bool {
        let is_alike = (&self.group, &self.resource, self.verb) == (&other.group, &other.resource, other.verb);
        let covers = (self.namespace.is_empty() || self.namespace == other.namespace)
            && (self.name.is_none() || self.name == other.name);
        is_alike && covers && (&self.namespace, &self.name) != (&other.namespace, &other.name)
    }

    /// The namespace whose rules review shows this permission. Every namespace's review has the cluster-wide rules.
    fn review_namespace(&self) -> &str {
        if self.namespace.is_empty() { SYSTEM_NAMESPACE } else { &self.namespace }
    }

    fn is_granted_by(&self, rule: &ResourceRule) -> bool {
        let has = |list: &[String], wanted: &str| list.iter().any(|item| item == wanted || item == "*");
        has(&rule.verbs, self.verb)
            && has(rule.api_groups.as_deref().unwrap_or_default(), &self.group)
            && has(rule.resources.as_deref().unwrap_or_default(), &self.resource)
            && rule
                .resource_names
                .as_ref()
                .is_none_or(|names| names.is_empty() || self.name.as_ref().is_some_and(|name| names.contains(name)))
    }

    async fn is_allowed(&self, client: &Client) -> Result<bool, ApiError> {
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((&self.resource, ""));
        let attributes = ResourceAttributes {
            namespace: Some(self.namespace.clone()),
            group: Some(self.group.clone()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            verb: Some(self.verb.into()),
            name: self.name.clone(),
            ..ResourceAttributes::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let answer = client
            .call("create", "an access review", Api::all(client.kube()).create(&PostParams::default(), &review))
            .await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }
}

/// Names every permission that is missing.
pub async fn missing(client: &Client, needed: &[Permission]) -> Result<Option<Wait>, ApiError> {
    let mut sorted: Vec<_> = needed.iter().filter(|needed| !needed.is_optional).collect();
    sorted.sort_by_key(|needed| (needed.review_namespace(), *needed));
    sorted.dedup();
    let asked = short_hash(&format!("{sorted:?}"));
    let last_grant = client.cached::<(String, Instant)>("permissions");
    if last_grant.is_some_and(|(granted, at)| granted == asked && at.elapsed() < GRANT_CACHE_TTL) {
        return Ok(None);
    }
    let mut denied = BTreeMap::<_, Vec<_>>::new();
    for group in sorted.chunk_by(|a, b| a.review_namespace() == b.review_namespace()) {
        // One request shows most grants. Webhook authorizers list none, so the rest are checked one by one.
        let rules = rules(client, group[0].review_namespace()).await?;
        let unsure: Vec<_> =
            group.iter().filter(|needed| !rules.iter().any(|rule| needed.is_granted_by(rule))).collect();
        let answers = try_join_all(unsure.iter().map(|needed| needed.is_allowed(client))).await?;
        for (needed, _) in unsure.into_iter().zip(answers).filter(|(_, allowed)| !allowed) {
            denied.entry((&needed.namespace, &needed.resource, &needed.group)).or_default().push(needed.verb);
        }
    }
    if denied.is_empty() {
        client.cache("permissions", (asked, Instant::now()));
        return Ok(None);
    }
    let phrases: Vec<_> = denied
        .into_iter()
        .map(|((namespace, resource, group), verbs)| {
            let dot = if group.is_empty() { "" } else { "." };
            format!("{} {resource}{dot}{group}{}", verbs.join(", "), in_namespace(namespace))
        })
        .collect();
    let message = format!(
        "the kubeconfig's user may not {}; `fleetup rbac` prints what it needs",
        phrases.join("; and may not ")
    );
    Ok(Some(Wait::new(Reason::Forbidden, message)))
}

async fn rules(client: &Client, namespace: &str) -> Result<Vec<ResourceRule>, ApiError> {
    let spec = SelfSubjectRulesReviewSpec { namespace: Some(namespace.to_owned()) };
    let review = SelfSubjectRulesReview { spec, ..Default::default() };
    let answer = client
        .call("create", "a rules review", Api::all(client.kube()).create(&PostParams::default(), &review))
        .await?;
    Ok(answer.status.map(|status| status.resource_rules).unwrap_or_default())
}
