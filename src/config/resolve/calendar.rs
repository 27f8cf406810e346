//! Resolves the fleet's windows, freezes and limits, and builds the schedule of each cluster in a rollout.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::{
    Timestamp,
    civil::{Time, Weekday},
    tz::TimeZone,
};

use super::{
    FleetDocument,
    diagnostics::{DiagnosticCollector, FieldPath, UniqueNames},
    empty_guards::EmptyGuardCheck,
    entries,
    exempt::Exemption,
    parse_selector, reject_empty_list, rollout_names, validate_max_concurrent, validate_rollout_names,
};
use crate::{
    config::{
        file::calendar::{END_OF_DAY, FreezeTime, ScopeEntry, WindowEntry},
        fleet::Cluster,
    },
    domain::{
        schedule::{
            Freeze, Schedule,
            window::{Recurrence, Span, Window, resolve_local_time},
        },
        spec::fleet::{GuardScope, Limit},
        types::names::RolloutName,
    },
    schema::{scalars::Parsed, text::FieldError},
};

/// The fleet's windows, freezes and limits, each in the order of the files.
pub(super) struct ResolvedCalendar {
    pub windows: Vec<Arc<Window>>,
    pub freezes: Vec<Arc<Freeze>>,
    pub limits: Vec<Limit>,
}

pub(super) fn resolve<'a>(
    documents: &'a [FleetDocument<'a>],
    empty_guards: &'a EmptyGuardCheck<'a>,
    diagnostics: &'a mut DiagnosticCollector,
) -> ResolvedCalendar {
    let mut resolver = CalendarResolver { documents, empty_guards, rollouts: rollout_names(documents), diagnostics };
    ResolvedCalendar { windows: resolver.windows(), freezes: resolver.freezes(), limits: resolver.limits() }
}

struct CalendarResolver<'a> {
    documents: &'a [FleetDocument<'a>],
    empty_guards: &'a EmptyGuardCheck<'a>,
    rollouts: Vec<&'a str>,
    diagnostics: &'a mut DiagnosticCollector,
}

