//! The fleet's rollouts, with their defaults and their members.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use serde_json::json;

use super::{
    Document, Findings, Place, Unique,
    calendar::Calendar,
    checks::Components,
    empty::EmptyGuards,
    entries,
    exempt::{self, Exemption},
    methods::{Resolver, waivers},
    require_a_slot, selector,
};
use crate::{
    config::{
        file::{Rollback, RolloutEntry},
        fleet::{Cluster, Rollout, UpgradeMethod, upgrade_id},
        job::{render_check, render_driver},
    },
    domain::{
        spec::rollout::{
            AttemptPolicy, DEFAULT_DEFER_AFTER, DEFAULT_FAILURE_LIMIT, DEFAULT_RESTART_TOLERANCE, DEFAULT_WAVE_NAME,
            Member, RolloutSpec, WaveSpec,
        },
        types::{
            int_or_percent::IntOrPercent,
            names::{ClusterName, Labels, TargetName, short_hash, short_list},
            selector::Selector,
            wait::Wait,
        },
    },
    schema::{diagnostic::suggest, scalars::Parsed},
};

const STABLE_FOR: Duration = Duration::from_secs(30);
/// The kubelet tries a pull or a start again after 10 s, so this sees it fail twice.
const FAULTY_FOR: Duration = Duration::from_secs(20);

fn or<T>(value: Option<Parsed<T>>, default: T) -> T {
    value.map_or(default, |Parsed(value)| value)
}

