//! Generates fleets from seeds, and then truncates each file at every line, empties it or removes it. No guard may be
//! lost without an error or a pause.
//!
//! The test derives the guards from the resolved fleet, as admission does, and shares no code with the comparison of
//! summaries that it tests.

use std::{collections::BTreeSet, fs, path::Path};

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::load;
use crate::{
    config::fleet::{Fleet, Rollout},
    domain::{
        schedule::window::Recurrence,
        spec::{
            after::{AfterScope, EarlierRollout},
            edit::GuardBaselines,
            rollout::Member,
        },
        types::version::Stream,
    },
    hooks::HookAction,
};

const SEEDS: u64 = 24;
const CLUSTERS: [(&str, &str, &str); 5] = [
    ("dev-1", "dev", "eu"),
    ("dev-2", "dev", "us"),
    ("prod-1", "prod", "eu"),
    ("prod-2", "prod", "us"),
    ("lab", "lab", "eu"),
];

/// Writes block YAML, one value to a line, with the keys in a random order.
fn write_yaml(value: &Value, indent: &str, rng: &mut Rng, text: &mut String) {
    let mut lines: Vec<(String, &Value)> = match value {
        Value::Object(keys) => keys.iter().map(|(key, value)| (format!("{key}:"), value)).collect(),
        Value::Array(items) => items.iter().map(|item| ("-".into(), item)).collect(),
        scalar => return text.push_str(&format!(" {scalar}\n")),
    };
    if value.is_object() {
        rng.shuffle(&mut lines);
    }
    text.push('\n');
    for (start, value) in lines {
        text.extend([indent, &start]);
        write_yaml(value, &format!("{indent}  "), rng, text);
    }
}

/// The keys of `required`, with about two thirds of the keys of `optional`.
fn with_random_keys(rng: &mut Rng, mut required: Value, optional: Value) -> Value {
    for (key, value) in optional.as_object().unwrap() {
        if rng.u8(..3) > 0 {
            required[key] = value.clone();
        }
    }
    required
}

fn random_rollout(rng: &mut Rng, name: &str, after: Option<&str>) -> Value {
    let waves = [
        with_random_keys(
            rng,
            json!({"name": "canary", "selector": {"env": "dev", "region": "eu"}}),
            json!({"soak": "1h", "maxFailures": 0}),
        ),
        with_random_keys(rng, json!({"name": "dev", "selector": "env=dev"}), json!({"soak": "2h"})),
        with_random_keys(rng, json!({"name": "prod"}), json!({"approval": true, "maxConcurrent": 1})),
    ];
    let checks = json!([
        {"workloads": {"namespace": "dns", "daemonSets": ["a", "b"], "when": ["before", "soak"]}},
        {"command": {"name": "smoke", "run": ["./smoke", "--all"]}},
    ]);
    let hooks = json!({
        "before": [{"name": "ticket", "run": ["./ticket"]}, {"name": "backup", "run": ["./backup", "--all"]}],
        "finally": [{"name": "close", "run": ["./close"]}],
    });
    let mut optional = json!({
        "selector": {"managed": "yes"}, "paused": true, "upgradeAt": "2099-01-01T00:00:00Z", "from": "1.0", "via": ["1.5.0", "1.8.0"],
        "maxConcurrent": 4, "maxFailures": 1, "stableFor": "5m", "failureLimit": 0, "startWithin": "1h", "waves": waves, "checks": checks,
        "overrides": [{"selector": "region=us", "version": "1.9.0"}], "hooks": hooks,
    });
    if let Some(other) = after {
        optional["after"] = if rng.bool() { json!([other]) } else { json!([{"rollout": other, "scope": "cluster"}]) };
    }
    with_random_keys(
        rng,
        json!({"name": name, "version": "2.0.0", "driver": {"statefulSet": {"namespace": "shop", "name": name}}}),
        optional,
    )
}

