//! Tests of `after` with the scope `cluster`. The rollout `next` comes after the fixtures' rollout `shop`.

use super::{
    tests::{omitted, steer, store, woken},
    *,
};
use crate::{
    domain::{
        schedule::Operation,
        spec::{
            after::{AfterScope, EarlierRollout},
            fleet::RolloutMembers,
            rollout::{Member, RolloutSpec, WaveSpec},
        },
        steering::Verb,
        types::{int_or_percent::IntOrPercent, wait::Wait},
        upgrade::{Omission, SoakRole, Upgrade, UpgradeEvent, attempt::AttemptReport},
    },
    testing::fixtures::{at, fault, finished, fleet_spec, note, rollout_spec, upgrade_id, upgrading, waiting, wave},
};

fn id_in(rollout: &str, cluster: &str) -> UpgradeId {
    UpgradeId { rollout: rollout.into(), ..upgrade_id(cluster) }
}

fn later(name: &str, earlier: &str, clusters: &[&str]) -> RolloutMembers {
    let spec = RolloutSpec {
        name: name.into(),
        after: vec![EarlierRollout { name: earlier.into(), scope: AfterScope::Cluster }],
        waves: vec![WaveSpec { max_concurrent: IntOrPercent::Percent(100), ..wave("all") }],
        ..rollout_spec("1.1")
    };
    let member = |cluster: &&str| Member { id: id_in(name, cluster), wave: Some(0), schedule: 0, variant: 0 };
    RolloutMembers { spec: Arc::new(spec), members: clusters.iter().map(member).collect() }
}

fn fleet(shop: RolloutSpec, clusters: &[&str], later: &[RolloutMembers]) -> Arc<FleetSpec> {
    let rollouts = [fleet_spec(shop, clusters).rollouts.as_slice(), later].concat();
    Arc::new(FleetSpec { rollouts, ..FleetSpec::default() })
}

/// Every later upgrade is ready to start, and no upgrade of `shop` is.
fn admission_with(shop: RolloutSpec, clusters: &[&str], later: &[RolloutMembers]) -> AdmissionState {
    let mut admission = AdmissionState::new(State::default());
    admission.load_spec(fleet(shop, clusters, later), at(0));
    for cluster in clusters {
        store(&mut admission, waiting(cluster, Reason::InProgress));
    }
    for member in later.iter().flat_map(|rollout| rollout.members.iter()) {
        let mut upgrade = waiting(member.id.cluster.as_str(), Reason::WaitingForRollout);
        upgrade.id = member.id.clone();
        store(&mut admission, upgrade);
    }
    admission.review(at(0));
    admission
}

fn tolerant() -> RolloutSpec {
    RolloutSpec { waves: vec![WaveSpec { max_failures: IntOrPercent::Count(9), ..wave("all") }], ..rollout_spec("1.1") }
}

fn two_clusters(shop: RolloutSpec) -> AdmissionState {
    admission_with(shop, &["a", "b"], &[later("next", "shop", &["a", "b"])])
}

fn query(admission: &AdmissionState, rollout: &str, cluster: &str) -> GateStatus {
    let run = admission.state.runs[rollout].number;
    admission.query_gates(GateQuery { id: id_in(rollout, cluster), run, operation: Operation::Upgrade })
}

/// Reviews, and returns why `next` waits for an earlier rollout in the cluster. Empty if it does not.
fn message(admission: &mut AdmissionState, cluster: &str) -> String {
    admission.review(at(0));
    let gates = query(admission, "next", cluster).gates.into_iter();
    gates.filter(|gate| gate.reason == Reason::WaitingForRollout).map(|gate| gate.message).collect()
}

fn upgraded(cluster: &str) -> Upgrade {
    finished(cluster, AttemptReport::Succeeded)
}

fn with_unknown_health(cluster: &str) -> Upgrade {
    let mut upgrade = upgraded(cluster);
    let waits = vec![Wait::new(Reason::CheckUnknown, "no data")];
    let event = UpgradeEvent::HealthObserved { health: Default::default(), soak_role: SoakRole::Counted, waits };
    upgrade.transition(event, at(0));
    upgrade
}

