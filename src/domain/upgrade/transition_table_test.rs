//! Tests the table of transitions in docs/architecture.md, by running the state machine on samples of every state and
//! every event.

use std::collections::{BTreeMap, BTreeSet};

use strum::IntoEnumIterator;

use super::{
    FollowUp, Omission, OnVersionCause, RollbackRequest, SlotState, SoakRole, Upgrade, UpgradeEvent, UpgradeState,
    attempt::{Attempt, AttemptEnd, AttemptKind, AttemptReport, AttemptStage, Checkpoint, Progress},
};
use crate::{
    domain::{
        health::TargetHealth,
        types::wait::{Reason, Wait},
    },
    testing::fixtures::{at, ended, fault, finished, note, upgrading},
};

const DOCUMENT: &str = include_str!("../../../docs/architecture.md");
const START_MARKER: &str = "<!-- transitions:start -->";
const END_MARKER: &str = "<!-- transitions:end -->";

/// The name of a state in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumIter)]
enum StateName {
    Waiting,
    InFlight,
    OnVersion,
    RollbackWaiting,
    Failed,
    Omitted,
}

/// The name of an event in the table. The two reports that can end an attempt have their own rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
enum EventName {
    Blocked,
    Reopened,
    FoundOnVersion,
    FoundFailedBefore,
    Omitted,
    Relisted,
    Started,
    #[strum(to_string = "Reported(Ended)")]
    ReportedEnded,
    #[strum(to_string = "Reported(Withdrawn)")]
    ReportedWithdrawn,
    #[strum(to_string = "Reported(any other)")]
    ReportedOther,
    SlotChanged,
    Abandoned,
    HealthObserved,
    FailedAfterSuccess,
    FollowedUp,
    Retried,
    Skipped,
    RollbackRequested,
    FailureAccepted,
    ClusterReplaced,
}

/// This match has no catch-all arm, so a new state needs a name, and [`sample_upgrades`] then needs samples of it.
fn state_name(upgrade: &Upgrade) -> StateName {
    match upgrade.state() {
        UpgradeState::Waiting(_) => StateName::Waiting,
        UpgradeState::InFlight(_) => StateName::InFlight,
        UpgradeState::OnVersion(_) => StateName::OnVersion,
        UpgradeState::RollbackWaiting { .. } => StateName::RollbackWaiting,
        UpgradeState::Failed(_) => StateName::Failed,
        UpgradeState::Omitted { .. } => StateName::Omitted,
    }
}

/// This match has no catch-all arm, so a new event needs a name, and [`sample_events`] then needs samples of it.
fn event_name(event: &UpgradeEvent) -> EventName {
    match event {
        UpgradeEvent::Blocked { .. } => EventName::Blocked,
        UpgradeEvent::Reopened(_) => EventName::Reopened,
        UpgradeEvent::FoundOnVersion => EventName::FoundOnVersion,
        UpgradeEvent::FoundFailedBefore(_) => EventName::FoundFailedBefore,
        UpgradeEvent::Omitted(..) => EventName::Omitted,
        UpgradeEvent::Relisted => EventName::Relisted,
        UpgradeEvent::Started(_) => EventName::Started,
        UpgradeEvent::Reported(AttemptReport::Ended(_)) => EventName::ReportedEnded,
        UpgradeEvent::Reported(AttemptReport::Withdrawn(_)) => EventName::ReportedWithdrawn,
        UpgradeEvent::Reported(_) => EventName::ReportedOther,
        UpgradeEvent::SlotChanged(_) => EventName::SlotChanged,
        UpgradeEvent::Abandoned(_) => EventName::Abandoned,
        UpgradeEvent::HealthObserved { .. } => EventName::HealthObserved,
        UpgradeEvent::FailedAfterSuccess(..) => EventName::FailedAfterSuccess,
        UpgradeEvent::FollowedUp(_) => EventName::FollowedUp,
        UpgradeEvent::Retried { .. } => EventName::Retried,
        UpgradeEvent::Skipped(_) => EventName::Skipped,
        UpgradeEvent::RollbackRequested(_) => EventName::RollbackRequested,
        UpgradeEvent::FailureAccepted => EventName::FailureAccepted,
        UpgradeEvent::ClusterReplaced => EventName::ClusterReplaced,
    }
}

