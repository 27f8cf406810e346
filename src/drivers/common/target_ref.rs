//! Where a driver's target is: one object by name, or each that a selector matches.

use std::sync::Arc;

use kube::{ResourceExt, api::ApiResource};
use serde_json::json;

use crate::{
    domain::types::{
        names::{TargetName, short_list},
        wait::{Reason, Wait},
    },
    drivers::{DriverSpec, TargetObject},
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Object, Reader, if_served},
    },
    schema::text::{FieldError, SelectorText, Text},
};

const ANY: &str = "*";

/// Declares the settings of a driver whose target is in a namespace.
macro_rules! namespaced_driver {
    ($(#[$doc:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields, rename_all = "camelCase")]
        pub struct $name {
            /// With a selector, `"*"` stands for all.
            namespace: $crate::schema::text::Text,
            name: Option<$crate::schema::text::Text>,
            /// In place of `name`: each object with these labels is a target.
            #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::schema::scalars::not_blank")]
            selector: Option<$crate::schema::text::SelectorText>,
            $($fields)*
        }

        impl $name {
            fn here(&self) -> $crate::drivers::common::target_ref::TargetRef<'_> {
                let (namespace, name, selector) = (Some(&self.namespace), self.name.as_ref(), self.selector.as_ref());
                $crate::drivers::common::target_ref::TargetRef { namespace, name, selector }
            }
        }
    };
}
pub(in crate::drivers) use namespaced_driver;

#[derive(Clone, Copy)]
pub struct TargetRef<'a> {
    /// `None` for an object of the whole cluster.
    pub namespace: Option<&'a Text>,
    pub name: Option<&'a Text>,
    pub selector: Option<&'a SelectorText>,
}

impl<'a> TargetRef<'a> {
    pub fn validate(self) -> Result<(), FieldError> {
        match (self.name, self.selector) {
            (Some(_), Some(_)) => return Err(FieldError::at("selector", "give `name` or `selector`, not both")),
            (None, None) => return Err(FieldError::at("name", "give `name`, or a `selector` for several targets")),
            (Some(name), None) => name.validate_name("name")?,
            (None, Some(_)) => {}
        }
        match self.namespace {
            Some(any) if &**any == ANY && self.selector.is_none() => {
                Err(FieldError::at("namespace", "all namespaces need a `selector` in place of `name`"))
            }
            Some(namespace) if &**namespace != ANY => namespace.validate_name("namespace"),
            _ => Ok(()),
        }
    }

    /// Empty for all, or for none.
    pub fn namespace(self) -> &'a str {
        self.namespace.map(|text| &**text).filter(|namespace| *namespace != ANY).unwrap_or_default()
    }

    pub fn name(self) -> &'a str {
        self.name.map_or(ANY, |name| name)
    }

    pub fn target(self, api_version: &str, kind: &str) -> TargetObject {
        let namespace = self.namespace.map(ToString::to_string).unwrap_or_default();
        TargetObject { api_version: api_version.into(), kind: kind.into(), namespace, name: self.name().into() }
    }

    /// `Deployment shop/cart`, for messages.
    pub fn title(self, kind: &str) -> String {
        let slash = if self.namespace().is_empty() { "" } else { "/" };
        format!("{kind} {}{slash}{}", self.namespace(), self.name())
    }

    /// On the target itself.
    pub fn permissions(self, verbs: &[&'static str], group: &str, resource: &str) -> Vec<Permission> {
        let each = Permission::for_verbs(verbs, group, resource, self.namespace());
        match self.name {
            Some(name) => Permission::on_object(name, each).collect(),
            None => each,
        }
    }

    /// The inner error lists what there is instead.
    pub async fn find<K: Object>(self, reader: &mut Reader) -> Result<Result<Arc<K>, String>, ApiError> {
        let kind = K::kind(&());
        Ok(match if_served(reader.get::<K>(self.namespace(), self.name()).await)? {
            None => Err(not_served(&kind, &K::api_version(&()))),
            Some(None) => Err(self.lack(&kind, reader.list::<K>(self.namespace(), Filter::All).await)),
            Some(Some(object)) => self.alive(&kind, object),
        })
    }

    pub async fn find_dynamic(
        self,
        resource: &ApiResource,
        reader: &mut Reader,
    ) -> Result<Result<Arc<kube::api::DynamicObject>, String>, ApiError> {
        Ok(match reader.list_any(resource, self.namespace(), Filter::Name(self.name().into())).await?.pop() {
            None => Err(self.lack(&resource.kind, reader.list_any(resource, self.namespace(), Filter::All).await)),
            Some(object) => self.alive(&resource.kind, object),
        })
    }

    fn lack(self, kind: &str, others: Result<Vec<Arc<impl ResourceExt>>, ApiError>) -> String {
        let has = if self.namespace().is_empty() { "cluster" } else { "namespace" };
        let hint =
            others.map(|all| format!("; the {has} has: {}", short_list(all.iter().map(|other| other.name_any()))));
        format!("there is no {}{}", self.title(kind), hint.unwrap_or_default())
    }

    fn alive<K: ResourceExt>(self, kind: &str, object: Arc<K>) -> Result<Arc<K>, String> {
        if object.meta().deletion_timestamp.is_some() {
            Err(format!("{} is being deleted", self.title(kind)))
        } else {
            Ok(object)
        }
    }
}

