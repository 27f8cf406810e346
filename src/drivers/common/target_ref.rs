//! The keys `namespace`, `name` and `selector` of a driver's settings, and reading the object that they name.

use std::sync::Arc;

use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};

use super::error::{ObserveError, TargetError};
use crate::{
    domain::types::names::short_list,
    drivers::TargetObject,
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Object, Reader, if_served},
    },
    schema::text::{FieldError, SelectorText, Text},
};

/// Stands for all namespaces, or for the name of a target that a selector has yet to find.
const WILDCARD: &str = "*";

/// Declares the settings of a driver whose target is in a namespace.
macro_rules! namespaced_driver {
    ($(#[$doc:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields, rename_all = "camelCase")]
        pub struct $name {
            /// The target's namespace. With a selector, `"*"` stands for all namespaces.
            namespace: $crate::schema::text::Text,
            /// The target's name.
            name: Option<$crate::schema::text::Text>,
            /// In place of `name`: each object with these labels is a target.
            #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::schema::scalars::not_blank")]
            selector: Option<$crate::schema::text::SelectorText>,
            $($fields)*
        }

        impl $name {
            fn object_ref(&self) -> $crate::drivers::common::target_ref::TargetRef<'_> {
                $crate::drivers::common::target_ref::TargetRef {
                    namespace: Some(&self.namespace),
                    name: self.name.as_ref(),
                    selector: self.selector.as_ref(),
                }
            }
        }
    };
}
pub(in crate::drivers) use namespaced_driver;

/// Which objects a driver upgrades: one object by name, or each object that a selector matches.
#[derive(Clone, Copy)]
pub struct TargetRef<'a> {
    /// `None` for a cluster-scoped object.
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
            Some(namespace) if &**namespace != WILDCARD => namespace.validate_name("namespace"),
            Some(_) if self.selector.is_none() => {
                Err(FieldError::at("namespace", "`namespace: \"*\"` needs a `selector` in place of `name`"))
            }
            _ => Ok(()),
        }
    }

    /// Checks that `namespace` is given if, and only if, the kind is namespaced.
    pub fn check_scope(self, kind: &str, is_namespaced: bool) -> Result<(), TargetError> {
        match (is_namespaced, self.namespace) {
            (true, None) => Err(TargetError::NamespaceRequired { kind: kind.to_owned() }),
            (false, Some(_)) => Err(TargetError::NamespaceNotAllowed { kind: kind.to_owned() }),
            (true, Some(_)) | (false, None) => Ok(()),
        }
    }

    /// The namespace to read from. Empty for all namespaces, and for a cluster-scoped object.
    pub fn namespace(self) -> &'a str {
        self.namespace.map(|text| &**text).filter(|namespace| *namespace != WILDCARD).unwrap_or_default()
    }

    pub fn name(self) -> &'a str {
        self.name.map_or(WILDCARD, |name| name)
    }

    pub fn target(self, api_version: &str, kind: &str) -> TargetObject {
        let namespace = self.namespace.map(ToString::to_string).unwrap_or_default();
        TargetObject { api_version: api_version.into(), kind: kind.into(), namespace, name: self.name().into() }
    }

    /// The target as messages name it, such as `Deployment shop/cart`.
    pub fn title(self, kind: &str) -> String {
        let slash = if self.namespace().is_empty() { "" } else { "/" };
        format!("{kind} {}{slash}{}", self.namespace(), self.name())
    }

    /// Permissions on the target, limited to its name unless a selector is used.
    pub fn permissions(self, verbs: &[&'static str], group: &str, resource: &str) -> Vec<Permission> {
        let permissions = Permission::for_verbs(verbs, group, resource, self.namespace());
        match self.name {
            Some(name) => Permission::on_object(name, permissions).collect(),
            None => permissions,
        }
    }

    /// Reads the named object. If the object is missing, the error lists the other objects of its kind.
    pub async fn find<K: Object>(self, reader: &mut Reader) -> Result<Arc<K>, ObserveError> {
        let kind = K::kind(&());
        match if_served(reader.get::<K>(self.namespace(), self.name()).await)? {
            None => Err(TargetError::kind_not_served(&kind, &K::api_version(&())).into()),
            Some(None) => {
                let others = reader.list::<K>(self.namespace(), Filter::All).await;
                Err(self.not_found(&kind, others).into())
            }
            Some(Some(object)) => self.reject_if_deleted(&kind, object),
        }
    }

    /// Like [`Self::find`], for a kind that is known only at run time.
    pub async fn find_dynamic(
        self,
        resource: &ApiResource,
        reader: &mut Reader,
    ) -> Result<Arc<DynamicObject>, ObserveError> {
        match reader.list_any(resource, self.namespace(), Filter::Name(self.name().into())).await?.pop() {
            None => {
                let others = reader.list_any(resource, self.namespace(), Filter::All).await;
                Err(self.not_found(&resource.kind, others).into())
            }
            Some(object) => self.reject_if_deleted(&resource.kind, object),
        }
    }

    fn not_found(self, kind: &str, others: Result<Vec<Arc<impl ResourceExt>>, ApiError>) -> TargetError {
        let title = self.title(kind);
        let Ok(others) = others else { return TargetError::NotFound { title } };
        let scope = if self.namespace().is_empty() { "cluster" } else { "namespace" };
        TargetError::NotFoundAmong { title, scope, existing: short_list(others.iter().map(|other| other.name_any())) }
    }

    fn reject_if_deleted<K: ResourceExt>(self, kind: &str, object: Arc<K>) -> Result<Arc<K>, ObserveError> {
        if object.meta().deletion_timestamp.is_some() {
            return Err(TargetError::BeingDeleted { title: self.title(kind) }.into());
        }
        Ok(object)
    }
}
