//! Which edits of a fleet file pause its rollouts, because they remove a guard, and which edits do not.

use jiff::Timestamp;

use super::{KUBECONFIG, load};
use crate::config::fleet::Fleet;
use crate::domain::spec::edit::{GuardBaselines, compare};

const FLEET: &str = "\
clusters:
  - {name: dev-1, kubeconfig: kubeconfig, labels: {env: dev}}
  - {name: prod-1, kubeconfig: kubeconfig, labels: {env: prod, region: eu}}
windows:
  - {name: nights, days: [Mon], from: '22:00', to: '04:00'}
freezes:
  - {name: sale, from: 2020-01-01, to: 2099-01-01}
  - {name: past, from: 2020-01-01, to: 2020-02-01}
limits:
  - {per: region, maxConcurrent: 1}
rollouts:
  - name: cart
    version: 1.1.0
    paused: true
    upgradeAt: 2099-01-01T00:00:00Z
    selector: env
    maxConcurrent: 5
    driver: {statefulSet: {namespace: shop, name: cart}}
    checks: [{command: {name: smoke, run: [./smoke]}}]
    hooks:
      before: [{name: backup, run: [./backup, --all]}]
      finally: [{name: close, run: [./close]}]
    waves:
      - {name: canary, selector: env=dev, soak: 1h}
      - {name: prod, approval: true, maxConcurrent: 1}
";

const SALE_FREEZE: &str = "  - {name: sale, from: 2020-01-01, to: 2099-01-01}\n";

/// A fleet folder, and the baselines that a daemon would keep of its earlier contents.
struct EditedFleet {
    folder: tempfile::TempDir,
    baselines: GuardBaselines,
}

impl EditedFleet {
    fn new(text: &str) -> Self {
        let mut edits = Self { folder: tempfile::tempdir().unwrap(), baselines: GuardBaselines::default() };
        std::fs::write(edits.folder.path().join("kubeconfig"), KUBECONFIG).unwrap();
        assert_eq!(edits.pauses_after(text), "");
        edits
    }

    fn load(&self, text: &str) -> Fleet {
        std::fs::write(self.folder.path().join("fleet.yaml"), text).unwrap();
        load(self.folder.path()).unwrap_or_else(|errors| panic!("{errors}\n{text}"))
    }

    /// Puts `text` in force, and returns the messages of the paused rollouts.
    ///
    /// The baselines go through their stored form first.
    fn pauses_after(&mut self, text: &str) -> String {
        let fleet = self.load(text);
        self.baselines = serde_json::from_str(&serde_json::to_string(&self.baselines).unwrap()).unwrap();
        self.baselines.apply_edit(&fleet.summary, Timestamp::now()).into_values().collect()
    }
}

fn edited(old: &str, new: &str) -> String {
    assert!(FLEET.contains(old), "{old}");
    FLEET.replace(old, new)
}

