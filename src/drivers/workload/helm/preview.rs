//! Renders the chart for a release that waits for its upgrade: what would change, and what blocks the start.
//!
//! A rendering is not a validation. Helm sends no write, so the API server may still refuse an object later.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::task::spawn_blocking;

use super::{
    CrdPolicy, HelmDriver,
    cli::{self, Helm},
    crds::{self, ChartCrd, ComparedCrd},
    inputs::{ChartInputs, HelmCommands},
    manifest::{self, ManifestObject},
    permissions,
    release::{InstalledRelease, Record, RecordError},
};
use crate::{
    clients::Clients,
    domain::types::{
        names::short_list,
        version::Version,
        wait::{Reason, Wait},
    },
    drivers::common::error::ObserveError,
    k8s::{error::ErrorKind, rbac::Permission},
};

/// A rendering is reused while the release, the chart, the values and the cluster's version stay the same.
const CACHE_TTL: Duration = Duration::from_hours(1);
/// The cause of a blocker may be in the cluster or in the repository, where a fix shows only by trying again.
const BLOCKED_CACHE_TTL: Duration = Duration::from_secs(10);

/// What an upgrade of one release would do.
#[derive(Default)]
pub struct Preview {
    pub blocker: Option<Wait>,
    /// One line for each object that would be added, changed or deleted.
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
    /// The permissions that Helm and fleetup need for the chart's objects.
    pub permissions: Vec<Permission>,
}

#[derive(Clone)]
struct CachedPreview {
    /// A hash of everything that the rendering depends on.
    key: u64,
    at: Instant,
    preview: Arc<Preview>,
}

/// The objects of a rendered upgrade.
pub struct Rendering {
    pub objects: Vec<ManifestObject>,
    pub hook_objects: Vec<ManifestObject>,
}

impl Rendering {
    pub async fn dry_run(
        driver: &HelmDriver,
        commands: &HelmCommands,
        inputs: &ChartInputs,
        clients: &Clients<'_>,
    ) -> Result<Self, Wait> {
        let purpose = format!("render version {} of {}", inputs.chart.metadata.version, driver.title());
        let json = cli::run_in_cluster(&purpose, &commands.dry_run(inputs), clients).await?;
        let namespace = driver.namespace.to_string();
        let parse = move || -> Result<Self, RecordError> {
            let record = Record::from_json(&json)?;
            Ok(Self { objects: record.objects(&namespace)?, hook_objects: record.hook_objects(&namespace)? })
        };
        let parsed = spawn_blocking(parse).await.unwrap_or_else(|error| Err(error.into()));
        parsed.map_err(|error| Wait::new(Reason::Invalid, format!("cannot {purpose}: Helm's output: {error}")))
    }
}

impl Preview {
    pub fn blocked(blocker: Wait) -> Arc<Self> {
        Arc::new(Self { blocker: Some(blocker), ..Self::default() })
    }

    /// `has_failed` says that this version has failed on the release, so its chart may have been pushed again.
    pub async fn get(
        driver: &HelmDriver,
        release: &InstalledRelease,
        to: &Version,
        has_failed: bool,
        clients: &mut Clients<'_>,
    ) -> Result<Arc<Self>, ObserveError> {
        let client = clients.kubernetes.client().clone();
        let cache_key = format!("helm preview {}/{} {to}", driver.namespace, driver.release);
        let cached = client.cached::<CachedPreview>(&cache_key);
        let was_blocked = cached.as_ref().is_some_and(|cached| cached.preview.blocker.is_some());
        let max_chart_age = if has_failed || was_blocked { BLOCKED_CACHE_TTL } else { Duration::MAX };
        let inputs = match ChartInputs::read(driver, to, max_chart_age).await {
            Ok(inputs) => inputs,
            Err(wait) => return Ok(Self::blocked(wait)),
        };

        let server_version = client.probed_version().await?;
        let mut hasher = DefaultHasher::new();
        (format!("{driver:?}"), release.latest.fingerprint(), &inputs.chart.digest, &server_version).hash(&mut hasher);
        inputs.values_files.iter().for_each(|file| file.content.hash(&mut hasher));
        let key = hasher.finish();
        let max_age = if was_blocked { BLOCKED_CACHE_TTL } else { CACHE_TTL };
        if let Some(cached) = cached.filter(|cached| cached.key == key && cached.at.elapsed() < max_age) {
            return Ok(cached.preview);
        }

        let major_version = match Helm::of(driver).major_version().await {
            Ok(major_version) => major_version,
            Err(wait) => return Ok(Self::blocked(wait)),
        };
        let commands = HelmCommands::read(driver, major_version, release, None, &client).await?;
        let renderer = Renderer { driver, release, commands, inputs, server_version };
        let mut preview = Self::default();
        preview.blocker = renderer.fill(&mut preview, to, clients).await.err();
        let preview = Arc::new(preview);
        client.cache(&cache_key, CachedPreview { key, at: Instant::now(), preview: preview.clone() });
        Ok(preview)
    }
}

