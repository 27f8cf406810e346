//! The JSON of the calendar: the windows and freezes in a time range, for the web page's timeline.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use crate::domain::{
    schedule::window::{Recurrence, Span, Window},
    spec::fleet::{FleetSpec, RolloutMembers},
    types::{
        names::{ClusterName, RolloutName},
        version::Stream,
    },
};

/// The most openings listed for one window. A window that opens every minute has more than the timeline can show.
const MAX_SPANS: usize = 2000;

/// The windows and freezes in a time range, and the clusters that they apply to.
#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct Calendar {
    windows: Vec<WindowOpenings>,
    freezes: Vec<FreezeSpan>,
    scopes: Vec<CalendarScope>,
}

/// The times at which a window is open.
#[derive(Debug, Serialize, utoipa::ToSchema)]
#[schema(as = Openings)]
struct WindowOpenings {
    name: String,
    /// The streams that the window applies to. Empty means all streams.
    streams: Vec<Stream>,
    spans: Vec<Span>,
}

/// The time during which a freeze applies.
#[derive(Debug, Serialize, utoipa::ToSchema)]
struct FreezeSpan {
    name: String,
    /// The streams that the freeze applies to. Empty means all streams.
    streams: Vec<Stream>,
    #[serde(flatten)]
    span: Span,
}

/// The clusters of a rollout that have the same windows and freezes.
#[derive(Debug, Serialize, utoipa::ToSchema)]
struct CalendarScope {
    rollout: RolloutName,
    clusters: Vec<ClusterName>,
    /// The names of the windows. Null if upgrades may start at any time.
    windows: Option<Vec<String>>,
    freezes: Vec<String>,
}

fn window_openings(window: &Window, within: Span) -> WindowOpenings {
    let openings = std::iter::successors(window.next_opening(within.start), |span| {
        (span.end < within.end).then(|| window.next_opening(span.end))?
    });
    let clip = |span: Span| Span { start: span.start.max(within.start), end: span.end.min(within.end) };
    let spans = openings.take_while(|span| span.start < within.end).take(MAX_SPANS).map(clip).collect();
    WindowOpenings { name: window.name.clone(), streams: window.scope.streams.clone(), spans }
}

impl Calendar {
    pub fn of(fleet_spec: &FleetSpec, start: Timestamp, end: Timestamp) -> Self {
        let mut windows = BTreeMap::new();
        let mut freezes = BTreeMap::new();
        let mut scopes = Vec::new();
        for RolloutMembers { spec, members } in &fleet_spec.rollouts {
            for (index, schedule) in spec.schedules.iter().enumerate() {
                if members.iter().all(|member| member.schedule != index) {
                    continue;
                }
                // An exemption makes a window always open for one rollout, under the same name.
                let is_always_open = schedule
                    .windows
                    .iter()
                    .flatten()
                    .any(|window| window.recurrence == Recurrence::Always && window.scope.streams.is_empty());
                let restricting_windows = if is_always_open { None } else { schedule.windows.as_ref() };
                for window in restricting_windows.into_iter().flatten() {
                    windows.entry(&window.name).or_insert_with(|| window_openings(window, Span { start, end }));
                }
                let active_freezes: Vec<_> = schedule
                    .freezes
                    .iter()
                    .filter(|freeze| freeze.span.start < end && start < freeze.span.end)
                    .collect();
                for freeze in &active_freezes {
                    let span = FreezeSpan {
                        name: freeze.name.clone(),
                        streams: freeze.scope.streams.clone(),
                        span: freeze.span,
                    };
                    freezes.insert(&freeze.name, span);
                }
                scopes.push(CalendarScope {
                    rollout: spec.name.clone(),
                    clusters: members
                        .iter()
                        .filter(|member| member.schedule == index)
                        .map(|member| member.id.cluster.clone())
                        .collect(),
                    windows: restricting_windows
                        .map(|windows| windows.iter().map(|window| window.name.clone()).collect()),
                    freezes: active_freezes.iter().map(|freeze| freeze.name.clone()).collect(),
                });
            }
        }
        Self { windows: windows.into_values().collect(), freezes: freezes.into_values().collect(), scopes }
    }
}
