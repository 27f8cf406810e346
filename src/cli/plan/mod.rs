//! `fleetup plan`: preflight on every cluster, then a forecast. Nothing is written, anywhere.

mod render;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures::{StreamExt, stream};
use jiff::Timestamp;

use super::{
    CliError, CliResult,
    args::{PlanArgs, PlanOutput},
    logging, output,
};
use crate::{
    api::status::Status,
    config::{
        fleet::{Cluster, Fleet, Rollout},
        settings::Settings,
    },
    domain::{
        events::{
            change::Change,
            state::{ClusterState, State},
        },
        forecast::{
            UpgradeDurations,
            completion::{Completion, is_misconfigured},
            forecast,
            simulation::Simulation,
        },
        reconcile::preflight_result::PreflightResult,
        run::RunPhase,
        types::{
            names::{ClusterName, StoreId, UpgradeId},
            wait::{Reason, Wait},
        },
        upgrade::{Omission, Phase, UpgradeEvent},
    },
    k8s::{connection::Connection, read::Reader},
    metrics::daemon::DaemonMetrics,
    preflight::{
        self, ClusterChecks, PreflightRequest, ProbeContext,
        identity::{ConnectResult, connect},
    },
    store::{Store, StoreError},
};

/// Clusters that are read at once.
const PARALLEL: usize = 64;

pub async fn plan(settings: &Settings, args: &PlanArgs) -> CliResult {
    let fleet = settings.discover_fleet().await.map_err(CliError::usage)?;
    logging::init(settings.log_format, true);
    fleet.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    let (mut state, store, mut durations) = stored(settings).await?;
    durations.assumed = args.assume_duration;
    let metrics = DaemonMetrics::new()?;
    let stored = std::mem::take(&mut state.clusters);
    let found =
        stream::iter(&fleet.clusters).map(|cluster| find_targets(&fleet, cluster, stored.get(&cluster.name), &metrics));
    state.clusters = found.buffer_unordered(PARALLEL).collect().await;
    // A cluster that has left the file may only have been renamed.
    for (name, cluster) in stored {
        state
            .clusters
            .entry(name)
            .or_insert_with(|| Arc::new(ClusterState { listed: false, ..Arc::unwrap_or_clone(cluster) }));
    }
    let now = args.now.unwrap_or_else(Timestamp::now);

    let mut rehearsal = Simulation::new(state, &fleet.spec, store, None, now);
    rehearsal.admission.starts_blocked = true;
    let looks = stream::iter(&fleet.clusters).map(|cluster| look(&fleet, cluster, &rehearsal, &metrics));
    let began = Instant::now();
    let seen: Vec<_> = looks.buffer_unordered(PARALLEL).collect().await;
    tracing::debug!(seconds = began.elapsed().as_secs_f64(), "the clusters have been read");
    // What one cluster shows can close or open the gates of the others, so all are then told once more.
    for _ in 0..2 {
        for (cluster, findings) in &seen {
            rehearsal.admission.apply_committed(&Change::Cluster(cluster.clone()), now);
            rehearsal.probe(&cluster.name, now, |upgrade| findings.get(&upgrade.id).cloned());
        }
        rehearsal.admission.review(now);
    }
    let mut state = rehearsal.admission.into_state();
    let is_asked = |id: &UpgradeId| {
        state.clusters.get(&id.cluster).is_some_and(|it| it.listed) && fleet.rollout(&id.rollout).is_some()
    };
    state.upgrades.retain(|id, upgrade| {
        let is_skipped = upgrade.omission() == Some(Omission::Skipped) && !upgrade.listed;
        is_asked(id)
            || upgrade.in_flight().is_some()
            || upgrade.counts_as_failure()
            || upgrade.is_held_unlisted()
            || is_skipped
    });
    let (expected, ending) = forecast(state.clone(), &fleet.spec, &durations, now);
    add_blockers_to_come(&mut state, &ending, now);
    let is_doomed =
        state.upgrades.values().any(|it| it.listed && (is_misconfigured(it) || it.waits_for(Reason::WindowBreached)))
            || state.runs.values().any(|run| run.listed && run.phase() == RunPhase::Halted);

    let mut status = Status::with_forecast(&state, &expected);
    let first = status.rollouts.iter_mut().flat_map(|rollout| &mut rollout.upgrades);
    for upgrade in
        first.filter(|it| it.expected_start == Some(now) && it.blockers.iter().all(|wait| wait.reason.is_queued()))
    {
        (upgrade.blockers, upgrade.reason, upgrade.message) = Default::default();
    }
    let plan = render::Plan { status: &status, durations: &durations, now };
    let text = match args.output {
        PlanOutput::Text => plan.text(),
        PlanOutput::Markdown => plan.markdown(),
        PlanOutput::Json => serde_json::to_string_pretty(&status)?,
    };
    output::print(text).ok();
    Ok(if is_doomed { Completion::Failed } else { Completion::Done })
}

