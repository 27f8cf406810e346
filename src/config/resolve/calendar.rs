//! The fleet's windows, freezes and limits, and which of them bind each member of a rollout.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::{
    Timestamp,
    civil::{Time, Weekday},
    tz::TimeZone,
};

use super::{Document, Findings, Place, Unique, empty::EmptyGuards, entries, exempt::Exemption, selector};
use crate::{
    config::{
        file::calendar::{END_OF_DAY, Moment, ScopeEntry, WindowEntry},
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
    schema::{diagnostic::suggest, scalars::Parsed},
};

pub(super) struct Calendar {
    pub windows: Vec<Arc<Window>>,
    pub freezes: Vec<Arc<Freeze>>,
    pub limits: Vec<Limit>,
}

struct Resolver<'a> {
    rollouts: Vec<&'a str>,
    findings: &'a mut Findings,
}

pub(super) fn resolve(documents: &[Document<'_>], empty: &EmptyGuards<'_>, findings: &mut Findings) -> Calendar {
    let clusters = empty.clusters;
    let rollouts =
        entries(documents, "rollouts", |file| &file.rollouts).map(|(_, entry)| entry.name.as_str()).collect();
    let mut resolver = Resolver { rollouts, findings };
    let (mut windows, mut names) = (Vec::new(), Unique::new("window"));
    for (place, entry) in entries(documents, "windows", |file| file.windows.as_deref().unwrap_or_default()) {
        names.claim(&entry.name, &place, resolver.findings);
        let scope = resolver.scope(&place, &entry.scope());
        if !empty.is_undiscovered && clusters.iter().all(|cluster| !scope.selector.matches(&cluster.labels)) {
            resolver.findings.warn(&place.at("selector"), "this selects no cluster");
        }
        let pattern = pattern(entry).map_err(|(key, message)| resolver.findings.refuse(&place.at(key), message));
        let min_remaining = entry.min_remaining.map_or(Duration::ZERO, |Parsed(it)| it);
        let window = |pattern| Window {
            name: entry.name.clone(),
            scope,
            recurrence: pattern,
            zone: zone(&entry.timezone),
            min_remaining,
        };
        windows.extend(pattern.ok().map(window).map(Arc::new));
    }
    for document in documents
        .iter()
        .filter(|document| windows.is_empty() && document.content.windows.as_ref().is_some_and(Vec::is_empty))
    {
        resolver
            .findings
            .warn(&Place { document, key: "windows".into() }, "with no windows, upgrades may start at any time");
    }
    let (mut freezes, mut names) = (Vec::new(), Unique::new("freeze"));
    for (place, entry) in entries(documents, "freezes", |file| file.freezes.as_deref().unwrap_or_default()) {
        names.claim(&entry.name, &place, resolver.findings);
        let (scope, zone) = (resolver.scope(&place, &entry.scope()), zone(&entry.timezone));
        match instant(entry.from.0, &zone, false)
            .zip(instant(entry.to.0, &zone, true))
            .filter(|(start, end)| start < end)
        {
            Some((start, end)) => {
                if end > Timestamp::now() && !entry.allow_empty {
                    empty.check_selector(&place, "freeze", &scope.selector, resolver.findings);
                }
                freezes.push(Arc::new(Freeze { name: entry.name.clone(), scope, span: Span { start, end } }))
            }
            None => resolver.findings.refuse(&place.at("to"), "the freeze has to end after it begins; check the year"),
        }
    }
    let (mut limits, mut names) = (Vec::new(), Unique::new("limit"));
    for (place, entry) in entries(documents, "limits", |file| file.limits.as_deref().unwrap_or_default()) {
        let scope = resolver.scope(&place, &entry.scope());
        if let Some(key) = entry.per.as_ref().filter(|key| clusters.iter().all(|it| !it.labels.contains_key(*key))) {
            resolver
                .findings
                .warn(&place.at("per"), format!("no cluster has the label {key:?}, so all share one limit"));
        }
        super::require_a_slot(&place, Some(entry.max_concurrent), resolver.findings);
        if !entry.allow_empty {
            empty.check_selector(&place, "limit", &scope.selector, resolver.findings);
        }
        if let Some(name) = &entry.name {
            names.claim(name, &place, resolver.findings);
        }
        let name = entry.name.clone().or(entry.per.clone()).unwrap_or("fleet".into());
        limits.push(Limit {
            name,
            exempt: Default::default(),
            scope,
            per: entry.per.clone(),
            max_concurrent: entry.max_concurrent.0,
        });
    }
    Calendar { windows, freezes, limits }
}

impl Resolver<'_> {
    fn scope(&mut self, place: &Place<'_>, entry: &ScopeEntry<'_>) -> GuardScope {
        let selector = selector(place, entry.selector, self.findings);
        for (key, length) in [("rollouts", entry.rollouts.map(<[_]>::len)), ("streams", entry.streams.map(<[_]>::len))]
        {
            if length == Some(0) {
                self.findings.refuse(&place.at(key), "this list is empty; fill it, or take the key out to mean all");
            }
        }
        let rollouts = entry.rollouts.unwrap_or_default();
        // A freeze with a misspelt rollout would hold nothing.
        for name in rollouts.iter().filter(|name| !self.rollouts.contains(&name.as_str())) {
            self.findings.refuse(
                &place.at("rollouts"),
                format!("there is no rollout {name:?}; {}", suggest(name, &self.rollouts)),
            );
        }
        GuardScope {
            selector,
            rollouts: rollouts.iter().map(|name| name.as_str().into()).collect(),
            streams: entry.streams.unwrap_or_default().iter().map(|Parsed(stream)| *stream).collect(),
        }
    }
}

