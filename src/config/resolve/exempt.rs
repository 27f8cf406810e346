//! A rollout's `exempt`: what it lifts, and for which version.

use std::time::Duration;

use super::{Findings, Place, calendar::Calendar};
use crate::{
    config::file::{Exempt, RolloutEntry, calendar::Names},
    domain::types::{version::Version, wait::one_line},
    schema::diagnostic::suggest,
};

/// An exemption that applies, with `all` written out.
pub(super) struct Exemption {
    pub version: Version,
    pub windows: Vec<String>,
    /// It also opens the clusters that no window selects.
    pub has_all_windows: bool,
    pub freezes: Vec<String>,
    pub limits: Vec<String>,
    pub soak: Option<Duration>,
    /// For the status and the history.
    pub text: String,
}

/// Whether the rollout or one of its overrides has this version.
pub(super) fn has_version(entry: &RolloutEntry, wanted: &Version) -> bool {
    let of_overrides = entry.overrides.iter().flatten().filter_map(|it| it.version.as_ref());
    [&entry.version].into_iter().chain(of_overrides).any(|version| wanted.matches_build(&version.0))
}

pub(super) fn resolve(
    rollout: &Place<'_>,
    entry: &RolloutEntry,
    calendar: &Calendar,
    findings: &mut Findings,
) -> Option<Exemption> {
    let (place, exempt) = (rollout.at("exempt"), entry.exempt.as_ref()?);
    let Exempt { windows, freezes, limits, soak, version, reason } = exempt;
    let Some(version) = version else {
        let message = format!("it would pass on to every later release; add `version: {}`", entry.version.0);
        findings.refuse(&place, message);
        return None;
    };
    if !has_version(entry, &version.0) {
        findings.warn(&place, "this is for another version, and does not apply; take it out");
        return None;
    }
    let mut lifted = Vec::new();
    let mut written_out = |noun: &str, names: &Option<Names>, known: Vec<&str>| match names {
        None => Vec::new(),
        Some(Names::All) => {
            lifted.push(format!("all {noun}s"));
            known.into_iter().map(str::to_owned).collect()
        }
        Some(Names::Listed(names)) => {
            for name in names {
                lifted.push(format!("{noun} {name}"));
                if !known.contains(&name.as_str()) {
                    let message = format!("there is no {noun} {name:?}; {}", suggest(name, &known));
                    findings.refuse(&place.at(format_args!("{noun}s")), message);
                }
            }
            names.clone()
        }
    };
    let has_all_windows = matches!(windows, Some(Names::All));
    let windows = written_out("window", windows, calendar.windows.iter().map(|it| it.name.as_str()).collect());
    let freezes = written_out("freeze", freezes, calendar.freezes.iter().map(|it| it.name.as_str()).collect());
    let limits = written_out("limit", limits, calendar.limits.iter().map(|it| it.name.as_str()).collect());
    let soak = soak.map(|soak| soak.0);
    lifted.extend(soak.map(|soak| format!("soaks over {}", humantime::format_duration(soak))));
    if lifted.is_empty() || reason.trim().is_empty() {
        findings.refuse(&place, "give `windows`, `freezes`, `limits` or a shorter `soak`, and a `reason`");
    }
    let text = one_line(&format!("exempt from {}: {reason}", lifted.join(", ")));
    Some(Exemption { version: version.0.clone(), windows, has_all_windows, freezes, limits, soak, text })
}