impl CalendarResolver<'_> {
    fn windows(&mut self) -> Vec<Arc<Window>> {
        let mut windows = Vec::new();
        let mut names = UniqueNames::new("window");
        for (field, entry) in entries(self.documents, "windows", |file| file.windows.as_deref().unwrap_or_default()) {
            names.insert(&entry.name, &field, self.diagnostics);
            let scope = self.scope(&field, &entry.scope());
            let has_clusters = self.empty_guards.clusters.iter().any(|cluster| scope.selector.matches(&cluster.labels));
            if !has_clusters && !self.empty_guards.is_discovery_pending {
                self.diagnostics.warn(&field.child("selector"), "this window selects no cluster");
            }
            match recurrence(entry) {
                Ok(recurrence) => windows.push(Arc::new(Window {
                    name: entry.name.clone(),
                    scope,
                    recurrence,
                    zone: zone_or_utc(&entry.timezone),
                    min_remaining: entry.min_remaining.map_or(Duration::ZERO, |Parsed(duration)| duration),
                })),
                Err(error) => self.diagnostics.error(&field.child(error.key.unwrap_or_default()), error.message),
            }
        }
        for document in self.documents {
            if windows.is_empty() && document.content.windows.as_ref().is_some_and(Vec::is_empty) {
                let field = FieldPath { document, path: "windows".into() };
                self.diagnostics.warn(&field, "with no windows, upgrades may start at any time");
            }
        }
        windows
    }

    fn freezes(&mut self) -> Vec<Arc<Freeze>> {
        let mut freezes = Vec::new();
        let mut names = UniqueNames::new("freeze");
        for (field, entry) in entries(self.documents, "freezes", |file| file.freezes.as_deref().unwrap_or_default()) {
            names.insert(&entry.name, &field, self.diagnostics);
            let scope = self.scope(&field, &entry.scope());
            let zone = zone_or_utc(&entry.timezone);
            match (freeze_start(entry.from.0, &zone), freeze_end(entry.to.0, &zone)) {
                (Some(start), Some(end)) if start < end => {
                    if end > Timestamp::now() && !entry.allow_empty {
                        self.empty_guards.check_selector(&field, "freeze", &scope.selector, self.diagnostics);
                    }
                    freezes.push(Arc::new(Freeze { name: entry.name.clone(), scope, span: Span { start, end } }));
                }
                _ => {
                    self.diagnostics.error(&field.child("to"), "the freeze has to end after it begins; check the year")
                }
            }
        }
        freezes
    }

    fn limits(&mut self) -> Vec<Limit> {
        let mut limits = Vec::new();
        let mut names = UniqueNames::new("limit");
        for (field, entry) in entries(self.documents, "limits", |file| file.limits.as_deref().unwrap_or_default()) {
            let scope = self.scope(&field, &entry.scope());
            if let Some(label) = &entry.per
                && !self.empty_guards.clusters.iter().any(|cluster| cluster.labels.contains_key(label))
            {
                let message = format!("no cluster has the label {label:?}, so all clusters share one limit");
                self.diagnostics.warn(&field.child("per"), message);
            }
            validate_max_concurrent(&field, Some(entry.max_concurrent), self.diagnostics);
            if !entry.allow_empty {
                self.empty_guards.check_selector(&field, "limit", &scope.selector, self.diagnostics);
            }
            if let Some(name) = &entry.name {
                names.insert(name, &field, self.diagnostics);
            }
            limits.push(Limit {
                name: entry.name.clone().or(entry.per.clone()).unwrap_or("fleet".into()),
                exempt: Default::default(),
                scope,
                per: entry.per.clone(),
                max_concurrent: entry.max_concurrent.0,
            });
        }
        limits
    }

    fn scope(&mut self, field: &FieldPath<'_>, entry: &ScopeEntry<'_>) -> GuardScope {
        let selector = parse_selector(field, entry.selector, self.diagnostics);
        reject_empty_list(field, "rollouts", entry.rollouts, self.diagnostics);
        reject_empty_list(field, "streams", entry.streams, self.diagnostics);
        let rollouts = entry.rollouts.unwrap_or_default();
        // A freeze with a misspelled rollout would have no effect.
        validate_rollout_names(&field.child("rollouts"), rollouts, &self.rollouts, self.diagnostics);
        GuardScope {
            selector,
            rollouts: rollouts.iter().map(|name| name.as_str().into()).collect(),
            streams: entry.streams.unwrap_or_default().iter().map(|Parsed(stream)| *stream).collect(),
        }
    }
}

fn zone_or_utc(written: &Option<Parsed<TimeZone>>) -> TimeZone {
    written.as_ref().map_or(TimeZone::UTC, |Parsed(zone)| zone.clone())
}

fn freeze_start(written: FreezeTime, zone: &TimeZone) -> Option<Timestamp> {
    match written {
        FreezeTime::Exact(timestamp) => Some(timestamp),
        FreezeTime::Local(time) => resolve_local_time(zone, time),
        FreezeTime::Day(day) => resolve_local_time(zone, day.to_datetime(Time::midnight())),
    }
}

/// A date without a time includes that day, so the freeze ends when the next day starts.
fn freeze_end(written: FreezeTime, zone: &TimeZone) -> Option<Timestamp> {
    match written {
        FreezeTime::Day(day) => freeze_start(FreezeTime::Day(day.tomorrow().ok()?), zone),
        FreezeTime::Exact(_) | FreezeTime::Local(_) => freeze_start(written, zone),
    }
}

fn recurrence(entry: &WindowEntry) -> Result<Recurrence, FieldError> {
    let is_always = entry.always == Some(true);
    let is_weekly = entry.days.is_some() || entry.from.is_some() || entry.to.is_some();
    let is_cron = entry.cron.is_some() || entry.duration.is_some();
    match (is_always, is_weekly, is_cron) {
        (true, false, false) => Ok(Recurrence::Always),
        (false, true, false) => weekly_recurrence(entry),
        (false, false, true) => match (&entry.cron, entry.duration) {
            (Some(Parsed(cron)), Some(Parsed(duration))) if !duration.is_zero() => {
                Ok(Recurrence::Cron { cron: Box::new(cron.clone()), duration })
            }
            _ => Err(FieldError::at("cron", "give both `cron`, for when the window opens, and a `duration` above 0")),
        },
        _ => Err(FieldError::at(
            "name",
            "a window needs exactly one of: `always: true`; `from`, `to` and optional `days`; `cron` and `duration`",
        )),
    }
}

