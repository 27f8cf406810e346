//! `fleetup plan`: runs preflight on every cluster, and then forecasts the upgrades, without writing anything.

mod hooks;
mod render;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use futures::{StreamExt, stream};
use jiff::Timestamp;

use super::{
    CliError, CliResult,
    args::{PlanArgs, PlanOutput},
    choices::{SourceReads, with_choices},
    client::DaemonClient,
    logging, output,
};
use crate::{
    api::{
        plan::{PlanRequest, ProposedPlan},
        status::Status,
    },
    config::{
        fleet::{Cluster, Fleet, Rollout},
        proposed::read_proposed,
        settings::Settings,
    },
    domain::{
        events::{
            change::Change,
            state::{ClusterState, State},
        },
        forecast::{UpgradeDurations, completion::Completion, simulation::Simulation},
        reconcile::preflight_result::PreflightResult,
        types::{
            names::{ClusterName, StoreId, UpgradeId},
            wait::one_line,
        },
    },
    k8s::{connection::Connection, read::Reader},
    metrics::daemon::DaemonMetrics,
    planning::planned_status,
    preflight::{
        self, ClusterChecks, PreflightRequest, ProbeContext, UnstoredDigests,
        identity::{ConnectResult, connect},
    },
    store::{Store, StoreError},
};

/// The most clusters that are read at once.
const MAX_CONCURRENT_PROBES: usize = 64;

/// A cluster's record, and the preflight result of each of its upgrades.
type ProbedCluster = (Arc<ClusterState>, HashMap<UpgradeId, PreflightResult>);

pub async fn plan(settings: &Settings, args: &PlanArgs) -> CliResult {
    let (fleet, context) = settings.discover_fleet().await.map_err(CliError::usage)?;
    logging::init(settings.log_format, true);
    for warning in &fleet.warnings {
        output::note(format_args!("warning: {warning}"));
    }
    let (state, store, mut durations) = read_store(settings).await?;
    durations.assumed = args.assume_duration;
    let reads = SourceReads::read(&fleet).await;
    let now = args.now.unwrap_or_else(Timestamp::now);
    let (mut fleet, state) = reads.choose(settings, &context, fleet, state, now).await?;
    let (mut state, mut probed) = probe_fleet(&fleet, state, &store, &reads, args.read_only, now).await?;
    // The hops depend on the versions that the probes have found, and other hops need another preflight.
    let choices = state.choices_for(&fleet.spec);
    if choices != fleet.spec.choices() {
        fleet = with_choices(settings, &context, fleet, choices).await?;
        (state, probed) = probe_fleet(&fleet, state, &store, &reads, args.read_only, now).await?;
    }
    let (mut status, has_fatal_problem) = planned_status(&fleet, &mut state, &durations, now);
    hooks::add_planned_hooks(&mut status, &state, probed.iter().flat_map(|(_, preflights)| preflights));
    add_planned_changes(&mut status, probed.into_iter().flat_map(|(_, preflights)| preflights).collect());
    let names = fleet.rollouts.iter().map(|rollout| &rollout.spec.name);
    let mean_seconds =
        names.filter_map(|name| Some((name.clone(), durations.measured(name, None)?.as_secs()))).collect();
    let caveat = if args.read_only { " Permissions to write, and evictions, were not tested." } else { "" };
    print(&ProposedPlan { status, has_fatal_problem, mean_seconds, warnings: Vec::new() }, args, now, caveat)
}

/// `plan --server`: sends the fleet's files to the daemon, which plans them from what it has last seen.
pub async fn plan_on_server(server: &str, settings: &Settings, args: &PlanArgs) -> CliResult {
    if args.read_only {
        return Err(CliError::usage(anyhow!("give --server or --read-only, not both")));
    }
    let now = args.now.unwrap_or_else(Timestamp::now);
    let request = PlanRequest {
        files: read_proposed(&settings.loader().path).map_err(CliError::usage)?,
        now: Some(now),
        assume_seconds: args.assume_duration.map(|duration| duration.as_secs().try_into().unwrap_or(u32::MAX)),
    };
    let client = DaemonClient::with_token(server, settings, String::new()).map_err(CliError::usage)?;
    let plan = client.plan(&request).await?.map_err(CliError::usage)?;
    print(&plan, args, now, " This plan is from the daemon's latest observations: no preflight was run for it.")
}

