//! Admin gates: what an administrator has to acknowledge before a cluster may leave its minor version.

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

const GATES: (&str, &str) = ("openshift-config-managed", "admin-gates");
const ACKS: (&str, &str) = ("openshift-config", "admin-acks");

/// With nothing to acknowledge, the gates are only read to name them.
pub fn permissions(acknowledges: bool) -> Vec<Permission> {
    let on = |verbs, (namespace, name)| {
        Permission::on_object(name, Permission::for_verbs(verbs, "", "configmaps", namespace))
    };
    let read = on(&["get"], GATES).chain(on(&["list", "watch"], ACKS));
    if acknowledges { read.chain(on(&["patch"], ACKS)).collect() } else { Permission::optional(read) }
}

#[derive(Default)]
pub struct AdminGates {
    /// The keys of those that are shut and listed in `acks`.
    listed: Vec<String>,
    /// The others, with their explanations.
    unlisted: Vec<(String, String)>,
    acks: Option<Arc<ConfigMap>>,
}

impl AdminGates {
    pub async fn read(reader: &mut Reader, current: &Version, listed: &[Text]) -> Result<Self, ApiError> {
        let read = async {
            Ok::<_, ApiError>((
                reader.fetch::<ConfigMap>(GATES.0, GATES.1).await?,
                reader.get::<ConfigMap>(ACKS.0, ACKS.1).await?,
            ))
        };
        let (gates, acks) = match read.await {
            // They would only have added detail to the cluster's own refusal.
            Err(error) if error.kind == ErrorKind::Forbidden && listed.is_empty() => return Ok(Self::default()),
            read => read?,
        };
        let (major, minor) = current.major_minor().unwrap_or_default();
        let is_given =
            |key: &str| acks.as_ref().and_then(|map| map.data.as_ref()?.get(key)).is_some_and(|it| it == "true");
        let all = gates.and_then(|map| map.data.clone()).unwrap_or_default().into_iter();
        let shut = all.filter(|(key, _)| key.starts_with(&format!("ack-{major}.{minor}-")) && !is_given(key));
        let (wanted, unlisted): (Vec<_>, _) = shut.partition(|(key, _)| listed.iter().any(|ack| **ack == **key));
        Ok(Self { listed: wanted.into_iter().map(|(key, _)| key).collect(), unlisted, acks })
    }

    pub fn blockers(&self) -> impl Iterator<Item = Wait> {
        self.unlisted.iter().map(|(key, text)| {
            Wait::new(
                Reason::Invalid,
                format!("the admin gate {key} is shut; once it is dealt with, list it in `acks`. It says: {text}"),
            )
        })
    }

    /// The write that gives the acknowledgements which are listed and due.
    pub fn acknowledge(&self) -> Option<Write> {
        let acks = self.acks.as_deref().filter(|_| !self.listed.is_empty())?;
        let data: Map<_, _> = self.listed.iter().map(|key| (key.clone(), Value::from("true"))).collect();
        Some(Write::merge(acks, json!({"data": data}), format!("acknowledge {}", short_list(&self.listed))))
    }
}
