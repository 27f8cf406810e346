//! Reads a release's revisions from the Secrets in which Helm keeps them.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    sync::Arc,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::read::GzDecoder;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt, core::PartialObjectMeta};
use serde::Deserialize;
use serde_json::Value;
use tokio::task::spawn_blocking;

use super::{
    HelmDriver,
    manifest::{self, ChartManifestError, ManifestObject},
    values,
};
use crate::{
    domain::types::{version::Version, wait::one_line},
    drivers::common::error::{ObserveError, TargetError},
    k8s::{
        client::Client,
        error::{ApiError, ErrorKind},
        read::{Filter, Reader},
    },
    util::redact,
};

/// Later revisions inherit labels, so this one says which revision the other labels are about.
pub const REVISION_LABEL: &str = "fleetup.io/revision";
pub const PREVIOUS_LABEL: &str = "fleetup.io/previous-revision";
pub const ATTEMPT_LABEL: &str = "fleetup.io/attempt";
pub const STORE_LABEL: &str = "fleetup.io/store";

const FLUX_FIELD_MANAGER: &str = "helm-controller";
/// A Secret holds 1 MiB, but that may be compressed without limit.
const MAX_RECORD_BYTES: u64 = 64 << 20;
/// An attempt needs the latest revision, the deployed one, and the one to go back to.
const CACHED_REVISIONS: usize = 3;

/// Why the driver cannot upgrade a release.
#[derive(Debug, thiserror::Error)]
pub enum ReleaseError {
    #[error("there is no {title}, and fleetup installs none; see `helm list --namespace {namespace}`")]
    NotFound { title: String, namespace: String },
    #[error("{title} has been uninstalled")]
    Uninstalled { title: String },
    #[error("Flux manages {title}, and would undo an upgrade; use the driver `git`, or `resource`, on {owner}")]
    OwnedByFlux { title: String, owner: String },
    #[error("the Secret {name} cannot be read as a Helm revision: {source}")]
    Unreadable { name: String, source: RecordError },
}