fn print(plan: &ProposedPlan, args: &PlanArgs, now: Timestamp, caveat: &str) -> CliResult {
    for warning in &plan.warnings {
        output::note(format_args!("warning: {}", one_line(warning)));
    }
    let report = render::PlanReport {
        status: &plan.status,
        assumed: args.assume_duration,
        mean_seconds: &plan.mean_seconds,
        now,
    };
    let text = match args.output {
        PlanOutput::Text => report.text() + caveat,
        PlanOutput::Markdown => report.markdown() + caveat,
        PlanOutput::Json => serde_json::to_string_pretty(&plan.status)?,
    };
    output::print(text).ok();
    Ok(if plan.has_fatal_problem { Completion::Failed } else { Completion::Done })
}

/// Runs preflight on every cluster, and returns the state that a daemon would have afterwards.
async fn probe_fleet(
    fleet: &Fleet,
    mut state: State,
    store: &StoreId,
    reads: &SourceReads,
    is_read_only: bool,
    now: Timestamp,
) -> anyhow::Result<(State, Vec<ProbedCluster>)> {
    let metrics = DaemonMetrics::new()?;
    let stored = std::mem::take(&mut state.clusters);
    let with_targets = stream::iter(&fleet.clusters)
        .map(|cluster| find_targets(fleet, cluster, stored.get(&cluster.name), &state, &metrics));
    state.clusters = with_targets.buffer_unordered(MAX_CONCURRENT_PROBES).collect().await;
    // Keep the clusters that have left the fleet file: one may only have been renamed, and its identity is still
    // needed.
    for (name, cluster) in stored {
        state
            .clusters
            .entry(name)
            .or_insert_with(|| Arc::new(ClusterState { listed: false, ..Arc::unwrap_or_clone(cluster) }));
    }

    let mut simulation = Simulation::new(state, &fleet.spec, store.clone(), None, now);
    simulation.admission.starts_blocked = true;
    let digests = Arc::new(UnstoredDigests::new(simulation.admission.state().runs.clone()));
    let probes = stream::iter(&fleet.clusters)
        .map(|cluster| probe_cluster(fleet, cluster, &simulation, digests.clone(), is_read_only, &metrics));
    let started_at = Instant::now();
    let probed: Vec<_> = probes.buffer_unordered(MAX_CONCURRENT_PROBES).collect().await;
    tracing::debug!(seconds = started_at.elapsed().as_secs_f64(), "the clusters have been read");
    // One cluster's result can open or close the gates of the others, so all results are applied twice.
    for _ in 0..2 {
        for (cluster, preflights) in &probed {
            simulation.admission.apply_committed(&Change::Cluster(cluster.clone()), now);
            simulation.probe(&cluster.name, now, |upgrade| preflights.get(&upgrade.id).cloned());
        }
        reads.apply(&mut simulation.admission, now);
    }
    let mut state = simulation.admission.into_state();
    digests.add_to(&mut state.runs);
    Ok((state, probed))
}

fn add_planned_changes(status: &mut Status, mut preflights: HashMap<UpgradeId, PreflightResult>) {
    for rollout in &mut status.rollouts {
        for upgrade in rollout.upgrades.iter_mut().filter(|upgrade| upgrade.phase.is_waiting()) {
            let id = UpgradeId {
                rollout: rollout.name.clone(),
                cluster: upgrade.cluster.clone(),
                target: upgrade.target.clone(),
            };
            upgrade.changes = preflights.remove(&id).map(|preflight| preflight.planned_changes).unwrap_or_default();
        }
    }
}