/// Generates a fleet, and returns the text of each of its files.
fn random_fleet_files(rng: &mut Rng) -> Vec<String> {
    let cluster = |(name, env, region)| {
        let managed = if env == "lab" { "no" } else { "yes" };
        json!({"name": name, "kubeconfig": "kubeconfig", "labels": {"env": env, "region": region, "managed": managed}})
    };
    let nights = json!({"name": "nights", "from": "22:00", "to": "04:00"});
    let windows = [
        json!({"name": "dev", "always": true, "selector": "env!=prod"}),
        with_random_keys(
            rng,
            nights,
            json!({"days": ["Mon", "Tue"], "selector": "env=prod", "timezone": "Asia/Tokyo", "minRemaining": "1h"}),
        ),
    ];
    let sale = json!({"name": "sale", "from": "2020-01-01", "to": "2099-01-01"});
    let freezes = [
        with_random_keys(
            rng,
            sale,
            json!({"selector": "env=prod", "streams": ["x", "y"], "rollouts": ["cart", "db"], "timezone": "America/New_York"}),
        ),
        json!({"name": "move", "from": "2098-01-01", "to": "2098-02-01", "selector": "region=us"}),
    ];
    let limits = [
        with_random_keys(rng, json!({"maxConcurrent": "50%"}), json!({"per": "region"})),
        json!({"selector": "env=prod", "maxConcurrent": 1}),
    ];
    let required = json!({"clusters": CLUSTERS.map(cluster), "rollouts": [random_rollout(rng, "cart", Some("db")), random_rollout(rng, "db", None)]});
    let fleet = with_random_keys(rng, required, json!({"windows": windows, "freezes": freezes, "limits": limits}));

    let mut files = vec![json!({}); rng.usize(1..4)];
    let count = files.len();
    for (key, value) in fleet.as_object().unwrap() {
        files[rng.usize(..count)][key] = value.clone();
    }
    let text = |file: &Value| {
        let mut text = String::new();
        write_yaml(file, "", rng, &mut text);
        text
    };
    files.iter().map(text).collect()
}

/// One line for each thing that holds a member back. An edit that loses a line has removed a guard.
fn guards(fleet: &Fleet, rollout: &Rollout, member: &Member) -> BTreeSet<String> {
    let cluster = fleet.clusters.iter().find(|cluster| cluster.name == member.id.cluster).unwrap();
    let method = rollout.method(cluster);
    let schedule = &rollout.spec.schedules[member.schedule];
    let spec = &method.spec;
    let mut guards = BTreeSet::new();
    // These times are in one freeze, in both freezes, and in the extra time that a time zone adds to a freeze.
    for at in ["2030-01-01T00:00:00Z", "2098-01-15T00:00:00Z", "2099-01-02T02:00:00Z"] {
        let at: Timestamp = at.parse().unwrap();
        for freeze in schedule.freezes.iter().filter(|freeze| (freeze.span.start..freeze.span.end).contains(&at)) {
            let streams = [Stream::X, Stream::Y, Stream::Z].into_iter().filter(|stream| freeze.scope.covers(*stream));
            guards.extend(streams.map(|stream| format!("frozen in {stream} at {at}")));
        }
    }
    let monday: Timestamp = "2027-01-11T00:30:00Z".parse().unwrap();
    let is_always = schedule.windows.iter().flatten().any(|window| window.recurrence == Recurrence::Always);
    if schedule.windows.is_some() && !is_always {
        let windows = crate::domain::schedule::Schedule { freezes: Vec::new(), ..(**schedule).clone() };
        let times = (0..7 * 24).map(|hour| monday + jiff::SignedDuration::from_hours(hour));
        guards.extend(
            times.filter(|at| !windows.check(Stream::X, *at).waits.is_empty()).map(|at| format!("closed at {at}")),
        );
    }
    for limit in fleet.spec.limits.iter().filter(|limit| limit.scope.selects(&spec.name, &cluster.labels)) {
        let group = limit.per.as_ref().map(|key| cluster.labels.get(key));
        guards.insert(format!("limit of {} in {group:?}", limit.max_concurrent));
    }
    // A cluster in no wave never starts, which holds it back more than any other guard.
    let Some(index) = member.wave else { return BTreeSet::from(["all".to_owned()]) };
    for earlier in &spec.waves[..index] {
        guards.insert(format!("after wave {} and {:?}", earlier.name, earlier.soak));
    }
    let wave = &spec.waves[index];
    guards.extend(wave.approval.then(|| "approval".to_owned()));
    guards.extend((wave.max_concurrent.resolve(5)..5).map(|count| format!("at most {count} at a time")));
    guards.extend((wave.max_failures.resolve(5)..5).map(|count| format!("at most {count} failures")));
    guards.extend((spec.failure_limit..5).map(|count| format!("at most {count} incidents")));
    guards.extend((0..spec.policy.stable_for.as_secs()).map(|second| format!("stable for {second} s")));
    guards.extend(spec.paused.then(|| "paused".to_owned()));
    guards.extend(spec.upgrade_at.map(|at| format!("not before {at}")));
    guards.extend(spec.start_within.map(|within| format!("within {within:?}")));
    guards.extend(spec.from.iter().map(|from| format!("from {from}")));
    for EarlierRollout { name, scope } in &spec.after {
        guards.insert(format!("after {name}"));
        let selects_cluster = fleet.rollout(name).unwrap().members.iter().any(|other| other.id.cluster == cluster.name);
        guards.extend((selects_cluster || *scope == AfterScope::Fleet).then(|| format!("waits for {name}")));
        guards.extend((*scope == AfterScope::Fleet).then(|| format!("after all of {name}")));
    }
    guards.extend(spec.via.iter().map(|hop| format!("via {hop}")));
    guards.extend((spec.version.as_str() == "1.9.0").then(|| "no further than 1.9.0".to_owned()));
    for hook in &method.hooks {
        if let HookAction::Program { argv, .. } = &hook.action {
            guards.extend(argv.iter().map(|word| format!("hook with {word} at {}", hook.moment)));
        }
    }
    for check in &method.checks {
        let kind = <&str>::from(check);
        let settings = json!(check);
        let items = ["daemonSets", "run"]
            .into_iter()
            .flat_map(|key| settings[kind][key].as_array().cloned().unwrap_or_default());
        for item in items {
            let moments = [crate::checks::When::Before, crate::checks::When::Soak]
                .into_iter()
                .filter(|when| check.applies_at(*when));
            guards.extend(moments.map(|when| format!("check of {item} at {when:?}")));
        }
    }
    guards
}