/// Why a revision's record cannot be decoded. No message quotes the record, because it holds the release's values.
#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("its key `release` is not gzipped data in base64, of at most {} MiB", MAX_RECORD_BYTES >> 20)]
    Encoding,
    #[error("it is not the JSON of a release of Helm 3 or 4")]
    Json,
    #[error(transparent)]
    Manifest(#[from] ChartManifestError),
    #[error(transparent)]
    Interrupted(#[from] tokio::task::JoinError),
}

/// A release as Helm stores it, and as a dry run prints it. It holds secrets, so it must not be kept.
#[derive(Deserialize)]
pub struct Record {
    chart: RecordChart,
    info: RecordInfo,
    /// The values that the user has supplied.
    #[serde(default)]
    pub config: Value,
    #[serde(default)]
    manifest: String,
    hooks: Option<Vec<RecordHook>>,
    apply_method: Option<String>,
}

#[derive(Deserialize)]
struct RecordChart {
    metadata: ChartMetadata,
}

/// The fields of `Chart.yaml` that identify a chart.
#[derive(Clone, Deserialize)]
pub struct ChartMetadata {
    pub name: String,
    pub version: String,
    #[serde(rename = "appVersion")]
    pub app_version: Option<String>,
}

/// The chart of the revision in one of Helm's Secrets. `None` if the Secret cannot be decoded.
pub fn chart_in_secret(secret: &Secret) -> Option<ChartMetadata> {
    Record::from_secret(secret).ok().map(|record| record.chart.metadata)
}

#[derive(Deserialize)]
struct RecordInfo {
    status: String,
    #[serde(default)]
    description: String,
}

#[derive(Deserialize)]
struct RecordHook {
    manifest: String,
    #[serde(default)]
    events: Vec<String>,
}

impl Record {
    pub fn from_json(json: &[u8]) -> Result<Self, RecordError> {
        serde_json::from_slice(json).map_err(|_| RecordError::Json)
    }

    fn from_secret(secret: &Secret) -> Result<Self, RecordError> {
        let encoded = secret.data.as_ref().and_then(|data| data.get("release")).ok_or(RecordError::Encoding)?;
        let gzipped = STANDARD.decode(&encoded.0).map_err(|_| RecordError::Encoding)?;
        let json = io::read_to_string(GzDecoder::new(gzipped.as_slice()).take(MAX_RECORD_BYTES));
        Self::from_json(json.map_err(|_| RecordError::Encoding)?.as_bytes())
    }

    pub fn objects(&self, namespace: &str) -> Result<Vec<ManifestObject>, ChartManifestError> {
        manifest::parse(&self.manifest, namespace)
    }

    /// The objects of the chart's hooks that run in an upgrade or a rollback.
    pub fn hook_objects(&self, namespace: &str) -> Result<Vec<ManifestObject>, ChartManifestError> {
        let mut objects = Vec::new();
        for hook in self.hooks.iter().flatten() {
            if hook.events.iter().any(|event| event.ends_with("-upgrade") || event.ends_with("-rollback")) {
                objects.extend(manifest::parse(&hook.manifest, namespace)?);
            }
        }
        Ok(objects)
    }
}

/// One revision of a release, without its values.
pub struct Revision {
    pub number: u32,
    pub created_at: Option<Timestamp>,
    pub chart_name: String,
    pub version: Version,
    /// Such as `deployed`, `failed` or `pending-upgrade`.
    pub status: String,
    /// Helm's own text, such as the cause of a failure, with the release's values hidden.
    pub description: String,
    /// Whether Helm 4 has applied the revision on the server.
    pub is_server_side: bool,
    pub objects: Vec<ManifestObject>,
    pub hook_objects: Vec<ManifestObject>,
    /// Set if fleetup's `helm upgrade` made this revision.
    pub own_upgrade: Option<OwnUpgrade>,
    /// The UID and the resourceVersion of the Secret.
    secret_version: (Option<String>, Option<String>),
}

/// The labels that fleetup gives to the revision of an upgrade.
pub struct OwnUpgrade {
    pub store: String,
    pub attempt: String,
    /// The revision to roll back to.
    pub previous: Option<u32>,
}

impl Revision {
    fn new(number: u32, secret: &Secret) -> Result<Self, RecordError> {
        let record = Record::from_secret(secret)?;
        let namespace = secret.namespace().unwrap_or_default();
        let label = |key: &str| secret.labels().get(key).cloned().unwrap_or_default();
        let own_upgrade = (label(REVISION_LABEL) == number.to_string()).then(|| OwnUpgrade {
            store: label(STORE_LABEL),
            attempt: label(ATTEMPT_LABEL),
            previous: label(PREVIOUS_LABEL).parse().ok(),
        });
        let description = redact::hide_exactly(&record.info.description, &values::secrets_in([&record.config]).0);
        Ok(Self {
            number,
            created_at: secret.creation_timestamp().map(|time| time.0),
            objects: record.objects(&namespace)?,
            hook_objects: record.hook_objects(&namespace)?,
            chart_name: record.chart.metadata.name,
            version: one_line(&record.chart.metadata.version).as_str().into(),
            status: one_line(&record.info.status),
            description: one_line(&description),
            is_server_side: record.apply_method.as_deref() == Some("ssa"),
            own_upgrade,
            secret_version: (secret.uid(), secret.resource_version()),
        })
    }

    pub fn is_deployed(&self) -> bool {
        self.status == "deployed"
    }

    /// Whether Helm is working on this revision, or was killed while it did.
    pub fn is_pending(&self) -> bool {
        self.status.starts_with("pending-")
    }

    /// Whether the chart has this version, with or without a leading `v`.
    pub fn has_version(&self, version: &Version) -> bool {
        self.version.is_same(version.as_str())
    }

    /// Whether `helm rollback` made this revision from revision `target`. A failed rollback no longer names its target.
    pub fn is_rollback_to(&self, target: u32) -> bool {
        self.description == format!("Rollback to {target}")
            || (self.status == "failed" && self.description.starts_with("Rollback "))
    }

    /// Text that changes whenever the revision does.
    pub fn fingerprint(&self) -> String {
        format!("{:?}", self.secret_version)
    }
}

/// The revisions of one release. Their Secrets are listed without their data, and only some are then read.
pub struct InstalledRelease {
    secrets: BTreeMap<u32, Arc<PartialObjectMeta<Secret>>>,
    pub latest: Arc<Revision>,
    /// The highest revision with the status `deployed`.
    pub deployed: Option<Arc<Revision>>,
}

impl InstalledRelease {
    pub async fn read(driver: &HelmDriver, reader: &mut Reader) -> Result<Self, ObserveError> {
        let title = driver.title();
        let filter = Filter::Labels(format!("owner=helm,name={}", driver.release));
        let mut secrets = BTreeMap::new();
        for secret in reader.list::<PartialObjectMeta<Secret>>(&driver.namespace, filter).await? {
            if let Some(Ok(number)) = secret.labels().get("version").map(|number| number.parse::<u32>()) {
                secrets.insert(number, secret);
            }
        }
        let Some((&number, secret)) = secrets.last_key_value() else {
            let namespace = driver.namespace.to_string();
            return Err(ObserveError::invalid(ReleaseError::NotFound { title, namespace }));
        };
        if secret.metadata.deletion_timestamp.is_some() {
            return Err(TargetError::BeingDeleted { title }.into());
        }
        let latest = read_revision(number, secret, reader.client()).await?;
        if latest.status.starts_with("uninstall") {
            return Err(ObserveError::invalid(ReleaseError::Uninstalled { title }));
        }
        if let Some(owner) = flux_owner(&latest, secret) {
            return Err(ObserveError::invalid(ReleaseError::OwnedByFlux { title, owner }));
        }

        let mut release = Self { secrets, deployed: latest.is_deployed().then(|| latest.clone()), latest };
        if release.deployed.is_none() {
            let is_deployed = |secret: &PartialObjectMeta<Secret>| {
                secret.labels().get("status").is_some_and(|status| status == "deployed")
            };
            if let Some((&number, _)) = release.secrets.iter().rev().find(|(_, secret)| is_deployed(secret)) {
                release.deployed = release.revision(number, reader.client()).await?;
            }
        }
        Ok(release)
    }

    /// `None` if the revision has left the release's history.
    pub async fn revision(&self, number: u32, client: &Client) -> Result<Option<Arc<Revision>>, ObserveError> {
        match self.secrets.get(&number) {
            Some(secret) => Ok(Some(read_revision(number, secret, client).await?)),
            None => Ok(None),
        }
    }

    /// The revision whose values an upgrade keeps.
    pub fn current(&self) -> &Revision {
        self.deployed.as_ref().unwrap_or(&self.latest)
    }

    /// The values that the user has supplied to a revision.
    pub async fn values(&self, number: u32, client: &Client) -> Result<Value, ObserveError> {
        match self.secrets.get(&number) {
            Some(secret) => decode(secret, client, |secret| Ok(Record::from_secret(secret)?.config)).await,
            None => Ok(Value::Null),
        }
    }
}

/// The object through which Flux manages the release.
fn flux_owner(latest: &Revision, secret: &PartialObjectMeta<Secret>) -> Option<String> {
    if let Some(name) = latest.objects.iter().find_map(|object| object.flux_owner.as_ref()) {
        return Some(format!("its HelmRelease {name}"));
    }
    let is_written_by_flux =
        secret.managed_fields().iter().any(|entry| entry.manager.as_deref() == Some(FLUX_FIELD_MANAGER));
    is_written_by_flux.then(|| "its HelmRelease".to_owned())
}

/// A revision's Secret is read only when it has changed.
async fn read_revision(
    number: u32,
    listed: &PartialObjectMeta<Secret>,
    client: &Client,
) -> Result<Arc<Revision>, ObserveError> {
    let release = listed.labels().get("name").cloned().unwrap_or_default();
    let cache_key = format!("helm revisions {}/{release}", listed.namespace().unwrap_or_default());
    let mut cached = client.cached::<Vec<Arc<Revision>>>(&cache_key).unwrap_or_default();
    let listed_version = (listed.uid(), listed.resource_version());
    let revision = match cached.iter().find(|revision| revision.secret_version == listed_version) {
        Some(revision) => revision.clone(),
        None => Arc::new(decode(listed, client, move |secret| Revision::new(number, secret)).await?),
    };
    cached.retain(|other| other.number != number);
    cached.insert(0, revision.clone());
    cached.truncate(CACHED_REVISIONS);
    client.cache(&cache_key, cached);
    Ok(revision)
}

/// Reads a whole Secret, and decodes it on another thread, because a record may be megabytes of YAML.
async fn decode<T: Send + 'static>(
    listed: &PartialObjectMeta<Secret>,
    client: &Client,
    decode: impl FnOnce(&Secret) -> Result<T, RecordError> + Send + 'static,
) -> Result<T, ObserveError> {
    let name = listed.name_any();
    let api = Api::<Secret>::namespaced(client.kube(), &listed.namespace().unwrap_or_default());
    let secret = client.call("get", &format!("Secret {name}"), api.get(&name)).await.map_err(|error| {
        match error.kind {
            // Helm prunes old revisions, and the next list will show that.
            ErrorKind::NotFound => ApiError::unavailable(&format!("get Secret {name}"), "it has just been deleted"),
            _ => error,
        }
    })?;
    let decoded = spawn_blocking(move || decode(&secret)).await.unwrap_or_else(|error| Err(error.into()));
    decoded.map_err(|source| ObserveError::invalid(ReleaseError::Unreadable { name, source }))
}