/// Reads the state, the store's id and the measured durations. A store that does not exist counts as empty.
async fn read_store(settings: &Settings) -> anyhow::Result<(State, StoreId, UpgradeDurations)> {
    let location = settings.state();
    let mut durations = UpgradeDurations::default();
    let mut store = match Store::open_to_read(&location).await {
        Err(StoreError::Empty) => {
            output::note(format_args!("There is no store at {location}, so every run is treated as new."));
            return Ok((State::default(), "".into(), durations));
        }
        opened => opened.with_context(|| format!("cannot open {location}"))?,
    };
    for count in &store.totals().await? {
        durations.add(count);
    }
    Ok((store.state().await?, store.id().await?, durations))
}

/// Asks the cluster which targets match each rollout's selector. Such a rollout's upgrades are not known before that.
async fn find_targets(
    fleet: &Fleet,
    cluster: &Cluster,
    stored: Option<&Arc<ClusterState>>,
    stored_state: &State,
    metrics: &DaemonMetrics,
) -> (ClusterName, Arc<ClusterState>) {
    let mut state = ClusterState {
        labels: cluster.labels.clone(),
        address: cluster.endpoint.address(),
        identities: stored.map(|stored| stored.identities.clone()).unwrap_or_default(),
        ..ClusterState::new(cluster.name.clone())
    };
    let is_member = |rollout: &&Arc<Rollout>| {
        rollout.spec.has_target_selector && rollout.members.iter().any(|member| member.id.cluster == cluster.name)
    };
    let rollouts: Vec<_> = fleet.rollouts.iter().filter(is_member).collect();
    if !rollouts.is_empty()
        && let Ok(client) = Connection::new(cluster.endpoint.clone(), metrics.clone()).client().await
    {
        let mut reader = Reader::new(client);
        for rollout in rollouts {
            let mut upgrades = stored_state.upgrades_in(&rollout.spec.name, &cluster.name);
            let known = upgrades.find_map(|upgrade| upgrade.management_cluster.as_deref().filter(|_| upgrade.listed));
            if let Ok(matches) = preflight::selector_matches(rollout, cluster, known, None, &mut reader).await {
                state.matches.insert(rollout.spec.name.clone(), matches);
            } else if known.is_some() {
                // The stored targets know the management cluster, and so can report that it has been replaced.
                let earlier = stored.and_then(|stored| stored.matches.get(&rollout.spec.name));
                state.matches.extend(earlier.map(|matches| (rollout.spec.name.clone(), matches.clone())));
            }
        }
    }
    (cluster.name.clone(), Arc::new(state))
}

/// Connects to the cluster and runs preflight, as the daemon's probe does.
async fn probe_cluster(
    fleet: &Fleet,
    cluster: &Arc<Cluster>,
    simulation: &Simulation,
    digests: Arc<UnstoredDigests>,
    is_read_only: bool,
    metrics: &DaemonMetrics,
) -> ProbedCluster {
    let mut state = ClusterState::clone(&simulation.admission.state().clusters[&cluster.name]);
    let mut connection = Connection::new(cluster.endpoint.clone(), metrics.clone());
    if state.identities.known.is_none() {
        state.identities = simulation.admission.state().identities_at(&state.address).unwrap_or_default();
    }
    let mut connected = connect(&mut connection, cluster, &state.identities, None, Duration::MAX).await;
    let is_unseen =
        connected.identity.as_ref().is_some_and(|identity| !simulation.admission.state().has_seen(identity));
    if connected.client.is_err() && is_unseen && cluster.may_be_replaced(&state.identities) {
        state.identities = Default::default();
        connected = connect(&mut connection, cluster, &state.identities, None, Duration::MAX).await;
    }
    let ConnectResult { client, server_version, identity } = connected;
    state.record_probe(server_version);
    if let Some(identity) = identity {
        state.identities.observe(identity, cluster.hub_object_uid());
    }
    let upgrades = simulation.upgrades_in(&cluster.name).cloned().collect();
    let context = ProbeContext { is_only_probe: true, is_read_only, ..ProbeContext::default() };
    let rollouts = fleet.rollouts.clone();
    let request = PreflightRequest {
        cluster: cluster.clone(),
        client,
        rollouts,
        upgrades,
        is_routine: false,
        is_partial: false,
        may_start: None,
        context,
        digests,
    };
    (Arc::new(state), preflight::run(request, HashMap::new(), Some(&ClusterChecks::default())).await.results)
}