struct Renderer<'a> {
    driver: &'a HelmDriver,
    release: &'a InstalledRelease,
    commands: HelmCommands,
    inputs: ChartInputs,
    server_version: String,
}

impl Renderer<'_> {
    /// Fills in as much of the preview as is known, and returns the blocker if there is one.
    async fn fill(&self, preview: &mut Preview, to: &Version, clients: &mut Clients<'_>) -> Result<(), Wait> {
        let Self { driver, release, commands, inputs, server_version } = self;
        let current = release.current();
        inputs.ensure_same_chart(driver, current)?;
        // Helm refuses a dry run beside a pending revision, which the attempt rolls back first.
        let rendering = if release.latest.is_pending() {
            Ok(None)
        } else {
            Rendering::dry_run(driver, commands, inputs, clients).await.map(Some)
        };
        let lacks_kind = matches!(&rendering, Err(wait) if wait.message.contains("no matches for kind"));
        if let Err(wait) = &rendering
            && !lacks_kind
        {
            return Err(wait.clone());
        }

        // An older chart's CRDs could drop fields that stored objects have.
        let is_downgrade = current.version.is_after(to);
        let crds = if is_downgrade { Vec::new() } else { crds::render(commands, inputs, server_version).await? };
        let mut objects = vec![&current.objects];
        let mut hook_objects = vec![&current.hook_objects];
        if let Ok(Some(rendering)) = &rendering {
            preview.changes = manifest::describe_changes(&current.objects, &rendering.objects, &driver.namespace);
            preview.warnings = self.warnings(rendering);
            objects.push(&rendering.objects);
            hook_objects.push(&rendering.hook_objects);
        }
        let chart = permissions::ChartObjects {
            objects: objects.into_iter().flatten().collect(),
            hook_objects: hook_objects.into_iter().flatten().collect(),
            crds: &crds,
        };
        preview.permissions = chart.permissions(driver, Some(clients.kubernetes)).await;

        let changed_crds = self.changed_crds(&crds, clients).await?;
        self.check_crds(preview, &changed_crds)?;
        match rendering {
            Err(_) if driver.crds == Some(CrdPolicy::Apply) && !changed_crds.is_empty() => {
                preview.warnings.push("the chart cannot be rendered until fleetup has applied its CRDs".into());
                Ok(())
            }
            other => other.map(drop),
        }
    }

    async fn changed_crds(&self, crds: &[Arc<ChartCrd>], clients: &mut Clients<'_>) -> Result<Vec<ComparedCrd>, Wait> {
        match ComparedCrd::read_all(crds, clients.kubernetes).await {
            Ok(compared) => Ok(compared.into_iter().filter(ComparedCrd::differs).collect()),
            Err(error) if error.kind == ErrorKind::Forbidden && self.driver.crds == Some(CrdPolicy::Leave) => {
                Ok(Vec::new())
            }
            Err(error) => Err(error.wait()),
        }
    }

    fn check_crds(&self, preview: &mut Preview, changed: &[ComparedCrd]) -> Result<(), Wait> {
        for compared in changed {
            let name = &compared.crd.name;
            let verb = if compared.is_new() { "add" } else { "change" };
            preview.changes.push(match self.driver.crds {
                Some(CrdPolicy::Leave) => format!("leave CRD {name}, which the chart would {verb}"),
                Some(CrdPolicy::Apply) | None => format!("{verb} CRD {name}"),
            });
        }
        if changed.is_empty() || self.driver.crds.is_some() {
            return Ok(());
        }
        let message = format!(
            "chart version {} has new or changed CRDs, which Helm does not upgrade: {}; set the driver's `crds: apply` or `crds: leave`",
            self.inputs.chart.metadata.version,
            short_list(changed.iter().map(|compared| &compared.crd.name))
        );
        Err(Wait::new(Reason::Invalid, message))
    }

    fn warnings(&self, rendering: &Rendering) -> Vec<String> {
        let workloads = rendering.objects.iter().filter(|object| object.is_workload() && object.leaves_old_pods);
        let warning = |workload: &ManifestObject| {
            format!(
                "{} has OnDelete or a partition, or is paused, so the upgrade fails at its deadline unless something else replaces its pods",
                workload.title(&self.driver.namespace)
            )
        };
        workloads.map(warning).collect()
    }
}
