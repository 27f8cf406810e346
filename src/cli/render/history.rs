//! The text of `fleetup history`, and of single events.

use std::time::Duration;

use super::{format_time, join_nonempty, or_empty, table};
use crate::{
    api::history::{AttemptSummary, History},
    domain::events::change::Event,
};

/// One event on one line.
pub fn event(event: &Event) -> String {
    let subject = join_nonempty([&or_empty(event.rollout.as_ref()), &or_empty(event.cluster.as_ref())], " on ");
    let text = join_nonempty([&subject, &event.kind, &event.reason, &event.message], ": ");
    let commit = event.commit.as_ref().map(|commit| format!(" (commit {commit:.10})")).unwrap_or_default();
    format!("{} {text}{commit}", format_time(event.at))
}

fn attempt_row(attempt: &AttemptSummary) -> [String; 9] {
    let took = attempt.completed_at.map(|end| end.duration_since(attempt.started_at).as_secs().max(0).unsigned_abs());
    [
        format_time(attempt.started_at),
        attempt.upgrade.cluster.to_string(),
        attempt.upgrade.rollout.to_string(),
        attempt.from.to_string(),
        attempt.to.to_string(),
        attempt.stream.to_string(),
        attempt.result.map_or("in flight".into(), |result| result.to_string()),
        or_empty(took.map(|seconds| humantime::format_duration(Duration::from_secs(seconds)))),
        join_nonempty([&attempt.reason, &attempt.message], ": "),
    ]
}

/// The output of `fleetup history`.
pub fn history(History { attempts, versions, events, .. }: &History) -> String {
    let mut blocks = Vec::new();
    if !attempts.is_empty() {
        let header = ["STARTED", "CLUSTER", "ROLLOUT", "FROM", "TO", "STREAM", "RESULT", "TOOK", "REASON"];
        blocks.push(format!("Attempts\n{}", table(header, attempts.iter().map(attempt_row))));
    }
    if !versions.is_empty() {
        let rows = versions.iter().map(|seen| {
            [format_time(seen.at), seen.id.cluster.to_string(), seen.id.target.to_string(), seen.version.to_string()]
        });
        blocks.push(format!("Versions\n{}", table(["SEEN", "CLUSTER", "TARGET", "VERSION"], rows)));
    }
    if !events.is_empty() {
        blocks.push(format!("Events\n{}", events.iter().map(event).collect::<Vec<_>>().join("\n")));
    }
    if blocks.is_empty() { "No history is recorded for this selection.".into() } else { blocks.join("\n\n") }
}
