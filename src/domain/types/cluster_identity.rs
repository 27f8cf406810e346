//! The identity of the cluster that a kubeconfig context points to, and whether that identity has changed.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::wait::{Reason, Wait};

/// How many earlier identities are kept for each cluster of the fleet.
const MAX_EARLIER_IDENTITIES: usize = 10;

/// The values that tell one Kubernetes cluster from another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterIdentity {
    /// The UID of the namespace `kube-system`. `None` without the permission to read that namespace.
    pub uid: Option<String>,
    pub server: String,
    /// A hash of the certificate authority.
    pub authority: String,
}

/// The identities that one cluster entry of the fleet has had.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct IdentityHistory {
    pub known: Option<ClusterIdentity>,
    /// Set while the entry's context points to a cluster other than `known`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replacement: Option<Box<ClusterIdentity>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<ClusterIdentity>,
    /// The UID of the cluster's object in its hub at the time when `known` was observed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hub_object: Option<String>,
}

/// The management cluster through which a target was last read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManagementCluster {
    pub name: String,
    pub identity: ClusterIdentity,
}

impl fmt::Display for ClusterIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.uid {
            Some(uid) => write!(f, "{} (kube-system {uid})", self.server),
            None => write!(f, "{} (CA {})", self.server, self.authority),
        }
    }
}

impl ClusterIdentity {
    pub fn is_same(&self, other: &Self) -> bool {
        match (&self.uid, &other.uid) {
            (Some(own), Some(other)) => own == other,
            _ => self.server == other.server && self.authority == other.authority,
        }
    }

    /// Fails if `found` is another cluster. `title` names the cluster entry in the message, such as `cluster prod-1`.
    pub fn ensure_same(&self, found: &Self, title: &str) -> Result<(), Wait> {
        if self.is_same(found) {
            return Ok(());
        }
        let message = format!(
            "the context of {title} now points to {found} instead of {self}; point the context back, or accept the new cluster with `fleetup retry ROLLOUT --cluster NAME`"
        );
        Err(Wait::new(Reason::IdentityChanged, message))
    }
}

impl IdentityHistory {
    /// Records the identity that a probe has found.
    pub fn observe(&mut self, found: ClusterIdentity, hub_object: Option<&String>) {
        if self.known.as_ref().is_some_and(|known| !known.is_same(&found)) {
            self.replacement = Some(Box::new(found));
            return;
        }
        // Keep the known UID: losing the permission to read `kube-system` does not make this another cluster.
        let uid = found.uid.or(self.known.take().and_then(|known| known.uid));
        self.known = Some(ClusterIdentity { uid, ..found });
        self.replacement = None;
        self.hub_object = hub_object.cloned();
    }

    /// Makes the replacement the known identity. Returns false if there is no replacement.
    pub fn accept_replacement(&mut self) -> bool {
        let Some(replacement) = self.replacement.take() else { return false };
        self.earlier.extend(self.known.replace(*replacement));
        self.earlier.drain(..self.earlier.len().saturating_sub(MAX_EARLIER_IDENTITIES));
        true
    }

    pub fn has_seen(&self, identity: &ClusterIdentity) -> bool {
        self.known.iter().chain(&self.earlier).any(|seen| seen.is_same(identity))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_is_identified_by_its_uid_or_else_by_its_server_and_ca() {
        let identity = |uid: Option<&str>, server: &str, authority: &str| ClusterIdentity {
            uid: uid.map(Into::into),
            server: server.into(),
            authority: authority.into(),
        };
        let mut identities = IdentityHistory::default();
        for (found, is_same) in [
            (identity(None, "a", "x"), true),
            (identity(None, "a", "y"), false),
            (identity(Some("1"), "b", "x"), false),
            (identity(Some("1"), "a", "x"), true),
            (identity(Some("1"), "b", "y"), true),
            (identity(None, "b", "y"), true),
            (identity(Some("2"), "b", "y"), false),
        ] {
            identities.observe(found.clone(), None);
            assert_eq!(identities.replacement.is_none(), is_same, "{found:?}");
        }
        assert!(identities.accept_replacement() && identities.has_seen(&identity(Some("1"), "c", "z")));
    }
}
