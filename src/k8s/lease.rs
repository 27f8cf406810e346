//! The Lease that keeps a second fleetup from upgrading the same target. Every change to the Lease is a compare-and-swap.
//!
//! `actors/upgrader/lease.rs` renews it during an attempt, and stops all writes after a failed renewal.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ObjectMeta, PostParams, Preconditions},
};
use tokio::time::Instant;

use super::{
    client::Client,
    connect::kubeconfig::Endpoint,
    error::{ApiError, ErrorKind},
    rbac::Permission,
};
use crate::{
    domain::{
        types::wait::{Reason, Wait},
        upgrade::orphan::{OrphanEvidence, OrphanEvidenceKind},
    },
    util::fail_point,
};

const DURATION_SECONDS: i32 = 30;

pub const RENEW_INTERVAL: Duration = Duration::from_secs(10);

/// No write is sent later than this after the last renewal, so each write reaches its deadline before the Lease expires.
pub const MAX_AGE_FOR_WRITES: Duration = Duration::from_secs(15);

/// One target's Lease, as this process has seen it.
pub struct TargetLease {
    namespace: String,
    name: String,
    /// The name and the endpoint of the management cluster that has the Lease. `None` for the upgrade's own cluster.
    management: Option<Box<(String, Endpoint)>>,
    /// The resourceVersion of a Lease that another process holds, and since when it has been unchanged.
    /// The other holder's clock is not trusted.
    other_holder: Option<(Option<String>, Instant)>,
    /// The Lease as this process last wrote it, and when that request was sent.
    held: Option<(Box<Lease>, Instant)>,
    /// Preflight has just found no Lease. If one has appeared since, creating it fails.
    is_vacant: bool,
}