/// In the order in which they get slots.
pub(super) fn resolve(
    documents: &[Document<'_>],
    empty: &EmptyGuards<'_>,
    unlisted: &[(Labels, Wait)],
    calendar: &mut Calendar,
    findings: &mut Findings,
) -> Vec<Arc<Rollout>> {
    let clusters = empty.clusters;
    let all: Vec<_> = entries(documents, "rollouts", |file| &file.rollouts).collect();
    let (mut names, mut components, mut targets) = (Unique::new("rollout"), Components::default(), HashMap::new());
    let mut rollouts = Vec::new();
    for (place, entry) in &all {
        names.claim(&entry.name, place, findings);
        check_order(place, entry, &all, findings);
        let own = selector(place, entry.selector.as_ref(), findings);
        let selected: Vec<_> = clusters.iter().filter(|cluster| own.matches(&cluster.labels)).collect();
        let (waves, selectors): (Vec<_>, Vec<_>) = waves(place, entry, findings).into_iter().unzip();
        let mut rules = rules(place, entry, waves, findings);
        rules.pending_discovery =
            unlisted.iter().find(|(labels, _)| own.may_match(labels)).map(|(_, wait)| wait.clone());
        for (index, _) in entry.waves.iter().flatten().enumerate().filter(|(_, wave)| !wave.allow_empty) {
            empty.check_wave(&place.at(format_args!("waves[{index}]")), &selectors[..=index], &selected, findings);
        }
        let exemption = exempt::resolve(place, entry, calendar, findings);
        let indexes = apply_calendar(&mut rules, entry, exemption.as_ref(), &selected, calendar);
        let mut resolver = Resolver { place, entry, clusters, components: &mut components, findings };
        let (rules, own, overrides) = resolver.methods(rules, &selected);
        let waivers = waivers(place, entry, &selected, findings);
        let mut rollout = Rollout { spec: rules, default_method: own, overrides, waivers, members: [].into() };
        let members = selected.iter().zip(indexes).map(|(cluster, hours)| {
            let UpgradeMethod { spec: rules, driver, .. } = rollout.method(cluster);
            Member {
                id: upgrade_id(rules, driver, cluster),
                wave: selectors.iter().position(|selector| selector.matches(&cluster.labels)),
                schedule: hours,
                variant: rollout.spec.variants.iter().position(|it| Arc::ptr_eq(it, rules)).unwrap_or(0),
            }
        });
        rollout.members = members.collect();
        if findings.problems.is_empty() {
            warn_of_slips(place, &rollout, &selected, findings);
            warn_of_rivals(place, &rollout, &mut targets, findings);
        }
        rollouts.push((entry.priority.unwrap_or(0), Arc::new(rollout)));
    }
    rollouts.sort_by_key(|(priority, _)| std::cmp::Reverse(*priority));
    rollouts.into_iter().map(|(_, rollout)| rollout).collect()
}

/// Gives the rules their hours, less what the exemption lifts, and returns each cluster's index into those.
fn apply_calendar(
    rules: &mut RolloutSpec,
    entry: &RolloutEntry,
    exemption: Option<&Exemption>,
    selected: &[&Arc<Cluster>],
    calendar: &mut Calendar,
) -> Vec<usize> {
    let overrides = entry.overrides.iter().flatten();
    let overrides: Vec<_> = overrides.filter_map(|it| Some((it.selector.selector().ok()?, &it.version))).collect();
    // An override may have gone on to a version that the exemption is not for.
    let exemption_of = |cluster: &Cluster| {
        let own = overrides.iter().find(|(selector, _)| selector.matches(&cluster.labels));
        let version = own.and_then(|(_, version)| version.as_ref()).unwrap_or(&entry.version);
        exemption.filter(|it| it.version.matches_build(&version.0))
    };
    let clusters = selected.iter().map(|cluster| (cluster.as_ref(), exemption_of(cluster)));
    let (hours, indexes) = calendar.hours(&rules.name, clusters);
    rules.schedules = hours;
    let Some(exemption) = exemption else { return indexes };
    rules.exempt = Some(exemption.text.clone());
    let exempt: Vec<_> = selected.iter().filter(|cluster| exemption_of(cluster).is_some()).collect();
    for limit in calendar.limits.iter_mut().filter(|limit| exemption.limits.contains(&limit.name)) {
        limit.exempt.extend(exempt.iter().map(|cluster| (rules.name.clone(), cluster.name.clone())));
    }
    // A wave soaks as one, so all of the rollout's versions have to be exempt.
    if let Some(soak) = exemption.soak.filter(|_| exempt.len() == selected.len()) {
        for wave in &mut rules.waves {
            wave.soak = wave.soak.min(soak);
        }
    }
    indexes
}

fn waves(place: &Place<'_>, entry: &RolloutEntry, findings: &mut Findings) -> Vec<(WaveSpec, Selector)> {
    require_a_slot(place, entry.max_concurrent, findings);
    let usual = WaveSpec {
        name: DEFAULT_WAVE_NAME.into(),
        max_concurrent: or(entry.max_concurrent, IntOrPercent::Count(1)),
        max_failures: or(entry.max_failures, IntOrPercent::Count(0)),
        max_deferred: or(entry.max_deferred, IntOrPercent::Count(0)),
        approval: false,
        soak: Duration::ZERO,
    };
    let Some(waves) = entry.waves.as_ref().filter(|waves| !waves.is_empty()) else {
        return vec![(usual, Selector::default())];
    };
    let mut names = Unique::new("wave");
    let waves = waves.iter().enumerate().map(|(index, wave)| {
        let place = place.at(format_args!("waves[{index}]"));
        names.claim(&wave.name, &place, findings);
        require_a_slot(&place, wave.max_concurrent, findings);
        let resolved = WaveSpec {
            name: wave.name.as_str().into(),
            max_concurrent: or(wave.max_concurrent, usual.max_concurrent),
            max_failures: or(wave.max_failures, usual.max_failures),
            max_deferred: or(wave.max_deferred, usual.max_deferred),
            approval: wave.approval.unwrap_or(false),
            soak: or(wave.soak, Duration::ZERO),
        };
        (resolved, selector(&place, wave.selector.as_ref(), findings))
    });
    waves.collect()
}

fn rules(place: &Place<'_>, entry: &RolloutEntry, waves: Vec<WaveSpec>, findings: &mut Findings) -> RolloutSpec {
    let deadlines = [
        ("progressDeadline", entry.progress_deadline),
        ("startWithin", entry.start_within),
        ("failAfter", entry.fail_after),
    ];
    for (key, duration) in deadlines {
        if duration == Some(Parsed(Duration::ZERO)) {
            findings.refuse(&place.at(key), "0 would fail every upgrade; give a longer time, or take the key out");
        }
    }
    RolloutSpec {
        name: entry.name.as_str().into(),
        version: entry.version.0.clone(),
        via: entry.via.iter().flatten().map(|Parsed(stop)| stop.clone()).collect(),
        from: entry.from.clone().map(|Parsed(from)| from),
        after: entry.after.iter().flatten().map(|name| name.as_str().into()).collect(),
        upgrade_at: entry.upgrade_at.map(|Parsed(at)| at),
        start_within: entry.start_within.map(|Parsed(within)| within),
        paused: entry.paused.unwrap_or(false),
        allow_downgrade: entry.allow_downgrade.unwrap_or(false),
        defer_after: or(entry.defer_after, DEFAULT_DEFER_AFTER),
        failure_limit: entry.failure_limit.unwrap_or(DEFAULT_FAILURE_LIMIT),
        policy: AttemptPolicy {
            driver: <&str>::from(&entry.driver).to_owned(),
            nature: entry.driver.driver().capabilities(),
            progress_deadline: or(entry.progress_deadline, entry.driver.driver().default_deadline()),
            stable_for: or(entry.stable_for, STABLE_FOR),
            faulty_for: or(entry.faulty_for, FAULTY_FOR),
            auto_rollback: entry.rollback == Some(Rollback::Auto),
            fail_after: entry.fail_after.map(|Parsed(after)| after),
            restart_tolerance: or(entry.restart_tolerance, DEFAULT_RESTART_TOLERANCE),
        },
        settings_hash: short_hash(&entry.driver.identity().to_string()),
        all_settings_hash: Some(short_hash(&json!(entry.driver).to_string())),
        run_key: entry.driver.driver().run_key(),
        has_target_selector: entry.driver.selector().is_some(),
        waves,
        schedules: Vec::new(),
        exempt: None,
        pending_discovery: None,
        variants: Vec::new(),
    }
}

fn check_order(place: &Place<'_>, entry: &RolloutEntry, all: &[(Place<'_>, &RolloutEntry)], findings: &mut Findings) {
    let known: Vec<_> = all.iter().map(|(_, entry)| entry.name.as_str()).collect();
    let mut earlier: Vec<_> = entry.after.iter().flatten().collect();
    for name in earlier.iter().filter(|name| !known.contains(&name.as_str())) {
        findings.refuse(&place.at("after"), format!("there is no rollout {name:?}; {}", suggest(name, &known)));
    }
    let mut seen = HashSet::new();
    while let Some(name) = earlier.pop() {
        if seen.insert(name) {
            earlier.extend(
                all.iter().filter(|(_, other)| other.name == *name).flat_map(|(_, other)| other.after.iter().flatten()),
            );
        }
    }
    if seen.contains(&entry.name) {
        findings
            .refuse(&place.at("after"), format!("rollout {} would come after itself; break the circle", entry.name));
    }
}

