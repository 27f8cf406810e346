//! The text of `fleetup report`.

use super::{event, format_time, join_nonempty, or_empty, table};
use crate::{
    api::{grounds::AttemptGrounds, history::AttemptSummary, report::Report},
    domain::events::change::Event,
};

fn notes(attempt: &AttemptSummary) -> String {
    let mut notes = vec![join_nonempty([&attempt.reason, &attempt.message], ": "), attempt.hooks_text()];
    if let Some(grounds) = &attempt.grounds {
        notes.extend(grounds.request.as_ref().map(|note| format!("asked for {note}")));
        notes.extend(grounds.exemption.iter().chain(&grounds.waivers).cloned());
    }
    notes.retain(|note| !note.is_empty());
    notes.join("; ")
}

fn row(attempt: &AttemptSummary) -> [String; 13] {
    let grounds = attempt.grounds.as_ref();
    let window = grounds.map(|grounds| join_nonempty([&grounds.timing.to_string(), &grounds.window_text()], ": "));
    [
        format_time(attempt.started_at),
        or_empty(attempt.completed_at.map(format_time)),
        attempt.upgrade.rollout.to_string(),
        attempt.run.to_string(),
        attempt.upgrade.cluster.to_string(),
        attempt.upgrade.target.to_string(),
        attempt.from.to_string(),
        attempt.to.to_string(),
        attempt.result.map_or("in flight".into(), |result| result.to_string()),
        window.unwrap_or("not recorded".into()),
        or_empty(grounds.map(AttemptGrounds::approvals_text)),
        or_empty(grounds.and_then(|grounds| grounds.commit.as_ref()).map(|commit| format!("{commit:.10}"))),
        notes(attempt),
    ]
}

fn event_with_run(own: &Event) -> String {
    format!("{}{}", event(own), or_empty(own.run.map(|run| format!(" (run {run})"))))
}

/// The output of `fleetup report`.
pub fn report(Report { since, until, warnings, attempts, events, .. }: &Report) -> String {
    let mut blocks = vec![format!("From {} until {}", format_time(*since), format_time(*until))];
    blocks.extend(warnings.iter().map(|warning| join_nonempty(["Warning", warning], ": ")));
    let header = [
        "STARTED",
        "ENDED",
        "ROLLOUT",
        "RUN",
        "CLUSTER",
        "TARGET",
        "FROM",
        "TO",
        "RESULT",
        "WINDOW",
        "APPROVALS",
        "COMMIT",
        "NOTES",
    ];
    if attempts.is_empty() {
        blocks.push("No attempts.".into());
    } else {
        blocks.push(format!("Attempts\n{}", table(header, attempts.iter().map(row))));
    }
    if !events.is_empty() {
        let lines: Vec<_> = events.iter().map(event_with_run).collect();
        blocks.push(format!("Steering, edits and refused commands\n{}", lines.join("\n")));
    }
    blocks.join("\n\n")
}