#[test]
fn removing_a_guard_pauses_the_rollout_until_the_suggested_line_is_added() {
    let waves = &FLEET[FLEET.find("    waves:").unwrap()..];
    for (old, new, line) in [
        (SALE_FREEZE, "", "removed: [freeze/sale]"),
        ("to: 2099-01-01}", "to: 2099-01-01, selector: env=dev}", "removed: [freeze/sale]"),
        ("to: 2099-01-01}", "to: 2099-01-01, streams: [x]}", "removed: [freeze/sale]"),
        ("from: 2020-01-01, to: 2099-01-01}", "from: 2098-01-01, to: 2099-06-01}", "removed: [freeze/sale]"),
        ("    selector: env\n", "    selector: env!=prd\n", "removed: [selector/cart]"),
        ("  - {per: region, maxConcurrent: 1}\n", "", "removed: [limit/region]"),
        ("windows:\n  - {name: nights, days: [Mon], from: '22:00', to: '04:00'}\n", "", "removed: [window/nights]"),
        ("days: [Mon], ", "", "removed: [window/nights]"),
        (waves, "", "removed: [wave/canary, wave/prod]"),
        (" [{command: {name: smoke, run: [./smoke]}}]", "", "removed: [check/smoke]"),
        (" [{name: backup, run: [./backup, --all]}]", "", "removed: [hook/backup]"),
        (", --all", "", "removed: [hook/backup]"),
        ("before: [{name: backup", "after: [{name: backup", "removed: [hook/backup]"),
        (
            "    waves:",
            "    overrides: [{selector: env=dev, hooks: {before: []}}]\n    waves:",
            "removed: [hook/close]",
        ),
        ("    selector: env\n", "", "removed: [selector/cart]"),
        ("    upgradeAt: 2099-01-01T00:00:00Z\n", "", "removed: [upgradeAt/cart]"),
        (", region: eu", "", "removed: [label/region]"),
    ] {
        let mut edits = EditedFleet::new(FLEET);
        let text = edited(old, new);
        assert!(edits.pauses_after(&text).contains(&format!("`{line}`")), "{old}: {}", edits.pauses_after(&text));
        assert_ne!(edits.pauses_after(&text.replace("1.1.0", "1.2.0")), "", "a later edit lifts nothing");
        assert_eq!(edits.pauses_after(&format!("{line}\n{text}")), "", "{old}");
        assert_eq!(edits.pauses_after(&text), "", "the line need not stay");
    }
    for (old, line) in [
        ("paused: true", "paused: false"),
        ("soak: 1h", "soak: 0s"),
        ("approval: true,", "approval: false,"),
        ("true, maxConcurrent: 1", "true, maxConcurrent: 5"),
    ] {
        let mut edits = EditedFleet::new(FLEET);
        let pause = edits.pauses_after(&edited(old, if old.starts_with("true") { "true" } else { "" }));
        assert!(pause.contains(line.trim_start_matches("true, ").trim_end_matches(',')), "{old}: {pause}");
        assert_eq!(edits.pauses_after(&edited(old, line)), "");
    }
}

#[test]
fn a_hook_that_is_renamed_or_explicitly_removed_pauses_no_rollout() {
    for (old, new) in [("name: backup", "name: dump"), ("[{name: backup, run: [./backup, --all]}]", "[]")] {
        assert_eq!(EditedFleet::new(FLEET).pauses_after(&edited(old, new)), "", "{new}");
    }
}

#[test]
fn routine_edits_renames_and_explicit_changes_pause_no_rollout() {
    let section = |start: &str, end: &str| &FLEET[FLEET.find(start).unwrap()..FLEET.find(end).unwrap()];
    for (old, new, expected) in [
        ("1.1.0", "1.2.0", "rollout cart: version changes from 1.1.0 to 1.2.0"),
        ("windows:", "  - {name: new, kubeconfig: kubeconfig, context: dev-1}\nwindows:", "clusters added: new"),
        (
            section("  - {name: prod-1", "windows:"),
            "  - {name: p, kubeconfig: kubeconfig, context: prod-1, labels: {env: prod, region: eu}}\n",
            "prod-1 to p",
        ),
        (section("  - {name: dev-1", "  - {name: prod-1"), "", "clusters retired: dev-1"),
        ("  - {name: past, from: 2020-01-01, to: 2020-02-01}\n", "", "freeze past is removed"),
        ("name: sale", "name: black-friday", "freeze black-friday is added"),
        ("name: nights", "name: evenings", "window evenings is added"),
        ("name: canary", "name: first", "is renamed to first"),
        ("name: smoke", "name: probe", "check smoke is renamed to probe"),
        ("- name: cart", "- name: basket", "rollout cart is renamed to basket"),
        (&FLEET[FLEET.find("rollouts:").unwrap()..], "", "rollout cart is retired"),
        ("to: 2099-01-01}", "to: 2021-01-01}", "freeze sale now lasts only"),
        (section("freezes:", "limits:"), "freezes: []\n", "freeze sale is gone"),
        ("region, maxConcurrent: 1", "region, maxConcurrent: 3", "to 3 at a time per region"),
        (&FLEET[FLEET.find("    waves:").unwrap()..], "    waves: []\n", "wave canary is gone"),
        ("[{command: {name: smoke, run: [./smoke]}}]", "[]", "check smoke is gone"),
        ("soak: 1h", "soak: 5m", "soak changes from 1h to 5m"),
        ("clusters:", "# a comment\nclusters:", "its meaning has not"),
    ] {
        let mut edits = EditedFleet::new(FLEET);
        let text = edited(old, new);
        let message = compare(&edits.load(FLEET).summary, &edits.load(&text).summary, Timestamp::now()).message();
        assert!(message.contains(expected), "{expected}: {message}");
        assert_eq!(edits.pauses_after(&text), "", "{expected}");
    }
}