fn weekly_recurrence(entry: &WindowEntry) -> Result<Recurrence, FieldError> {
    const WHOLE_DAYS: &str = "for whole days, write \"00:00\" and \"24:00\"";
    let (from, to) = match (entry.from, entry.to) {
        (Some(Parsed(END_OF_DAY)), _) => {
            let message = "a window cannot open at \"24:00\"; write \"00:00\", and list the days that begin then";
            return Err(FieldError::at("from", message));
        }
        (Some(Parsed(from)), Some(Parsed(END_OF_DAY))) => (from, Time::midnight()),
        (Some(Parsed(from)), Some(Parsed(to))) if from != to || from == Time::midnight() => (from, to),
        (Some(_), Some(_)) => return Err(FieldError::at("to", format!("`to` is the same as `from`; {WHOLE_DAYS}"))),
        _ => return Err(FieldError::at("from", format!("give both `from` and `to`; {WHOLE_DAYS}"))),
    };
    let days: Vec<_> = match &entry.days {
        Some(days) => days.iter().map(|Parsed(day)| *day).collect(),
        None => Weekday::Monday.cycle_forward().take(7).collect(),
    };
    if days.is_empty() {
        let message = "`days` is empty, so the window would never open; add days, or remove the key to mean all";
        return Err(FieldError::at("days", message));
    }
    Ok(Recurrence::Weekly { days, from, to })
}

impl ResolvedCalendar {
    /// Builds the schedules of a rollout's clusters, without the windows and freezes that their exemption lifts.
    ///
    /// Each cluster comes with the sync delay of its driver.
    /// Most clusters share a schedule, so this returns the distinct schedules, and each cluster's index into them.
    pub fn schedules<'a>(
        &self,
        rollout: &RolloutName,
        clusters: impl Iterator<Item = (&'a Cluster, Option<&'a Exemption>, Duration)>,
    ) -> (Vec<Arc<Schedule>>, Vec<usize>) {
        let mut schedules = Vec::new();
        let mut indexes = Vec::new();
        let mut index_by_guards = HashMap::new();
        for (cluster, exemption, sync_delay) in clusters {
            let is_lifted =
                |freeze: &Freeze| exemption.is_some_and(|exemption| exemption.freezes.contains(&freeze.name));
            let windows = self.windows.iter().filter(|window| window.scope.selects(rollout, &cluster.labels));
            let freezes = self
                .freezes
                .iter()
                .filter(|freeze| freeze.scope.selects(rollout, &cluster.labels) && !is_lifted(freeze));
            let guards = (
                windows.clone().map(Arc::as_ptr).collect::<Vec<_>>(),
                freezes.clone().map(Arc::as_ptr).collect::<Vec<_>>(),
                exemption.is_some(),
                sync_delay,
            );
            let index = *index_by_guards.entry(guards).or_insert_with(|| {
                let is_always_open =
                    self.windows.is_empty() || exemption.is_some_and(|exemption| exemption.has_all_windows);
                let windows = if is_always_open {
                    None
                } else {
                    Some(windows.map(|window| open_if_exempt(window, exemption)).collect())
                };
                schedules.push(Arc::new(Schedule { windows, freezes: freezes.cloned().collect(), sync_delay }));
                schedules.len() - 1
            });
            indexes.push(index);
        }
        (schedules, indexes)
    }
}

fn open_if_exempt(window: &Arc<Window>, exemption: Option<&Exemption>) -> Arc<Window> {
    if exemption.is_some_and(|exemption| exemption.windows.contains(&window.name)) {
        Arc::new(Window { recurrence: Recurrence::Always, ..Window::clone(window) })
    } else {
        window.clone()
    }
}
