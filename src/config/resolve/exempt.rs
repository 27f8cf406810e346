//! Resolves a rollout's `exempt`: the guards that it lifts, and the version that it applies to.

use std::time::Duration;

use super::{
    calendar::ResolvedCalendar,
    diagnostics::{DiagnosticCollector, FieldPath},
    follow::RolloutVersions,
};
use crate::{
    config::file::{
        calendar::NamesOrAll,
        rollout::{Exempt, RolloutEntry},
    },
    domain::types::{version::Version, wait::one_line},
    schema::diagnostic::suggest,
};

/// An exemption for one of the rollout's current versions, with `all` expanded into names.
pub(super) struct Exemption {
    pub version: Version,
    pub windows: Vec<String>,
    /// `windows: all` also lets upgrades start in the clusters that no window selects.
    pub has_all_windows: bool,
    pub freezes: Vec<String>,
    pub limits: Vec<String>,
    pub soak: Option<Duration>,
    /// The line that the status and the history show.
    pub description: String,
}

/// Returns `None` if the rollout has no exemption that applies.
pub(super) fn resolve(
    rollout: &FieldPath<'_>,
    entry: &RolloutEntry,
    versions: &RolloutVersions,
    calendar: &ResolvedCalendar,
    diagnostics: &mut DiagnosticCollector,
) -> Option<Exemption> {
    let Exempt { windows, freezes, limits, soak, version, reason } = entry.exempt.as_ref()?;
    let field = rollout.child("exempt");
    let Some(version) = version else {
        let example = versions.own.for_validation();
        let message = format!("the exemption would apply to every later release; add `version: {example}`");
        diagnostics.error(&field, message);
        return None;
    };
    // With `follow`, the version may yet be chosen, so the exemption is validated now.
    let applies = versions.has(&version.0);
    if !applies && versions.follows.is_empty() {
        diagnostics.warn(&field, "the exemption is for another version, and does not apply; remove it");
        return None;
    }
    // The lifted guards, worded for the description.
    let mut lifted = Vec::new();
    let mut expand = |kind: &str, names: &Option<NamesOrAll>, known: Vec<&str>| match names {
        None => Vec::new(),
        Some(NamesOrAll::All) => {
            lifted.push(format!("all {kind}s"));
            known.into_iter().map(str::to_owned).collect()
        }
        Some(NamesOrAll::Listed(names)) => {
            for name in names {
                lifted.push(format!("{kind} {name}"));
                if !known.contains(&name.as_str()) {
                    let message = format!("there is no {kind} {name:?}; {}", suggest(name, &known));
                    diagnostics.error(&field.child(format_args!("{kind}s")), message);
                }
            }
            names.clone()
        }
    };
    let has_all_windows = matches!(windows, Some(NamesOrAll::All));
    let windows = expand("window", windows, calendar.windows.iter().map(|window| window.name.as_str()).collect());
    let freezes = expand("freeze", freezes, calendar.freezes.iter().map(|freeze| freeze.name.as_str()).collect());
    let limits = expand("limit", limits, calendar.limits.iter().map(|limit| limit.name.as_str()).collect());
    let soak = soak.map(|soak| soak.0);
    if let Some(soak) = soak {
        lifted.push(format!("soaks over {}", humantime::format_duration(soak)));
    }
    if lifted.is_empty() || reason.trim().is_empty() {
        let message = "an exemption needs a `reason`, and one of `windows`, `freezes`, `limits` or a shorter `soak`";
        diagnostics.error(&field, message);
    }
    let description = one_line(&format!("exempt from {}: {reason}", lifted.join(", ")));
    applies.then(|| Exemption {
        version: version.0.clone(),
        windows,
        has_all_windows,
        freezes,
        limits,
        soak,
        description,
    })
}