fn zone(written: &Option<Parsed<TimeZone>>) -> TimeZone {
    written.as_ref().map_or(TimeZone::UTC, |Parsed(zone)| zone.clone())
}

fn instant(written: Moment, zone: &TimeZone, is_end: bool) -> Option<Timestamp> {
    match written {
        Moment::Exact(at) => Some(at),
        Moment::Local(time) => resolve_local_time(zone, time),
        Moment::Day(day) => {
            resolve_local_time(zone, if is_end { day.tomorrow().ok()? } else { day }.to_datetime(Time::midnight()))
        }
    }
}

fn pattern(entry: &WindowEntry) -> Result<Recurrence, (&'static str, &'static str)> {
    let WindowEntry { always, days, from, to, cron, duration, .. } = entry;
    let is_weekly = days.is_some() || from.is_some() || to.is_some();
    match (*always == Some(true), is_weekly, cron.is_some() || duration.is_some()) {
        (true, false, false) => Ok(Recurrence::Always),
        (false, true, false) => {
            let (from, to) = match (from, to) {
                (Some(Parsed(END_OF_DAY)), _) => {
                    return Err(("from", "write \"00:00\", and list the days that begin then"));
                }
                (Some(Parsed(from)), Some(Parsed(END_OF_DAY))) => (*from, Time::midnight()),
                (Some(Parsed(from)), Some(Parsed(to))) if from != to || *from == Time::midnight() => (*from, *to),
                (Some(_), Some(_)) => {
                    return Err(("to", "it is the same as `from`; for whole days write \"00:00\" and \"24:00\""));
                }
                _ => return Err(("from", "give both `from` and `to`; for whole days, \"00:00\" and \"24:00\"")),
            };
            let days: Vec<_> = match days {
                Some(days) => days.iter().map(|Parsed(day)| *day).collect(),
                None => Weekday::Monday.cycle_forward().take(7).collect(),
            };
            if days.is_empty() {
                Err(("days", "it would never open; list days, or take the key out"))
            } else {
                Ok(Recurrence::Weekly { days, from, to })
            }
        }
        (false, false, true) => match (cron, duration.filter(|Parsed(duration)| !duration.is_zero())) {
            (Some(Parsed(cron)), Some(Parsed(duration))) => {
                Ok(Recurrence::Cron { cron: Box::new(cron.clone()), duration })
            }
            _ => Err(("cron", "give both `cron`, for when it opens, and a `duration` above 0")),
        },
        _ => Err((
            "name",
            "a window has one of: `always: true`; `from` and `to`, perhaps with `days`; `cron` and `duration`",
        )),
    }
}

impl Calendar {
    /// The distinct hours of these clusters, each with its exemption, and each cluster's index into them.
    pub fn hours<'a>(
        &self,
        rollout: &RolloutName,
        clusters: impl Iterator<Item = (&'a Cluster, Option<&'a Exemption>)>,
    ) -> (Vec<Arc<Schedule>>, Vec<usize>) {
        let (mut all, mut known) = (Vec::new(), HashMap::new());
        let indexes = clusters.map(|(cluster, exemption)| {
            let windows = || self.windows.iter().filter(|it| it.scope.selects(rollout, &cluster.labels));
            let is_lifted = |freeze: &Freeze| exemption.is_some_and(|it| it.freezes.contains(&freeze.name));
            let freezes =
                || self.freezes.iter().filter(|it| it.scope.selects(rollout, &cluster.labels) && !is_lifted(it));
            let lift = |window: &Arc<Window>| match exemption.is_some_and(|it| it.windows.contains(&window.name)) {
                true => Arc::new(Window { recurrence: Recurrence::Always, ..Window::clone(window) }),
                false => window.clone(),
            };
            let key = (
                windows().map(Arc::as_ptr).collect::<Vec<_>>(),
                freezes().map(Arc::as_ptr).collect::<Vec<_>>(),
                exemption.is_some(),
            );
            *known.entry(key).or_insert_with(|| {
                let is_open = self.windows.is_empty() || exemption.is_some_and(|it| it.has_all_windows);
                let windows = (!is_open).then(|| windows().map(lift).collect());
                all.push(Arc::new(Schedule { windows, freezes: freezes().cloned().collect() }));
                all.len() - 1
            })
        });
        let indexes = indexes.collect();
        (all, indexes)
    }
}