fn warn_of_slips(place: &Place<'_>, rollout: &Rollout, selected: &[&Arc<Cluster>], findings: &mut Findings) {
    let Rollout { spec: rules, members, .. } = rollout;
    if rules.pending_discovery.is_some() {
        return;
    }
    if selected.is_empty() {
        return findings.warn(&place.at("selector"), "this selects no cluster");
    }
    for index in 0..rollout.overrides.len() {
        let first_wave = members.iter().filter(|member| member.variant == index).map(|member| member.wave).min();
        let slip = match first_wave {
            None => "no cluster takes this override",
            Some(Some(1..)) => "no cluster of the first wave takes this override, so no canary tries it",
            Some(_) => continue,
        };
        findings.warn(&place.at(format_args!("overrides[{index}]")), slip);
    }
    let has_no_window = |member: &Member| rules.schedules[member.schedule].windows.as_ref().is_some_and(Vec::is_empty);
    for (lack, lacks) in
        [("wave", (&|member: &Member| member.wave.is_none()) as &dyn Fn(&Member) -> bool), ("window", &has_no_window)]
    {
        let clusters: Vec<_> = members.iter().filter(|member| lacks(member)).map(|member| &member.id.cluster).collect();
        if !clusters.is_empty() {
            findings.warn(
                place,
                format!("these clusters are in no {lack}, and will never start: {}", short_list(clusters)),
            );
        }
    }
    let invalid = selected.iter().find_map(|cluster| {
        let method = rollout.method(cluster);
        let values = cluster.template_values(Some(&method.spec.version), &method.spec.version);
        let of_checks = || method.checks.iter().find_map(|check| render_check(check, values).err());
        let driver =
            render_driver(&method.driver, values).and_then(|driver| method.management_cluster(&driver).map(drop));
        driver.err().or_else(of_checks).map(|wait| (&cluster.name, wait))
    });
    if let Some((cluster, wait)) = invalid {
        findings.warn(place, format!("cluster {cluster} will wait as {wait}"));
    }
}

/// Two rollouts on one target, with nothing to say which comes first or which is for whom.
fn warn_of_rivals(
    place: &Place<'_>,
    rollout: &Rollout,
    targets: &mut HashMap<(ClusterName, TargetName), Arc<RolloutSpec>>,
    findings: &mut Findings,
) {
    let is_ordered = |rules: &RolloutSpec| rules.from.is_some() || !rules.after.is_empty();
    let mut first = None;
    for Member { id, .. } in rollout.members.iter().filter(|_| !rollout.spec.has_target_selector) {
        let other = targets.insert((id.cluster.clone(), id.target.clone()), rollout.spec.clone());
        first =
            first.or(other.filter(|other| !is_ordered(other) && !is_ordered(&rollout.spec)).map(|other| (other, id)));
    }
    if let Some((other, id)) = first {
        let message = format!(
            "rollout {} also moves {} in cluster {}, so both will wait as Conflict; order them with `after`",
            other.name, id.target, id.cluster
        );
        findings.warn(&place.at("driver"), message);
    }
}
