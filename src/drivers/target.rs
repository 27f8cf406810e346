//! The object that a driver upgrades, and the names, Lease and permissions that follow from it.

use k8s_openapi::api::core::v1::ObjectReference;

use crate::{
    domain::types::names::{TargetName, is_object_name, short_hash},
    k8s::{SYSTEM_NAMESPACE, lease::TargetLease, rbac::Permission},
};

/// The Kubernetes object that stands for a target. With a selector, its name is `*`, and its namespace may be too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetObject {
    pub api_version: String,
    pub kind: String,
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    pub name: String,
}

impl TargetObject {
    /// The target's name in the store and in the API, such as `statefulset/shop/cart`.
    pub fn id(&self) -> TargetName {
        let kind = self.kind.to_lowercase();
        let mut parts = vec![kind.as_str(), &self.namespace, &self.name];
        parts.retain(|part| !part.is_empty());
        parts.join("/").as_str().into()
    }

    /// The Lease that keeps two attempts from upgrading this target at once.
    pub fn lease(&self) -> TargetLease {
        let prefix = format!("fleetup-{}", self.kind.to_lowercase());
        let mut name = format!("{prefix}-{}", self.name);
        if !is_object_name(&name) {
            name = format!("{prefix}-{}", short_hash(&self.name));
        }
        let namespace = if self.namespace.is_empty() { SYSTEM_NAMESPACE } else { &self.namespace };
        TargetLease::new(namespace, name)
    }

    /// The permissions for the target's Lease and Events. With a selector, they cover every object that it can match.
    pub fn permissions(&self) -> Vec<Permission> {
        let mut permissions = self.lease().permissions();
        if self.name == "*" {
            for permission in &mut permissions {
                permission.name = None;
                permission.namespace = permission.namespace.replace('*', "");
            }
        }
        let event_namespace = match self.namespace.as_str() {
            "" => "default",
            "*" => "",
            namespace => namespace,
        };
        let events = Permission::for_verbs(&["create"], "events.k8s.io", "events", event_namespace);
        permissions.extend(Permission::optional(events));
        permissions
    }

    /// The reference by which an Event names this object.
    pub fn reference(&self, uid: &str) -> ObjectReference {
        ObjectReference {
            api_version: Some(self.api_version.clone()),
            kind: Some(self.kind.clone()),
            namespace: if self.namespace.is_empty() { None } else { Some(self.namespace.clone()) },
            name: Some(self.name.clone()),
            uid: Some(uid.to_owned()),
            ..ObjectReference::default()
        }
    }
}