#[test]
fn a_success_wakes_only_its_own_cluster_and_blocked_members_are_in_no_queue() {
    let names: Vec<_> = (0..200).map(|number| format!("c{number}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let mut admission = admission_with(rollout_spec("1.1"), &names, &[later("next", "shop", &names)]);
    assert!(admission.indexes[1].waves[0].queues.values().all(|queue| queue.is_empty()));
    assert_eq!(admission.state.runs["next"].wait().unwrap().reason, Reason::WaitingForRollout);
    for cluster in ["c7", "c9"] {
        store(&mut admission, upgraded(cluster));
        let ClustersToWake { reserved, to_reconcile, to_refresh } = admission.review(at(0)).wake;
        assert_eq!(reserved, [id_in("next", cluster)].into());
        assert_eq!([to_reconcile, to_refresh], [[].into(), [cluster.into()].into()]);
        assert!(admission.has_reservation(&id_in("next", cluster)));
    }
    assert_eq!(admission.state.runs["next"].wait(), None);
}

#[test]
fn a_cluster_waits_until_the_earlier_target_is_on_the_version_and_healthy() {
    let mut excused = with_unknown_health("a");
    excused.transition(UpgradeEvent::Skipped(note()), at(0));
    let mut at_hop = waiting("a", Reason::InProgress);
    at_hop.path.remaining = vec!["1.0.5".into()];
    at_hop.transition(UpgradeEvent::FoundOnVersion, at(0));
    for (upgrade, expected) in [
        (upgrading("a"), "has yet to bring statefulset/shop/cart to 1.1"),
        (at_hop, "has yet to bring"),
        (finished("a", AttemptReport::Fault(fault())), "as Failed"),
        (omitted("a", Omission::Skipped, Reason::Skipped), "as Skipped"),
        (with_unknown_health("a"), "not known to be healthy: no data"),
        (excused, ""),
        (upgraded("a"), ""),
    ] {
        let mut admission = two_clusters(tolerant());
        store(&mut admission, upgrade);
        let found = message(&mut admission, "a");
        assert!(found.contains(expected) && found.is_empty() == expected.is_empty(), "{expected}: {found}");
        assert_eq!(admission.has_reservation(&id_in("next", "a")), expected.is_empty());
    }
}

#[test]
fn a_success_of_an_older_run_or_of_other_settings_releases_nothing() {
    for shop in [rollout_spec("1.2"), RolloutSpec { settings_hash: "other".into(), ..rollout_spec("1.1") }] {
        let mut admission = two_clusters(rollout_spec("1.1"));
        store(&mut admission, upgraded("a"));
        assert_eq!(message(&mut admission, "a"), "");
        let mut restarted = AdmissionState::new(admission.state.clone());
        for admission in [&mut admission, &mut restarted] {
            admission.load_spec(fleet(shop.clone(), &["a", "b"], &[later("next", "shop", &["a", "b"])]), at(0));
            admission.review(at(60));
            assert!(message(admission, "a").contains("has yet to bring"));
            assert!(!admission.has_reservation(&id_in("next", "a")));
        }
    }
}

#[test]
fn a_halt_an_abort_or_a_soak_holds_the_upgraded_clusters_and_a_pause_does_not() {
    let after = |shop: RolloutSpec, event: &dyn Fn(&mut AdmissionState)| {
        let mut admission = admission_with(shop, &["a", "b"], &[later("next", "shop", &["a", "unselected"])]);
        store(&mut admission, upgraded("a"));
        event(&mut admission);
        assert_eq!(message(&mut admission, "unselected"), "");
        message(&mut admission, "a")
    };
    let fail = |admission: &mut AdmissionState| store(admission, finished("b", AttemptReport::Fault(fault())));
    assert_eq!(after(rollout_spec("1.1"), &fail), "rollout shop is halted");
    assert_eq!(after(tolerant(), &fail), "");
    assert_eq!(after(tolerant(), &|admission| steer(admission, Verb::Abort, None)), "rollout shop has been aborted");
    assert_eq!(after(tolerant(), &|admission| steer(admission, Verb::Pause, None)), "");
    let waves = vec![WaveSpec { soak: Duration::from_hours(1), ..wave("all") }];
    assert!(after(RolloutSpec { waves, ..tolerant() }, &|_| {}).contains("has to finish its soak"));
}

#[test]
fn a_cluster_that_is_ahead_or_unmatched_is_free_once_some_target_is_on_the_version() {
    for (omission, reason) in [(Omission::OnLaterVersion, Reason::AheadOfTarget), (Omission::NoMatch, Reason::NoMatch)]
    {
        let mut admission = two_clusters(rollout_spec("1.1"));
        store(&mut admission, omitted("a", omission, reason));
        assert!(message(&mut admission, "a").contains("no target on 1.1 anywhere"));
        store(&mut admission, upgraded("b"));
        assert_eq!(woken(&mut admission, 0), ["a", "b"]);
    }
}

#[test]
fn a_cluster_waits_for_the_start_of_a_chain_whose_middle_does_not_select_it() {
    let chain = [later("middle", "shop", &["b"]), later("next", "middle", &["a"])];
    let mut admission = admission_with(rollout_spec("1.1"), &["a", "b"], &chain);
    assert!(message(&mut admission, "a").starts_with("rollout shop has yet"));
    store(&mut admission, upgraded("a"));
    assert_eq!(message(&mut admission, "a"), "");
}

#[test]
fn the_scope_cluster_orders_two_writers_only_within_one_cluster_entry() {
    let mut admission = two_clusters(rollout_spec("1.1"));
    let has_conflict = |admission: &mut AdmissionState, rollout: &str, cluster: &str| {
        let mut upgrade = waiting(cluster, Reason::InProgress);
        upgrade.id = id_in(rollout, cluster);
        upgrade.target_uid = Some("same".into());
        store(admission, upgrade);
        query(admission, rollout, cluster).gates.iter().any(|gate| gate.reason == Reason::Conflict)
    };
    assert!(!has_conflict(&mut admission, "shop", "a") && !has_conflict(&mut admission, "next", "a"));
    let mut skipped = omitted("a", Omission::Skipped, Reason::Skipped);
    skipped.id = id_in("next", "a");
    store(&mut admission, skipped);
    assert!(has_conflict(&mut admission, "next", "b"));
}

#[test]
fn start_within_counts_from_the_release_of_the_cluster() {
    let mut admission = two_clusters(rollout_spec("1.1"));
    assert_eq!(query(&admission, "next", "a").opened_at, None);
    store(&mut admission, upgraded("a"));
    let mut released = waiting("a", Reason::OutsideWindow);
    released.id = id_in("next", "a");
    released.released_at = Some(at(500));
    store(&mut admission, released);
    assert_eq!(query(&admission, "next", "a").opened_at, Some(at(500)));
}
