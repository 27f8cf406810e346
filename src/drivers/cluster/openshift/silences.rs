//! Maintenance silences: which there should be, and the next write that gets there.

use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use serde_json::Value;

use super::observation::OpenShiftObservation;
use crate::{
    clients::{
        Clients,
        alertmanager::{self, SILENCE_DURATION, Silence, SilenceChange},
        openshift_route::{self, MonitoringRoute},
    },
    domain::{
        schedule::time_after,
        types::wait::{Reason, Wait},
    },
    drivers::Effect,
    k8s::{error::ApiError, read::Reader},
};

/// Each change to a node or an operator is a step, and Alertmanager need not be asked at all of them.
const KEPT_FOR: Duration = Duration::from_secs(10);

/// Creates, extends or removes one silence in the cluster's Alertmanager.
#[derive(Debug)]
pub struct SilenceEffect {
    change: SilenceChange,
    description: String,
}

#[async_trait(?Send)]
impl Effect for SilenceEffect {
    fn description(&self) -> &str {
        &self.description
    }

    fn idempotency_key(&self) -> String {
        format!("{:?}", self.change)
    }

    async fn send(&self, clients: &Clients<'_>) -> Result<Value, ApiError> {
        // An outage of Alertmanager is not an outage of the cluster, so it must not stop the attempt's clocks.
        self.change.send(clients).await.map_err(|cause| ApiError::refused(&self.description, cause))?;
        Ok(Value::Null)
    }
}

#[derive(Clone)]
pub struct Silences {
    found: Result<(MonitoringRoute, Vec<Silence>), String>,
    read_at: Timestamp,
}

impl Silences {
    /// Routers restart during an upgrade, so a failed read must not hide the rest of the cluster.
    pub async fn read(reader: &mut Reader) -> Self {
        if let Some(known) =
            reader.cached_external::<Self>().filter(|known| Timestamp::now() < time_after(known.read_at, KEPT_FOR))
        {
            return known;
        }
        let found = async {
            let entrance = openshift_route::find(reader, openshift_route::ALERTMANAGER).await?;
            alertmanager::silences(&entrance, &Clients { kubernetes: reader }).await.map(|ours| (entrance, ours))
        };
        let silences = Self { found: found.await.map_err(|error| error.to_string()), read_at: Timestamp::now() };
        reader.cache_external(silences.clone());
        silences
    }

    pub fn unreadable(&self) -> Option<Wait> {
        self.found
            .as_ref()
            .err()
            .map(|why| Wait::new(Reason::CheckUnknown, format!("the silences cannot be read: {why}")))
    }

    pub fn remove(&self) -> Option<SilenceEffect> {
        let (entrance, ours) = self.found.as_ref().ok()?;
        ours.first().map(|silence| expire(entrance, silence))
    }
}

fn expire(entrance: &MonitoringRoute, silence: &Silence) -> SilenceEffect {
    SilenceEffect {
        change: SilenceChange::expire(entrance, silence),
        description: format!("remove the silence {}", silence.id),
    }
}

impl OpenShiftObservation {
    /// The next write that makes the silences what this part of the upgrade needs.
    pub fn silence(&self) -> Option<SilenceEffect> {
        let silences = self.silences.as_ref()?;
        let (entrance, ours) = silences.found.as_ref().ok()?;
        let platform =
            vec![("severity", "warning|info".into()), ("namespace", "openshift.*|kube.*|redhat.*|default".into())];
        let mut wanted = vec![(format!("Upgrade to {}: the platform's warnings", self.to), platform)];
        if !self.settings.silence_alerts.is_empty() && !self.is_control_plane_done() {
            let names: Vec<_> = self.settings.silence_alerts.iter().map(|name| regex::escape(name)).collect();
            wanted.push((
                format!("Upgrade to {}: the control plane's alerts", self.to),
                vec![("alertname", names.join("|"))],
            ));
        }
        let spent = ours.iter().find(|silence| wanted.iter().all(|(comment, _)| *comment != silence.comment));
        spent.map(|silence| expire(entrance, silence)).or_else(|| {
            wanted.iter().find_map(|(comment, matchers)| {
                let known =
                    ours.iter().filter(|silence| silence.comment == *comment).max_by_key(|silence| silence.ends_at);
                let verb = if known.is_some() { "extend" } else { "create" };
                known.is_none_or(|silence| silence.ends_at < time_after(silences.read_at, SILENCE_DURATION / 2)).then(
                    || SilenceEffect {
                        change: SilenceChange::set(entrance, known, comment, matchers),
                        description: format!("{verb} the silence {comment:?}"),
                    },
                )
            })
        })
    }
}