pub fn not_served(kind: &str, api_version: &str) -> String {
    format!("the cluster has no kind {kind} in {api_version}; install its CRD, or select other clusters")
}

impl DriverSpec {
    pub fn selector(&self) -> Option<&SelectorText> {
        self.driver().target_ref()?.selector
    }

    /// The targets that its selector finds. A cluster that lacks their kind has none.
    pub async fn matching_targets(&self, reader: &mut Reader) -> Result<Vec<TargetName>, Wait> {
        let (driver, mut found) = (self.driver(), Vec::new());
        let (Some(place), Some(selector), target) = (driver.target_ref(), self.selector(), driver.target()) else {
            return Ok(found);
        };
        for api_version in driver.api_versions() {
            let kinds = reader.discover(&api_version).await.map_err(|error| error.wait())?;
            let Some((resource, is_namespaced)) = kinds.iter().find(|(resource, _)| resource.kind == target.kind)
            else {
                if kinds.is_empty() {
                    continue;
                }
                let known = short_list(kinds.iter().map(|(resource, _)| &resource.kind));
                return Err(Wait::new(
                    Reason::Invalid,
                    format!("{api_version} has no kind {}, but: {known}", target.kind),
                ));
            };
            if *is_namespaced != place.namespace.is_some() {
                return Err(Wait::new(Reason::Invalid, scope_mistake(&target.kind, *is_namespaced)));
            }
            let objects = reader.list_any(resource, place.namespace(), Filter::Labels(selector.to_string())).await;
            let alive = objects
                .map_err(|error| error.wait())?
                .into_iter()
                .filter(|it| it.metadata.deletion_timestamp.is_none());
            found.extend(alive.map(|it| {
                TargetObject { namespace: it.namespace().unwrap_or_default(), name: it.name_any(), ..target.clone() }
                    .id()
            }));
            return Ok(found);
        }
        let group = target.api_version.split_once('/').map_or("", |(group, _)| group);
        let served = reader.versions_of(group).await.map_err(|error| error.wait())?;
        let message = format!("the cluster does not serve {}, but: {}", target.api_version, short_list(&served));
        if served.is_empty() { Ok(found) } else { Err(Wait::new(Reason::Invalid, message)) }
    }

    /// The same settings, naming one of the selector's matches.
    pub fn for_target(self, target: &TargetName) -> Result<Self, Wait> {
        if self.selector().is_none() {
            return Ok(self);
        }
        let (mut parts, mut settings) = (target.as_str().split('/').skip(1), json!(self));
        let (name, namespace) = (parts.clone().last(), parts.next().filter(|_| parts.next().is_some()));
        json_patch::merge(
            &mut settings[<&str>::from(&self)],
            &json!({"namespace": namespace, "name": name, "selector": null}),
        );
        serde_json::from_value(settings)
            .map_err(|error| Wait::new(Reason::Invalid, format!("{target} cannot be named: {error}")))
    }
}

pub fn scope_mistake(kind: &str, is_namespaced: bool) -> String {
    if is_namespaced {
        format!("a {kind} is in a namespace; set `namespace`")
    } else {
        format!("a {kind} is in no namespace; take `namespace` out")
    }
}
