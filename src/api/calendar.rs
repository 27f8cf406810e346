//! The windows and freezes of a stretch of time, for a timeline.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use crate::domain::{
    schedule::window::{Span, Window},
    spec::fleet::{FleetSpec, RolloutMembers},
    types::{
        names::{ClusterName, RolloutName},
        version::Stream,
    },
};

/// A window that opens every minute would make more than a page can show.
const MAX_SPANS: usize = 2000;

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct Calendar {
    windows: Vec<Openings>,
    freezes: Vec<FreezeSpan>,
    scopes: Vec<CalendarScope>,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
struct Openings {
    name: String,
    /// Empty for all.
    streams: Vec<Stream>,
    spans: Vec<Span>,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
struct FreezeSpan {
    name: String,
    /// Empty for all.
    streams: Vec<Stream>,
    #[serde(flatten)]
    span: Span,
}

/// The clusters of a rollout that have the same hours.
#[derive(Debug, Serialize, utoipa::ToSchema)]
struct CalendarScope {
    rollout: RolloutName,
    clusters: Vec<ClusterName>,
    /// Null where it is always open.
    windows: Option<Vec<String>>,
    freezes: Vec<String>,
}

fn openings(window: &Window, within: Span) -> Openings {
    let all = std::iter::successors(window.next_opening(within.start), |span| {
        (span.end < within.end).then(|| window.next_opening(span.end))?
    });
    let clip = |span: Span| Span { start: span.start.max(within.start), end: span.end.min(within.end) };
    let spans = all.take_while(|span| span.start < within.end).take(MAX_SPANS).map(clip).collect();
    Openings { name: window.name.clone(), streams: window.scope.streams.clone(), spans }
}

impl Calendar {
    pub fn of(agenda: &FleetSpec, start: Timestamp, end: Timestamp) -> Self {
        let (mut windows, mut freezes, mut scopes) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for RolloutMembers { spec: rules, members } in &agenda.rollouts {
            for (index, hours) in rules.schedules.iter().enumerate() {
                // An exemption makes a window always open for one rollout, under the same name.
                let is_open = hours.windows.iter().flatten().any(|it| {
                    it.recurrence == crate::domain::schedule::window::Recurrence::Always && it.scope.streams.is_empty()
                });
                let own = hours.windows.as_ref().filter(|_| !is_open);
                for window in own.into_iter().flatten() {
                    windows.entry(&window.name).or_insert_with(|| openings(window, Span { start, end }));
                }
                let frozen: Vec<_> =
                    hours.freezes.iter().filter(|it| it.span.start < end && start < it.span.end).collect();
                freezes.extend(frozen.iter().map(|it| {
                    (&it.name, FreezeSpan { name: it.name.clone(), streams: it.scope.streams.clone(), span: it.span })
                }));
                scopes.push(CalendarScope {
                    rollout: rules.name.clone(),
                    clusters: members
                        .iter()
                        .filter(|member| member.schedule == index)
                        .map(|member| member.id.cluster.clone())
                        .collect(),
                    windows: own.map(|all| all.iter().map(|window| window.name.clone()).collect()),
                    freezes: frozen.iter().map(|freeze| freeze.name.clone()).collect(),
                });
            }
        }
        Self { windows: windows.into_values().collect(), freezes: freezes.into_values().collect(), scopes }
    }
}