/// The daemon names these only once they are what an upgrade waits for.
fn add_blockers_to_come(state: &mut State, ending: &State, now: Timestamp) {
    for upgrade in state.upgrades.values_mut().filter(|upgrade| upgrade.is_waiting() && upgrade.rollback().is_none()) {
        let mut waves = state.runs.get(&upgrade.id.rollout).into_iter().flat_map(|run| &run.waves);
        let approval = waves.find(|wave| wave.name == upgrade.wave && wave.needs_approval && !wave.approved);
        let approval = approval
            .map(|wave| Wait::new(Reason::WaitingForApproval, format!("wave {} will need an approval", wave.name)));
        let is_late = upgrade.is_ready()
            && ending.upgrades.get(&upgrade.id).and_then(|it| it.reason()) == Some(Reason::WindowBreached);
        let breach = is_late.then(|| Wait::new(Reason::WindowBreached, "its turn will not come within startWithin"));
        let untried = ending
            .upgrades
            .get(&upgrade.id)
            .and_then(|it| it.current_waits().iter().find(|wait| wait.reason == Reason::NoCanary));
        let to_come =
            approval.into_iter().chain(breach).chain(untried.cloned()).filter(|it| !upgrade.waits_for(it.reason));
        let waits: Vec<_> = upgrade.current_waits().iter().cloned().chain(to_come).collect();
        if waits.len() > upgrade.current_waits().len() {
            let defer = upgrade.phase() == Phase::Deferred;
            Arc::make_mut(upgrade).transition(UpgradeEvent::Blocked { waits, defer }, now);
        }
    }
}

async fn stored(settings: &Settings) -> anyhow::Result<(State, StoreId, UpgradeDurations)> {
    let (location, mut durations) = (settings.state(), UpgradeDurations::default());
    let mut store = match Store::open_to_read(&location).await {
        Err(StoreError::Empty) => {
            output::note(format_args!("There is no store at {location}, so every run is taken to be new."));
            return Ok((State::default(), "".into(), durations));
        }
        opened => opened.with_context(|| format!("cannot open {location}"))?,
    };
    store.totals().await?.iter().for_each(|tally| durations.add(tally));
    Ok((store.state().await?, store.id().await?, durations))
}

/// The upgrades of a rollout with a selector are known only once its clusters have been asked.
async fn find_targets(
    fleet: &Fleet,
    cluster: &Cluster,
    stored: Option<&Arc<ClusterState>>,
    metrics: &DaemonMetrics,
) -> (ClusterName, Arc<ClusterState>) {
    let mut state = ClusterState {
        labels: cluster.labels.clone(),
        address: cluster.endpoint.address(),
        identities: stored.map(|stored| stored.identities.clone()).unwrap_or_default(),
        ..ClusterState::new(cluster.name.clone())
    };
    let is_member = |rollout: &&Arc<Rollout>| {
        rollout.spec.has_target_selector && rollout.members.iter().any(|it| it.id.cluster == cluster.name)
    };
    let rollouts: Vec<_> = fleet.rollouts.iter().filter(is_member).collect();
    if !rollouts.is_empty()
        && let Ok(client) = Connection::new(cluster.endpoint.clone(), metrics.clone()).client().await
    {
        let mut reader = Reader::new(client);
        for rollout in rollouts {
            let matches = preflight::selector_matches(rollout, cluster, &mut reader).await;
            state.matches.extend(matches.ok().map(|matches| (rollout.spec.name.clone(), matches)));
        }
    }
    (cluster.name.clone(), Arc::new(state))
}

async fn look(
    fleet: &Fleet,
    cluster: &Arc<Cluster>,
    rehearsal: &Simulation,
    metrics: &DaemonMetrics,
) -> (Arc<ClusterState>, HashMap<UpgradeId, PreflightResult>) {
    let mut state = ClusterState::clone(&rehearsal.admission.state().clusters[&cluster.name]);
    let mut connection = Connection::new(cluster.endpoint.clone(), metrics.clone());
    if state.identities.known.is_none() {
        state.identities = rehearsal.admission.state().identities_at(&state.address).unwrap_or_default();
    }
    let mut reached = connect(&mut connection, cluster, &state.identities, None, Duration::MAX).await;
    let is_unseen = reached.identity.as_ref().is_some_and(|identity| !rehearsal.admission.state().has_seen(identity));
    if reached.client.is_err() && is_unseen && cluster.may_be_replaced(&state.identities) {
        state.identities = Default::default();
        reached = connect(&mut connection, cluster, &state.identities, None, Duration::MAX).await;
    }
    let ConnectResult { client, server_version, identity } = reached;
    state.record_probe(server_version);
    if let Some(identity) = identity {
        state.identities.observe(identity, cluster.hub_object_uid());
    }
    let upgrades = rehearsal.upgrades_in(&cluster.name).cloned().collect();
    let occasion = ProbeContext { is_only_probe: true, ..ProbeContext::default() };
    let rollouts = fleet.rollouts.clone();
    let brief = PreflightRequest { cluster: cluster.clone(), client, rollouts, upgrades, is_routine: false, occasion };
    (Arc::new(state), preflight::run(brief, HashMap::new(), Some(&ClusterChecks::default())).await.results)
}
