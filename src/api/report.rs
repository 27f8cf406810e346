//! The JSON and the CSV of `report`. Fields may be added, but never renamed or removed.

use std::io;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    grounds::{AttemptGrounds, WaveApproval},
    history::AttemptSummary,
    period::{bound, optional_bound},
};
use crate::{domain::events::change::Event, util::csv::CsvWriter};

const CSV_HEADER: [&str; 23] = [
    "record",
    "at",
    "completedAt",
    "rollout",
    "run",
    "cluster",
    "target",
    "kind",
    "from",
    "to",
    "result",
    "reason",
    "message",
    "by",
    "commit",
    "wave",
    "timing",
    "window",
    "approvals",
    "exemption",
    "waivers",
    "hooks",
    "id",
];

/// The period, the filters and the format of a report.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReportQuery {
    /// RFC 3339, or a date in UTC.
    #[serde(deserialize_with = "bound")]
    pub since: Timestamp,
    /// The period ends before this time. Default: now.
    #[serde(default, deserialize_with = "optional_bound")]
    pub until: Option<Timestamp>,
    pub rollout: Option<String>,
    pub cluster: Option<String>,
    /// `json` or `csv`.
    #[serde(default)]
    #[param(value_type = String)]
    pub format: ReportFormat,
}

/// The format in which a report is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReportFormat {
    #[default]
    Json,
    Csv,
}

/// What fleetup did in a period, and who told it to.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub since: Timestamp,
    pub until: Timestamp,
    /// The store has nothing from before this time. Null if it has no history at all.
    pub kept_since: Option<Timestamp>,
    /// Why the report may be incomplete.
    pub warnings: Vec<String>,
    /// The attempts that were in flight at any time in the period, each with its latest outcome.
    pub attempts: Vec<AttemptSummary>,
    /// Steering, edits, exemptions and refused commands.
    pub events: Vec<Event>,
}

fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

impl AttemptGrounds {
    pub fn window_text(&self) -> String {
        let Some(window) = &self.window else { return String::new() };
        match window.opened_at.zip(window.closes_at) {
            Some((opened_at, closes_at)) => format!("{} ({opened_at:.0} to {closes_at:.0})", window.name),
            None => window.name.clone(),
        }
    }

    pub fn approvals_text(&self) -> String {
        let approvals = self.approvals.iter().map(|WaveApproval { wave, note }| format!("{wave} {note}"));
        approvals.collect::<Vec<_>>().join("; ")
    }
}

impl AttemptSummary {
    pub fn hooks_text(&self) -> String {
        let hooks = self.hooks.iter().map(|hook| format!("{} {}: {}", hook.when, hook.name, hook.state));
        hooks.collect::<Vec<_>>().join("; ")
    }

    pub fn kind_text(&self) -> &'static str {
        if self.is_rollback { "rollback" } else { "upgrade" }
    }
}

/// Writes the given cells of one row, and leaves the others empty.
fn write_cells<W: io::Write>(writer: &mut CsvWriter<W>, cells: &[(&str, String)]) -> io::Result<()> {
    let cell = |column| cells.iter().find(|(name, _)| *name == column).map_or("", |(_, text)| text.as_str());
    writer.write_row(&CSV_HEADER.map(cell))
}

/// Writes the header, and a row for each warning.
pub fn write_csv_start<W: io::Write>(writer: &mut CsvWriter<W>, warnings: &[String]) -> io::Result<()> {
    writer.write_row(&CSV_HEADER)?;
    for warning in warnings {
        write_cells(writer, &[("record", "warning".into()), ("message", warning.clone())])?;
    }
    Ok(())
}

pub fn write_csv_attempt<W: io::Write>(writer: &mut CsvWriter<W>, attempt: &AttemptSummary) -> io::Result<()> {
    let mut cells = vec![
        ("record", "attempt".into()),
        ("at", format!("{:.0}", attempt.started_at)),
        ("completedAt", text(attempt.completed_at.map(|at| format!("{at:.0}")))),
        ("rollout", attempt.upgrade.rollout.to_string()),
        ("run", attempt.run.to_string()),
        ("cluster", attempt.upgrade.cluster.to_string()),
        ("target", attempt.upgrade.target.to_string()),
        ("kind", attempt.kind_text().into()),
        ("from", attempt.from.to_string()),
        ("to", attempt.to.to_string()),
        ("result", text(attempt.result)),
        ("reason", attempt.reason.clone()),
        ("message", attempt.message.clone()),
        ("hooks", attempt.hooks_text()),
        ("id", attempt.id.to_string()),
    ];
    if let Some(grounds) = &attempt.grounds {
        cells.extend([
            ("by", text(grounds.request.as_ref().map(|note| &note.by))),
            ("commit", text(grounds.commit.as_ref())),
            ("wave", text(grounds.wave.as_ref())),
            ("timing", grounds.timing.to_string()),
            ("window", grounds.window_text()),
            ("approvals", grounds.approvals_text()),
            ("exemption", text(grounds.exemption.as_ref())),
            ("waivers", grounds.waivers.join("; ")),
        ]);
    }
    write_cells(writer, &cells)
}

pub fn write_csv_event<W: io::Write>(writer: &mut CsvWriter<W>, event: &Event) -> io::Result<()> {
    let cells = [
        ("record", "event".into()),
        ("at", format!("{:.0}", event.at)),
        ("rollout", text(event.rollout.as_ref())),
        ("run", text(event.run)),
        ("cluster", text(event.cluster.as_ref())),
        ("target", text(event.target.as_ref())),
        ("kind", event.kind.clone()),
        ("reason", event.reason.clone()),
        ("message", event.message.clone()),
        ("by", text(event.by.as_ref())),
        ("commit", text(event.commit.as_ref())),
    ];
    write_cells(writer, &cells)
}
