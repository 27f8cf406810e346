//! Admin gates, which an administrator has to acknowledge before a cluster may leave its minor version.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Map, Value, json};

use crate::{
    domain::types::{
        names::short_list,
        version::Version,
        wait::{Reason, Wait},
    },
    k8s::{
        error::{ApiError, ErrorKind},
        rbac::Permission,
        read::Reader,
        write::Write,
    },
    schema::text::Text,
};

/// The namespace and name of the ConfigMap that lists the gates.
const GATES: (&str, &str) = ("openshift-config-managed", "admin-gates");
/// The namespace and name of the ConfigMap that holds the acknowledgements.
const ACKS: (&str, &str) = ("openshift-config", "admin-acks");

/// Without the setting `acks`, the gates are read only to name them in messages, so the permissions are optional.
pub fn permissions(has_acks: bool) -> Vec<Permission> {
    let on_config_map = |verbs, (namespace, name)| {
        Permission::on_object(name, Permission::for_verbs(verbs, "", "configmaps", namespace))
    };
    let read = on_config_map(&["get"], GATES).chain(on_config_map(&["list", "watch"], ACKS));
    if has_acks { read.chain(on_config_map(&["patch"], ACKS)).collect() } else { Permission::optional(read) }
}

/// The gates of the cluster's current minor version that are not acknowledged yet.
#[derive(Default)]
pub struct AdminGates {
    /// The keys of the gates that the setting `acks` lists.
    listed: Vec<String>,
    /// The keys and explanations of the other gates.
    unlisted: Vec<(String, String)>,
    acks: Option<Arc<ConfigMap>>,
}

impl AdminGates {
    /// `listed_acks` is the setting `acks`.
    pub async fn read(reader: &mut Reader, current: &Version, listed_acks: &[Text]) -> Result<Self, ApiError> {
        let read_both = async {
            Ok::<_, ApiError>((
                reader.fetch::<ConfigMap>(GATES.0, GATES.1).await?,
                reader.get::<ConfigMap>(ACKS.0, ACKS.1).await?,
            ))
        };
        let (gates, acks) = match read_both.await {
            // With nothing to acknowledge, the gates would only add detail to the cluster's own `Upgradeable=False`.
            Err(error) if error.kind == ErrorKind::Forbidden && listed_acks.is_empty() => return Ok(Self::default()),
            result => result?,
        };
        let (major, minor) = current.major_minor().unwrap_or_default();
        let prefix = format!("ack-{major}.{minor}-");
        let mut listed = Vec::new();
        let mut unlisted = Vec::new();
        for (key, explanation) in gates.and_then(|gates| gates.data.clone()).unwrap_or_default() {
            let ack = acks.as_ref().and_then(|acks| acks.data.as_ref()?.get(&key));
            if !key.starts_with(&prefix) || ack.is_some_and(|value| value == "true") {
                continue;
            }
            if listed_acks.iter().any(|listed| **listed == *key) {
                listed.push(key);
            } else {
                unlisted.push((key, explanation));
            }
        }
        Ok(Self { listed, unlisted, acks })
    }

    pub fn blockers(&self) -> impl Iterator<Item = Wait> {
        self.unlisted.iter().map(|(key, explanation)| {
            let message = format!(
                "the admin gate {key} is not acknowledged; follow its instructions, then list it in `acks`. It says: {explanation}"
            );
            Wait::new(Reason::Invalid, message)
        })
    }

    /// The write that acknowledges the listed gates.
    pub fn acknowledge(&self) -> Option<Write> {
        if self.listed.is_empty() {
            return None;
        }
        let data: Map<_, _> = self.listed.iter().map(|key| (key.clone(), Value::from("true"))).collect();
        Some(Write::merge(
            self.acks.as_deref()?,
            json!({"data": data}),
            format!("acknowledge {}", short_list(&self.listed)),
        ))
    }
}