#[test]
fn a_diff_lists_weakened_guards_first() {
    let edits = EditedFleet::new(FLEET);
    let text = edited(SALE_FREEZE, "").replace("1.1.0", "1.2.0");
    let diff = compare(&edits.load(FLEET).summary, &edits.load(&text).summary, Timestamp::now());
    assert!(diff.lines()[0].starts_with("freeze sale is gone") && diff.lines()[1].contains("1.2.0"));
}

#[test]
fn a_leftover_removed_line_does_not_cover_a_later_removal() {
    let line = "removed: [freeze/sale]\n";
    let mut edits = EditedFleet::new(&format!("{line}{FLEET}"));
    let text = format!("{line}{}", edited(SALE_FREEZE, ""));
    assert!(edits.pauses_after(&text).contains("left over"));
    edits.baselines.accept_removed_guards(&"cart".into());
    assert_eq!(edits.pauses_after(&text.replace("1.1.0", "1.2.0")), "");
}

#[test]
fn a_rollout_or_cluster_that_was_retired_by_truncation_must_return_with_its_guards() {
    let clusters = &FLEET[..FLEET.find("windows:").unwrap()];
    for (restored, is_paused) in
        [(FLEET.to_owned(), false), (edited(SALE_FREEZE, ""), true), (edited(", soak: 1h", ""), true)]
    {
        let mut edits = EditedFleet::new(FLEET);
        assert_eq!(edits.pauses_after(clusters), "");
        assert_eq!(!edits.pauses_after(&restored).is_empty(), is_paused, "{restored}");
    }
    let frozen = edited("to: 2099-01-01}", "to: 2099-01-01, selector: env=prod}");
    let mut edits = EditedFleet::new(&frozen);
    let without_prod = edited(SALE_FREEZE, "")
        .replace("prod-1, kubeconfig: kubeconfig", "other, kubeconfig: kubeconfig, context: dev-1");
    assert_eq!(edits.pauses_after(&without_prod), "");
    assert!(edits.pauses_after(&edited(SALE_FREEZE, "")).contains("freeze sale"));
}

#[test]
fn a_rollout_added_in_the_edit_that_removes_a_freeze_is_paused_too() {
    let mut edits = EditedFleet::new(&FLEET[..FLEET.find("rollouts:").unwrap()]);
    assert!(edits.pauses_after(&edited(SALE_FREEZE, "")).contains("freeze sale"));
}

#[test]
fn a_wait_within_each_cluster_is_a_guard_and_an_explicit_narrower_scope_needs_no_resume() {
    let with_after = |after: &str| {
        let crds =
            "  - {name: crds, version: '2', selector: addons, driver: {deployment: {namespace: a, name: crds}}}\n";
        format!("{}    after: {after}\n{crds}", edited("{env: dev}", "{env: dev, addons: x}"))
    };
    let in_fleet = with_after("[crds]");
    let in_cluster = with_after("[{rollout: crds, scope: cluster}]");
    let mut edits = EditedFleet::new(&in_fleet);
    let diff = compare(&edits.load(&in_fleet).summary, &edits.load(&in_cluster).summary, Timestamp::now());
    assert_eq!(diff.weakened[0].text, "rollout cart now waits for crds in each cluster, and not in the whole fleet");
    assert_eq!(edits.pauses_after(&in_cluster), "");
    assert_eq!(edits.pauses_after(&with_after("[{rollout: crds}]")), "", "an item without its scope is stricter");

    for (text, line) in [
        (in_cluster.replace("    after: [{rollout: crds, scope: cluster}]\n", ""), "removed: [after/crds]"),
        (in_cluster.replace(", addons: x", ""), "removed: [label/addons]"),
    ] {
        let mut edits = EditedFleet::new(&in_cluster);
        assert!(edits.pauses_after(&text).contains(line), "{line}");
        assert_eq!(edits.pauses_after(&format!("{line}\n{text}")), "");
    }
}
