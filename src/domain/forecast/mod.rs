//! When each upgrade will start and end: a rehearsal in which nothing new goes wrong.
//!
//! Approvals are taken to come at once. A pause, a halt and whatever blocks a cluster now are taken to last.

pub mod completion;
pub mod simulation;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use self::simulation::Simulation;
use super::{
    admission::{Activity, Decision},
    events::{change::ResultCount, state::State},
    reconcile::{
        preflight_result::PreflightResult,
        target_status::{TargetStatus, VersionPosition},
    },
    schedule::{time_after, window::Span},
    spec::fleet::FleetSpec,
    types::{
        names::{ClusterName, RolloutName, UpgradeId},
        version::Stream,
        wait::Reason,
    },
    upgrade::{
        SlotState, Upgrade, UpgradeEvent,
        attempt::{AttemptEnd, AttemptOutcome, AttemptReport, AttemptStage},
    },
};

pub type Forecast = HashMap<UpgradeId, Span>;

pub const DEFAULT_DURATION: Duration = Duration::from_mins(10);

/// Further than this, a date says nothing.
const HORIZON: Duration = Duration::from_hours(24 * 366 * 2);

/// How long one upgrade takes.
#[derive(Clone, Debug, Default)]
pub struct UpgradeDurations {
    pub assumed: Option<Duration>,
    /// The count and the sum of successes.
    seen: BTreeMap<(RolloutName, Stream), (u64, Duration)>,
}

impl UpgradeDurations {
    pub fn add(&mut self, ResultCount { kind, count, total, .. }: &ResultCount) {
        if kind.result == AttemptOutcome::Succeeded && kind.step.is_none() {
            let seen = self.seen.entry((kind.rollout.clone(), kind.stream)).or_default();
            *seen = (seen.0 + count, seen.1 + *total);
        }
    }

    /// The mean of the rollout's successes: in this stream if there were any, else in all.
    pub fn measured(&self, rollout: &RolloutName, stream: Option<Stream>) -> Option<Duration> {
        let fitting =
            self.seen.iter().filter(|((name, of), _)| name == rollout && stream.is_none_or(|stream| stream == *of));
        let (count, total) = fitting.fold((0, Duration::ZERO), |sum, (_, seen)| (sum.0 + seen.0, sum.1 + seen.1));
        total.checked_div(count.try_into().ok()?).or_else(|| stream.and_then(|_| self.measured(rollout, None)))
    }