/// Returns a guard that `rollout` had in the old fleet and lacks in the new fleet.
fn lost_guard(old: &Fleet, new: &Fleet, rollout: &Rollout) -> Option<String> {
    let earlier = old.rollout(&rollout.spec.name)?;
    rollout.members.iter().find_map(|member| {
        let cluster = &member.id.cluster;
        let kept = guards(new, rollout, member);
        if kept.contains("all") {
            return None;
        }
        let Some(old_member) = earlier.members.iter().find(|member| member.id.cluster == *cluster) else {
            return Some(format!("{cluster} was not selected"));
        };
        guards(old, earlier, old_member).difference(&kept).next().map(|guard| format!("{cluster}: {guard}"))
    })
}

/// How many edits ended in each way.
#[derive(Debug, Default)]
struct EditOutcomes {
    refused: u32,
    paused: u32,
    harmless: u32,
}

/// Asserts that the edited folder fails to load, or that every rollout that lost a guard is paused.
fn check_edit(folder: &Path, original: &Fleet, outcomes: &mut EditOutcomes, edit: &str) {
    let Ok(fleet) = load(folder) else {
        outcomes.refused += 1;
        return;
    };
    let mut baselines = GuardBaselines::default();
    baselines.apply_edit(&original.summary, Timestamp::now());
    let paused = baselines.apply_edit(&fleet.summary, Timestamp::now());
    for rollout in fleet.rollouts.iter().filter(|rollout| !paused.contains_key(&rollout.spec.name)) {
        assert_eq!(
            lost_guard(original, &fleet, rollout),
            None,
            "rollout {} is not paused by {edit}",
            rollout.spec.name
        );
    }
    if paused.is_empty() {
        outcomes.harmless += 1;
    } else {
        outcomes.paused += 1;
    }
}

#[test]
fn no_file_that_is_truncated_emptied_or_removed_loses_a_guard_without_a_pause_or_an_error() {
    let mut outcomes = EditOutcomes::default();
    for seed in 0..SEEDS {
        let folder = tempfile::tempdir().unwrap();
        let contexts = CLUSTERS.map(|(name, ..)| json!({"name": name, "context": {"cluster": "c"}}));
        let kubeconfig =
            json!({"clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}], "contexts": contexts});
        fs::write(folder.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        let files = random_fleet_files(&mut Rng::with_seed(seed));
        let path = |index: usize| folder.path().join(format!("{index}.yaml"));
        for (index, text) in files.iter().enumerate() {
            fs::write(path(index), text).unwrap();
        }
        let original = load(folder.path()).unwrap_or_else(|errors| panic!("seed {seed}: {errors}"));
        for (index, text) in files.iter().enumerate() {
            for (end, _) in text.match_indices('\n') {
                fs::write(path(index), &text[..end]).unwrap();
                check_edit(folder.path(), &original, &mut outcomes, &format!("seed {seed}, cut to:{}", &text[..end]));
            }
            fs::remove_file(path(index)).unwrap();
            check_edit(folder.path(), &original, &mut outcomes, &format!("seed {seed}, without:{text}"));
            fs::write(path(index), text).unwrap();
        }
    }
    println!("{outcomes:?}");
    assert!(outcomes.refused > 100 && outcomes.paused > 100 && outcomes.harmless > 100, "{outcomes:?}");
}
