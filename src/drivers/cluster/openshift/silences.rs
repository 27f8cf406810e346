//! The setting `silences`: creates, extends and removes silences in the cluster's Alertmanager.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use serde_json::Value;

use super::observation::OpenShiftObservation;
use crate::{
    clients::{
        Clients,
        alertmanager::{self, AlertmanagerError, SILENCE_DURATION, Silence, SilenceChange},
        openshift_route::{self, MonitoringRoute},
    },
    domain::{
        schedule::time_after,
        types::wait::{Reason, Wait},
    },
    drivers::Effect,
    k8s::{error::ApiError, read::Reader},
};

/// Every change to a node or an operator causes a read of the cluster, and Alertmanager need not be asked each time.
const CACHE_DURATION: Duration = Duration::from_secs(10);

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

/// fleetup's silences in the cluster's Alertmanager, as last read.
#[derive(Clone)]
pub struct Silences {
    result: Result<(MonitoringRoute, Vec<Silence>), Arc<AlertmanagerError>>,
    read_at: Timestamp,
}

impl Silences {
    /// A failed read is kept and not returned: routers restart during an upgrade, and the rest of the cluster must
    /// still be observed then.
    pub async fn read(reader: &mut Reader) -> Self {
        if let Some(cached) = reader.cached_external::<Self>()
            && Timestamp::now() < time_after(cached.read_at, CACHE_DURATION)
        {
            return cached;
        }
        let list = async {
            let route = openshift_route::find(reader, openshift_route::ALERTMANAGER).await?;
            alertmanager::silences(&route, &Clients { kubernetes: reader }).await.map(|existing| (route, existing))
        };
        let silences = Self { result: list.await.map_err(Arc::new), read_at: Timestamp::now() };
        reader.cache_external(silences.clone());
        silences
    }

    pub fn read_failure(&self) -> Option<Wait> {
        let error = self.result.as_ref().err()?;
        Some(Wait::new(Reason::CheckUnknown, format!("the silences cannot be read: {error}")))
    }

    /// The effect that removes one of fleetup's silences, if any is left.
    pub fn remove_next(&self) -> Option<SilenceEffect> {
        let (route, existing) = self.result.as_ref().ok()?;
        existing.first().map(|silence| expire(route, silence))
    }
}

fn expire(route: &MonitoringRoute, silence: &Silence) -> SilenceEffect {
    SilenceEffect {
        change: SilenceChange::expire(route, silence),
        description: format!("remove the silence {}", silence.id),
    }
}

impl OpenShiftObservation {
    /// The comment and the matchers of each silence that the current step needs.
    /// The comments identify the silences in Alertmanager, so their wording must not change.
    fn wanted_silences(&self) -> Vec<(String, Vec<(&'static str, String)>)> {
        let platform =
            vec![("severity", "warning|info".into()), ("namespace", "openshift.*|kube.*|redhat.*|default".into())];
        let mut wanted = vec![(format!("Upgrade to {}: the platform's warnings", self.to), platform)];
        if !self.settings.silence_alerts.is_empty() && !self.is_control_plane_done() {
            let names: Vec<_> = self.settings.silence_alerts.iter().map(|name| regex::escape(name)).collect();
            let comment = format!("Upgrade to {}: the control plane's alerts", self.to);
            wanted.push((comment, vec![("alertname", names.join("|"))]));
        }
        wanted
    }

    /// The next effect that removes an unneeded silence, creates a missing silence, or extends a half-expired silence.
    pub fn next_silence_change(&self) -> Option<SilenceEffect> {
        let silences = self.silences.as_ref()?;
        let (route, existing) = silences.result.as_ref().ok()?;
        let wanted = self.wanted_silences();
        if let Some(unneeded) =
            existing.iter().find(|silence| wanted.iter().all(|(comment, _)| *comment != silence.comment))
        {
            return Some(expire(route, unneeded));
        }
        for (comment, matchers) in &wanted {
            let latest =
                existing.iter().filter(|silence| silence.comment == *comment).max_by_key(|silence| silence.ends_at);
            if latest.is_none_or(|silence| silence.ends_at < time_after(silences.read_at, SILENCE_DURATION / 2)) {
                let verb = if latest.is_some() { "extend" } else { "create" };
                return Some(SilenceEffect {
                    change: SilenceChange::set(route, latest, comment, matchers),
                    description: format!("{verb} the silence {comment:?}"),
                });
            }
        }
        None
    }
}