    fn of(&self, upgrade: &Upgrade) -> Duration {
        self.assumed.or_else(|| self.measured(&upgrade.id.rollout, Some(upgrade.stream()))).unwrap_or(DEFAULT_DURATION)
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Happening {
    End(UpgradeId),
    Look(ClusterName),
}

/// What a look would find if the target stayed as it was last seen.
fn as_stored(upgrade: &Upgrade) -> Option<PreflightResult> {
    let blockers: Vec<_> = upgrade
        .current_waits()
        .iter()
        .filter(|it| !it.reason.is_gate() && it.reason != Reason::InProgress)
        .cloned()
        .collect();
    let (position, version) = match &upgrade.from {
        _ if !upgrade.is_waiting() && !upgrade.is_on_final_version() => {
            return upgrade.has_changed_version().then(PreflightResult::default);
        }
        _ if !blockers.is_empty() => {
            return upgrade.is_waiting().then(|| PreflightResult { blockers, ..PreflightResult::default() });
        }
        _ if upgrade.is_on_final_version() || upgrade.is_waiting_at_hop() => {
            (VersionPosition::Arrived, upgrade.hop_version())
        }
        _ if upgrade.rollback().is_some() => (VersionPosition::OtherVersion, &upgrade.rollback()?.from),
        from => (VersionPosition::OtherVersion, from.as_ref()?),
    };
    // Preflight has passed, so a move to an earlier version is one that is allowed.
    let survey = TargetStatus { is_previous_version: true, ..TargetStatus::healthy(position, version) };
    let (stops, fingerprint) = (upgrade.path.remaining.clone(), upgrade.fingerprint.clone());
    Some(PreflightResult {
        status: Some(survey),
        remaining_hops: stops,
        fingerprint,
        driver_state: upgrade.driver_state.clone(),
        ..PreflightResult::default()
    })
}

/// Also returns how things will stand at the end.
pub fn forecast(
    state: State,
    agenda: &Arc<FleetSpec>,
    durations: &UpgradeDurations,
    start: Timestamp,
) -> (Forecast, State) {
    let mut fleet = Simulation::new(state, agenda, "".into(), None, start);
    fleet.admission.assume_approvals();
    let (mut spans, mut diary, mut now) = (Forecast::new(), BTreeSet::new(), start);
    // One entry for each cluster, so that looks which are no longer wanted do not multiply.
    let mut watches = HashMap::<ClusterName, Timestamp>::new();

    let flying = fleet.admission.state().upgrades.values().filter(|upgrade| upgrade.in_flight().is_some());
    let mut waiting_to_go_on: Vec<_> =
        flying.filter(|upgrade| !upgrade.is_stuck() && !upgrade.is_overdue()).cloned().collect();
    // Only `startWithin` changes an upgrade that has not been called, so only then are all told.
    let has_deadlines = agenda.rollouts.iter().any(|roster| roster.spec.start_within.is_some());
    let members = agenda.rollouts.iter().flat_map(|roster| roster.members.iter()).filter(|_| has_deadlines);
    diary.extend(members.map(|member| (now, Happening::Look(member.id.cluster.clone()))));
    while now < time_after(start, HORIZON) {
        waiting_to_go_on.retain(|upgrade| {
            let leave = fleet.admission.decide_activity(upgrade, Activity::Write, now);
            let Some(attempt) = upgrade.in_flight().filter(|_| matches!(leave, Decision::Proceed | Decision::Resume))
            else {
                return true;
            };
            let left = durations.of(upgrade).mul_f64(1.0 - attempt.progress.ratio().min(1.0));
            let end = time_after(attempt.started_at, durations.of(upgrade)).max(time_after(now, left));
            fleet.transition(&upgrade.id, UpgradeEvent::SlotChanged(SlotState::Held), now);
            spans.insert(upgrade.id.clone(), Span { start: attempt.started_at, end });
            diary.insert((end, Happening::End(upgrade.id.clone())));
            false
        });
        let mut looks = BTreeSet::new();
        while diary.first().is_some_and(|(at, _)| *at <= now) {
            match diary.pop_first() {
                Some((_, Happening::End(id))) => {
                    succeed(&mut fleet, &id, now);
                    looks.insert(id.cluster);
                }
                Some((_, Happening::Look(cluster))) => drop(looks.insert(cluster)),
                None => {}
            }
        }
        let wake = fleet.admission.review(now).wake;
        looks.extend(wake.to_reconcile.into_iter().chain(wake.to_refresh.into_iter().filter(|_| has_deadlines)));
        for cluster in &looks {
            let looked = fleet.probe(cluster, now, as_stored);
            if let Some(earlier) = watches.remove(cluster) {
                diary.remove(&(earlier, Happening::Look(cluster.clone())));
            }
            let is_due = |upgrade: &Arc<Upgrade>| {
                upgrade.waits_for(Reason::InProgress) && upgrade.is_waiting() && upgrade.from.is_some()
            };
            let again = fleet.upgrades_in(cluster).any(is_due).then_some(now);
            if let Some(at) = [again, looked.deadline, looked.next_probe_at.filter(|_| is_ripening(&fleet, cluster))]
                .into_iter()
                .flatten()
                .min()
            {
                diary.insert((at, Happening::Look(cluster.clone())));
                watches.insert(cluster.clone(), at);
            }
            if let Some(upgrade) = looked.started {
                let end = time_after(now, durations.of(&upgrade));
                spans.entry(upgrade.id.clone()).or_insert(Span { start: now, end }).end = end;
                diary.insert((end, Happening::End(upgrade.id.clone())));
            }
        }
        if looks.is_empty() {
            let Some(next) = diary.first().map(|(at, _)| *at).into_iter().chain(fleet.admission.next_change()).min()
            else {
                break;
            };
            now = next;
        }
    }
    // One that will be held at a stop has no end to expect.
    spans.retain(|id, _| fleet.admission.state().upgrades.get(id).is_none_or(|it| !it.is_waiting()));
    (spans, fleet.admission.into_state())
}

/// Whether more looks can bring a soak of this cluster any further.
fn is_ripening(fleet: &Simulation, cluster: &ClusterName) -> bool {
    fleet.upgrades_in(cluster).any(|upgrade| fleet.admission.is_ripening(&upgrade.id))
}

fn succeed(fleet: &mut Simulation, id: &UpgradeId, now: Timestamp) {
    let attempt = fleet.admission.state().upgrades.get(id).and_then(|upgrade| upgrade.in_flight());
    if attempt.is_some_and(|attempt| !matches!(attempt.stage, AttemptStage::Tidying(_))) {
        fleet.report(id, AttemptReport::WriteLanded, now);
        fleet.report(id, AttemptReport::Succeeded, now);
    }
    fleet.report(id, AttemptReport::Ended(AttemptEnd::default()), now);
}