impl TargetLease {
    pub fn new(namespace: &str, name: String) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name,
            management: None,
            other_holder: None,
            held: None,
            is_vacant: false,
        }
    }

    /// Says which management cluster has the Lease, if any. The other methods take the client of the upgrade's own
    /// cluster in either case.
    pub fn in_cluster(self, management: Option<(&str, &Endpoint)>) -> Self {
        Self { management: management.map(|(name, endpoint)| Box::new((name.to_owned(), endpoint.clone()))), ..self }
    }

    pub fn permissions(&self) -> Vec<Permission> {
        let each = |verbs| Permission::for_verbs(verbs, "coordination.k8s.io", "leases", &self.namespace);
        Permission::on_object(&self.name, each(&["get", "update", "delete"])).chain(each(&["create"])).collect()
    }

    pub fn has_other_holder(&self) -> bool {
        self.other_holder.is_some()
    }

    /// A copy that knows for how long the Lease has been seen abandoned.
    pub fn observer(&self) -> Self {
        Self {
            management: self.management.clone(),
            other_holder: self.other_holder.clone(),
            ..Self::new(&self.namespace, self.name.clone())
        }
    }

    /// The Lease as messages name it.
    fn title(&self) -> String {
        let place = self.management.as_deref().map(|(name, _)| format!(" in management cluster {name}"));
        format!("Lease {}/{}{}", self.namespace, self.name, place.unwrap_or_default())
    }

    /// The client and the API of the cluster that has the Lease.
    async fn connect(&self, client: &Client) -> Result<(Client, Api<Lease>), ApiError> {
        let client = match self.management.as_deref() {
            Some((name, endpoint)) => {
                Box::pin(client.peer(endpoint)).await.map_err(|error| error.in_management_cluster(name))?
            }
            None => client.clone(),
        };
        let api = Api::namespaced(client.kube(), &self.namespace);
        Ok((client, api))
    }

    async fn read(&self, client: &Client) -> Result<Option<Lease>, ApiError> {
        let (client, api) = self.connect(client).await?;
        super::read::if_served(client.call("get", &self.title(), api.get(&self.name)).await)
    }

    fn wait_for_other_holder(&mut self, lease: Option<&Lease>, identity: &str) -> Option<Wait> {
        let before = self.other_holder.take();
        let (lease, spec) = lease.and_then(|lease| Some((lease, lease.spec.as_ref()?)))?;
        let holder = spec.holder_identity.as_deref().filter(|holder| !holder.is_empty() && *holder != identity)?;
        let since =
            before.filter(|(version, _)| *version == lease.resource_version()).map_or_else(Instant::now, |(_, at)| at);
        self.other_holder = Some((lease.resource_version(), since));
        let duration = spec.lease_duration_seconds.unwrap_or(DURATION_SECONDS).unsigned_abs();
        if since.elapsed().as_secs() >= u64::from(duration) {
            return None;
        }
        let message = format!(
            "{} is held by {holder}: another fleetup is upgrading this target; if its holder has died, it runs out after {duration} s",
            self.title()
        );
        Some(Wait::new(Reason::Locked, message))
    }

    /// Reads the Lease. Returns the wait for another holder, and the store that left the Lease, even if it has expired.
    pub async fn inspect(&mut self, client: &Client) -> Result<(Option<Wait>, Option<OrphanEvidence>), ApiError> {
        let lease = self.read(client).await?;
        self.is_vacant = lease.is_none();
        client.cache(&self.title(), self.is_vacant.then(Instant::now));
        let holder = lease.as_ref().and_then(|lease| lease.spec.as_ref()?.holder_identity.as_ref()?.split_once('/'));
        let store = holder.map(|(store, _)| store).filter(|store| uuid::Uuid::try_parse(store).is_ok());
        Ok((
            self.wait_for_other_holder(lease.as_ref(), ""),
            store.map(|store| OrphanEvidence { store: store.into(), kind: OrphanEvidenceKind::Lease, is_leased: true }),
        ))
    }

    /// Saves a read: returns true, once, if [`Self::inspect`] has just found no Lease.
    pub fn assume_vacant(&mut self, client: &Client) -> bool {
        let object = self.title();
        self.is_vacant =
            client.cached::<Option<Instant>>(&object).flatten().is_some_and(|at| at.elapsed() < RENEW_INTERVAL);
        client.cache(&object, None::<Instant>);
        self.is_vacant
    }

    /// When the request was sent that last acquired or renewed the Lease, if this process holds it.
    pub fn renewed_at(&self) -> Option<Instant> {
        self.held.as_ref().map(|(_, sent_at)| *sent_at)
    }

    /// Acquires the Lease, or renews it when renewal is due. Nothing may be written unless this succeeds.
    pub async fn acquire_or_renew(&mut self, client: &Client, identity: &str) -> Result<(), Wait> {
        if self.renewed_at().is_some_and(|at| at.elapsed() < RENEW_INTERVAL) {
            return Ok(());
        }
        if !fail_point::guard_is_on("lease") {
            self.held = Some((Box::default(), Instant::now()));
            return Ok(());
        }
        let known = match self.held.take() {
            Some((lease, _)) => Some(*lease),
            None if std::mem::take(&mut self.is_vacant) => None,
            None => self.read(client).await.map_err(|error| error.wait())?,
        };
        if let Some(wait) = self.wait_for_other_holder(known.as_ref(), identity) {
            return Err(wait);
        }
        let now = Some(MicroTime(Timestamp::now()));
        let own_spec = known
            .as_ref()
            .and_then(|lease| lease.spec.as_ref())
            .filter(|spec| spec.holder_identity.as_deref() == Some(identity));
        let spec = Some(LeaseSpec {
            holder_identity: Some(identity.to_owned()),
            lease_duration_seconds: Some(DURATION_SECONDS),
            acquire_time: own_spec.map_or(now.clone(), |spec| spec.acquire_time.clone()),
            renew_time: now,
            ..LeaseSpec::default()
        });
        let (client, api) = self.connect(client).await.map_err(|error| error.wait())?;
        let object = self.title();
        let params = PostParams::default();
        let sent_at = Instant::now();
        let written = match known {
            Some(lease) => {
                client.call("update", &object, api.replace(&self.name, &params, &Lease { spec, ..lease })).await
            }
            None => {
                let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
                client.call("create", &object, api.create(&params, &Lease { metadata, spec })).await
            }
        };
        let lease = written.map_err(|error| match error.kind {
            ErrorKind::Conflict => Wait::new(Reason::Locked, format!("someone else has just taken {object}")),
            _ => error.wait(),
        })?;
        self.held = Some((Box::new(lease), sent_at));
        Ok(())
    }

    /// Deletes the Lease if it is ours. A Lease that is left behind expires by itself.
    pub async fn release(&mut self, client: &Client) {
        let Some((lease, _)) = self.held.take() else { return };
        let params = DeleteParams::default()
            .preconditions(Preconditions { uid: lease.uid(), resource_version: lease.resource_version() });
        let delete = async {
            let (client, api) = self.connect(client).await?;
            client.call("delete", &self.title(), api.delete(&self.name, &params)).await
        };
        if let Err(error) = delete.await {
            tracing::warn!(%error, "the Lease is left to run out");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(version: &str) -> Lease {
        let spec = LeaseSpec {
            holder_identity: Some("them".into()),
            lease_duration_seconds: Some(30),
            ..LeaseSpec::default()
        };
        Lease {
            metadata: ObjectMeta { resource_version: Some(version.into()), ..ObjectMeta::default() },
            spec: Some(spec),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_is_free_only_after_staying_unchanged_for_its_whole_duration() {
        let mut lease = TargetLease::new("shop", "cart".into());
        for (wait, version, locked) in [(0, "1", true), (29, "2", true), (29, "2", true), (1, "2", false)] {
            tokio::time::advance(Duration::from_secs(wait)).await;
            assert_eq!(lease.wait_for_other_holder(Some(&held(version)), "us").is_some(), locked);
        }
        assert!(lease.wait_for_other_holder(Some(&held("3")), "them").is_none(), "its holder resumes at once");
    }
}
