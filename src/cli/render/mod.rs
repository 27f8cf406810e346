//! Renders the status, the history and events as text.
//!
//! Clusters wrote some of that text, so every piece passes through `one_line`, which removes control characters.

mod history;
mod inventory;
mod on_call;
mod report;
mod rollout;
mod status;
#[cfg(test)]
mod tests;
mod why;

use comfy_table::Table;
use jiff::Timestamp;

pub use self::{
    history::{event, history},
    inventory::inventory,
    on_call::changes,
    report::report,
    rollout::{heading, qualified_phase, totals, upgrade_path, upgrades_in_order, warnings, waves},
    status::{status, summary},
    why::why,
};
use crate::domain::types::wait::one_line;

/// A number with its noun, such as `1 cluster` or `3 clusters`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn format_time(at: Timestamp) -> String {
    format!("{at:.0}")
}

fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn join_nonempty<const N: usize>(parts: [&str; N], separator: &str) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).map(one_line).collect::<Vec<_>>().join(separator)
}

/// A table without borders.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| one_line(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