fn after(mut upgrade: Upgrade, events: impl IntoIterator<Item = UpgradeEvent>) -> Upgrade {
    for event in events {
        upgrade.transition(event, at(20));
    }
    upgrade
}

fn after_reports(upgrade: Upgrade, reports: impl IntoIterator<Item = AttemptReport>) -> Upgrade {
    after(upgrade, reports.into_iter().map(UpgradeEvent::Reported))
}

fn rollback_to(version: &str) -> UpgradeEvent {
    let rollback =
        RollbackRequest { note: note(), from: "1.1".into(), to: version.into(), ignores_schedule: false, cause: None };
    UpgradeEvent::RollbackRequested(Box::new(rollback))
}

fn started(kind: AttemptKind) -> UpgradeEvent {
    let attempt = upgrading("a").attempt().unwrap().clone();
    UpgradeEvent::Started(Box::new(Attempt { kind, ..attempt }))
}

fn ended_while_changing() -> AttemptReport {
    AttemptReport::Ended(AttemptEnd { is_moving: true, ..AttemptEnd::default() })
}

fn stuck_after_problem() -> Upgrade {
    let clocks = serde_json::from_str(r#"{"is_unhealthy": true}"#).unwrap();
    let checkpoint = Checkpoint { at: at(10), clocks, timed: BTreeMap::new() };
    let reports = [
        AttemptReport::WriteApplied,
        AttemptReport::Checkpointed(checkpoint.into()),
        AttemptReport::Waiting(Wait::new(Reason::Unreachable, "no answer")),
    ];
    after_reports(upgrading("a"), reports)
}

/// One upgrade in this state for each case that the state machine tells apart.
fn sample_upgrades(state: StateName) -> Vec<Upgrade> {
    let upgraded = || finished("a", AttemptReport::Succeeded);
    let cleaning_up = |result| after_reports(upgrading("a"), [AttemptReport::WriteApplied, result]);
    let overdue = || after_reports(cleaning_up(AttemptReport::Fault(fault())), [ended_while_changing()]);
    let omitted = |reason| after(upgraded(), [UpgradeEvent::Omitted(reason, Vec::new())]);
    let unlisted = |upgrade| Upgrade { listed: false, ..upgrade };
    match state {
        StateName::Waiting => vec![after(upgraded(), [UpgradeEvent::Reopened(Vec::new())])],
        StateName::InFlight => vec![
            upgrading("a"),
            after(upgraded(), [rollback_to("1.0"), started(AttemptKind::ManualRollback)]),
            cleaning_up(AttemptReport::Succeeded),
            cleaning_up(AttemptReport::Fault(fault())),
            after(cleaning_up(AttemptReport::Succeeded), [rollback_to("1.0")]),
            overdue(),
            stuck_after_problem(),
        ],
        StateName::OnVersion => {
            let mut before_hop = upgrading("a");
            before_hop.path.remaining = vec!["1.0.5".into()];
            let at_hop = after_reports(before_hop, [AttemptReport::WriteApplied, AttemptReport::Succeeded, ended()]);
            let late = after_reports(overdue(), [AttemptReport::Succeeded, AttemptReport::Succeeded, ended()]);
            let deferred = UpgradeEvent::HealthObserved {
                health: TargetHealth::default(),
                soak_role: SoakRole::Deferred,
                waits: Vec::new(),
            };
            vec![upgraded(), at_hop, late, after(upgraded(), [deferred])]
        }
        StateName::RollbackWaiting => vec![after(upgraded(), [rollback_to("1.0")])],
        StateName::Failed => vec![
            finished("a", AttemptReport::Fault(fault())),
            after(upgraded(), [UpgradeEvent::FailedAfterSuccess(fault(), Some(FollowUp::MarkFailed))]),
        ],
        StateName::Omitted => vec![
            omitted(Omission::OnLaterVersion),
            omitted(Omission::NotFrom),
            omitted(Omission::NoMatch),
            omitted(Omission::Skipped),
            omitted(Omission::MissedWindow),
            omitted(Omission::Cancelled),
            unlisted(omitted(Omission::Cancelled)),
            unlisted(omitted(Omission::Removed)),
        ],
    }
}

/// Each sample carries data that no sample upgrade has, so that an accepted event always changes the upgrade.
fn sample_events(event: EventName) -> Vec<UpgradeEvent> {
    let wait = || Wait::new(Reason::InProgress, "from a sample event");
    match event {
        EventName::Blocked => vec![UpgradeEvent::Blocked { waits: vec![wait()], defer: false }],
        EventName::Reopened => vec![UpgradeEvent::Reopened(vec![wait()])],
        EventName::FoundOnVersion => vec![UpgradeEvent::FoundOnVersion],
        EventName::FoundFailedBefore => vec![UpgradeEvent::FoundFailedBefore(wait())],
        EventName::Omitted => vec![UpgradeEvent::Omitted(Omission::Cancelled, vec![wait()])],
        EventName::Relisted => vec![UpgradeEvent::Relisted],
        EventName::Started => vec![started(AttemptKind::Upgrade)],
        EventName::ReportedEnded => [ended(), ended_while_changing()].map(UpgradeEvent::Reported).into(),
        EventName::ReportedWithdrawn => vec![UpgradeEvent::Reported(AttemptReport::Withdrawn(wait()))],
        EventName::ReportedOther => {
            let progressed = AttemptReport::Progressed(Progress { done: 1, total: 3 });
            let reports = [
                progressed,
                AttemptReport::WriteApplied,
                AttemptReport::Succeeded,
                AttemptReport::Fault(wait()),
                AttemptReport::ChangedExternally(wait()),
                AttemptReport::Withdrawing(wait()),
            ];
            reports.map(UpgradeEvent::Reported).into()
        }
        EventName::SlotChanged => vec![UpgradeEvent::SlotChanged(SlotState::WaveSlotOnly)],
        EventName::Abandoned => vec![UpgradeEvent::Abandoned(wait())],
        EventName::HealthObserved => vec![UpgradeEvent::HealthObserved {
            health: TargetHealth::default(),
            soak_role: SoakRole::Counted,
            waits: vec![wait()],
        }],
        EventName::FailedAfterSuccess => vec![UpgradeEvent::FailedAfterSuccess(wait(), None)],
        EventName::FollowedUp => [Some(AttemptStage::Recheck), None].map(UpgradeEvent::FollowedUp).into(),
        EventName::Retried => vec![UpgradeEvent::Retried { repair: false, note: note() }],
        EventName::Skipped => vec![UpgradeEvent::Skipped(note())],
        EventName::RollbackRequested => vec![rollback_to("0.9")],
        EventName::FailureAccepted => vec![UpgradeEvent::FailureAccepted],
        EventName::ClusterReplaced => vec![UpgradeEvent::ClusterReplaced],
    }
}

/// A named property of an upgrade, for rows that apply to only some upgrades of a state.
type Qualifier = (&'static str, fn(&Upgrade) -> bool);

const QUALIFIERS: [Qualifier; 10] = [
    ("out of scope", Upgrade::is_out_of_scope),
    ("missed its window", |upgrade| upgrade.omission() == Some(Omission::MissedWindow)),
    ("removed", |upgrade| upgrade.omission() == Some(Omission::Removed)),
    ("not in the fleet file", |upgrade| !upgrade.listed),
    ("overdue", Upgrade::is_overdue),
    ("unreachable after a problem", Upgrade::is_unreachable_after_problem),
    ("cleaning up", |upgrade| {
        upgrade.in_flight().is_some_and(|attempt| matches!(attempt.stage, AttemptStage::CleaningUp(_)))
    }),
    ("finished late", |upgrade| upgrade.on_version().is_some_and(|on_version| on_version.how == OnVersionCause::Late)),
    ("left out of the soak", |upgrade| {
        upgrade.on_version().is_some_and(|on_version| on_version.soak_role != SoakRole::Counted)
    }),
    ("failed or rolling back", Upgrade::has_failure),
];

/// Names the upgrades that accept an event, with one qualifier if that is enough.
fn qualify(accepting: &[Upgrade], ignoring: &[Upgrade]) -> String {
    let usable: Vec<_> = QUALIFIERS
        .into_iter()
        .filter(|(_, applies)| accepting.iter().any(applies) && !ignoring.iter().any(applies))
        .collect();
    if let Some((name, _)) = usable.iter().find(|(_, applies)| accepting.iter().all(applies)) {
        return (*name).to_owned();
    }
    let mut unnamed: Vec<_> = accepting.iter().collect();
    let mut names = Vec::new();
    for (name, applies) in usable {
        if unnamed.iter().any(|upgrade| applies(upgrade)) {
            unnamed.retain(|upgrade| !applies(upgrade));
            names.push(name);
        }
    }
    assert!(unnamed.is_empty(), "add an entry to QUALIFIERS that applies to {unnamed:#?}");
    names.join(" or ")
}

/// The state as the table shows it, and the states that the event leads to. `None` if the state ignores the event.
fn observe_transition(state: StateName, event: EventName) -> Option<(String, BTreeSet<StateName>)> {
    let mut next_states = BTreeSet::new();
    let mut accepting = Vec::new();
    let mut ignoring = Vec::new();
    for upgrade in sample_upgrades(state) {
        assert_eq!(state_name(&upgrade), state, "{upgrade:#?}");
        let mut is_accepted = false;
        for sample in sample_events(event) {
            assert_eq!(event_name(&sample), event);
            let next = after(upgrade.clone(), [sample]);
            if next != upgrade {
                is_accepted = true;
                next_states.insert(state_name(&next));
            }
        }
        if is_accepted {
            accepting.push(upgrade);
        } else {
            ignoring.push(upgrade);
        }
    }
    if accepting.is_empty() {
        None
    } else if ignoring.is_empty() {
        Some((format!("`{state}`"), next_states))
    } else {
        Some((format!("`{state}` ({})", qualify(&accepting, &ignoring)), next_states))
    }
}

/// One row for each event and set of next states. The states that an event leaves as they are share a row.
fn transition_table() -> String {
    let mut lines = vec!["| Event | In state | Next state |".to_owned(), "|---|---|---|".to_owned()];
    for event in EventName::iter() {
        let mut rows = BTreeMap::<Vec<StateName>, Vec<String>>::new();
        let mut staying = Vec::new();
        for state in StateName::iter() {
            let Some((label, next_states)) = observe_transition(state, event) else { continue };
            if next_states == BTreeSet::from([state]) {
                staying.push(label);
            } else {
                rows.entry(next_states.into_iter().collect()).or_default().push(label);
            }
        }
        assert!(!(rows.is_empty() && staying.is_empty()), "no sample upgrade accepts {event}");
        for (next_states, labels) in rows {
            let next_states: Vec<_> = next_states.iter().map(|state| format!("`{state}`")).collect();
            lines.push(format!("| `{event}` | {} | {} |", labels.join(", "), next_states.join(" or ")));
        }
        if !staying.is_empty() {
            lines.push(format!("| `{event}` | {} | the same state, updated |", staying.join(", ")));
        }
    }
    lines.join("\n")
}

#[test]
fn the_documented_table_matches_the_state_machine() {
    let table = transition_table();
    let documented = DOCUMENT.split_once(START_MARKER).and_then(|(_, rest)| rest.split_once(END_MARKER));
    assert!(
        documented.is_some_and(|(documented, _)| documented.trim() == table),
        "the table of transitions in docs/architecture.md differs from the code, and should be:\n\n{START_MARKER}\n{table}\n{END_MARKER}\n"
    );
}
