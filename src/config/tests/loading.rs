//! How fleet files are parsed, and the diagnostics for invalid files.

use std::{fs, time::Duration};

use serde_json::json;

use super::{KUBECONFIG, load};
use crate::drivers::DriverSpec;
use crate::{config::fleet::Fleet, schema::diagnostic::Diagnostics};

const FLEET: &str = "\
clusters:
  - name: dev-1
    kubeconfig: kubeconfig
    labels: {env: dev, canary: true, tier: 1, k8s: 1.30}
rollouts:
  - name: cart
    version: 1.30
    selector: {canary: true, tier: 1, k8s: 1.30}
    stableFor: 1h30m
    rollback: auto
    driver:
      statefulSet: {namespace: \"{{ cluster.labels.env }}\", name: cart}
";

fn load_text(text: impl AsRef<[u8]>) -> Result<Fleet, Diagnostics> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("kubeconfig"), KUBECONFIG).unwrap();
    fs::write(folder.path().join("fleet.yaml"), text).unwrap();
    load(&folder.path().join("fleet.yaml"))
}

/// The diagnostic for an invalid file, without the file's path.
fn load_error(text: impl AsRef<[u8]>) -> String {
    let message = load_text(text).unwrap_err().to_string();
    message.split_once("fleet.yaml").unwrap().1.to_owned()
}

#[test]
fn values_are_read_as_they_were_written() {
    let fleet = load_text(FLEET).unwrap();
    let rollout = &fleet.rollouts[0];
    assert_eq!(rollout.spec.version.as_str(), "1.30");
    assert_eq!(rollout.spec.policy.stable_for, Duration::from_mins(90));
    assert_eq!(fleet.clusters[0].labels["k8s"], "1.30");
    assert_eq!(rollout.members[0].id.target.as_str(), "statefulset/dev/cart");
}

#[test]
fn a_drivers_identity_changes_with_its_target_and_not_with_its_deadlines() {
    let identity = |driver: &str| {
        let (head, _) = FLEET.split_once("    rollback: auto").unwrap();
        load_text(format!("{head}    driver: {{{driver}}}\n")).unwrap().rollouts[0].spec.settings_hash.clone()
    };
    assert_eq!(identity("command: {upgrade: [./up]}"), identity("command: {upgrade: [./up], timeout: 3h}"));
    assert_ne!(identity("command: {upgrade: [./up]}"), identity("command: {upgrade: [./other]}"));
    let cart = identity("statefulSet: {namespace: shop, name: cart}");
    assert_eq!(cart, identity("statefulSet: {namespace: shop, name: cart, unpin: true}"));
    assert_ne!(cart, identity("statefulSet: {namespace: shop, name: cart, container: proxy}"));
    assert_ne!(cart, identity("statefulSet: {namespace: shop, name: search}"));
    assert_ne!(cart, identity("deployment: {namespace: shop, name: cart}"));

    // Each of these changes what is done to a production cluster, so a canary has to try it first.
    assert_ne!(identity("command: {upgrade: [./up]}"), identity("command: {upgrade: [./up], rollback: [./down]}"));
    let field = "resource: {apiVersion: example.com/v1, kind: App, namespace: shop, name: cart, field: spec.version, \
                 running: self.status.version, ready: self.status.ready, done: self.status.done, failed: self.status.failed";
    let without_patch = identity(&format!("{field}}}"));
    assert_eq!(without_patch, identity(&format!("{field}, onRetry: {{annotations: [example.com/retry]}}}}")));
    assert_ne!(without_patch, identity(&format!("{field}, onRetry: {{patch: {{spec: {{force: true}}}}}}}}")));
}

#[test]
fn turning_on_a_forced_drain_changes_a_drivers_identity() {
    let identity = |driver| serde_json::from_value::<DriverSpec>(driver).unwrap().identity();
    let forced = identity(json!({"openshift": {"forceDrainAfter": "1h"}}));
    assert_eq!(forced, identity(json!({"openshift": {"forceDrainAfter": "2h"}})));
    assert_ne!(forced, identity(json!({"openshift": {}})));
    assert_ne!(forced, identity(json!({"openshift": {"forceDrainAfter": "1h", "forceDrainExcept": ["shop"]}})));
    assert_ne!(
        identity(json!({"systemUpgrade": {"drain": true}})),
        identity(json!({"systemUpgrade": {"drain": false}}))
    );
}

#[test]
fn other_spellings_of_a_file_mean_the_same() {
    let json = r#"{"clusters": [{"name": "dev-1", "kubeconfig": "kubeconfig", "labels": {"env": "dev", "canary": true, "tier": 1, "k8s": 1.30}}],
        "rollouts": [{"name": "cart", "version": 1.30, "selector": "canary=true,k8s=1.30,tier=1", "stableFor": "90m", "rollback": "auto",
                      "driver": {"statefulSet": {"namespace": "{{ cluster.labels.env }}", "name": "cart"}}}]}"#;
    let merged = FLEET
        .replace(
            "labels: {env: dev, canary: true, tier: 1, k8s: 1.30}",
            "labels: {env: dev, <<: &shared {canary: true, tier: 1, k8s: 1.30}}",
        )
        .replace("selector: {canary: true, tier: 1, k8s: 1.30}", "selector: *shared");
    let documents = format!("---\n# nothing\n---\n{}---\n", FLEET.replace("rollouts:", "---\nrollouts:"));
    let utf_16: Vec<_> =
        format!("\u{feff}{FLEET}").replace('\n', "\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(load_text(utf_16).unwrap().rollouts, load_text(FLEET).unwrap().rollouts);
    let blanks = format!("discovery:\n{FLEET}    checks:\n    startWithin:\n");
    let with_byte_order_mark = format!("\u{feff}{FLEET}");
    let upper_case = FLEET.replace("auto", "AUTO");
    for text in [
        with_byte_order_mark,
        FLEET.replace('\n', "\r\n"),
        FLEET.replace("version: ", "version:\t"),
        upper_case,
        blanks,
        json.into(),
        merged,
        documents,
    ] {
        assert_eq!(load_text(&text).unwrap().rollouts, load_text(FLEET).unwrap().rollouts, "{text}");
    }
}

#[test]
fn an_error_is_reported_with_its_line_its_key_and_a_fix() {
    for (valid, invalid, location, fix) in [
        ("stableFor", "stabelFor", ":9: rollouts[0].stabelFor:", "did you mean `stableFor`?"),
        ("1h30m", "90", ":9: rollouts[0].stableFor:", "write it with a unit"),
        ("statefulSet", "statefulset", ":12: rollouts[0].driver.statefulset:", "did you mean `statefulSet`?"),
        ("{canary: true, tier: 1, k8s: 1.30}", "env in (dev", ":8: rollouts[0].selector:", "`env in (a, b)`"),
        ("{canary: true, tier: 1, k8s: 1.30}", "", ":8: rollouts[0].selector:", "remove the key"),
        ("name: dev-1", "name: dev-2", ":2: clusters[0].name:", "did you mean `dev-1`?"),
        ("kubeconfig: kubeconfig", "kubeconfig: gone", ":3: clusters[0].kubeconfig:", "cannot read"),
        (
            "rollouts:",
            "  - {name: dev-1, kubeconfig: kubeconfig}\nrollouts:",
            ":5: clusters[1].name:",
            "fleet.yaml:2; rename",
        ),
        ("version: 1.30", "version: 1.30+k3s1", ":7: rollouts[0].version:", "cannot be an image tag"),
        ("    version: 1.30\n", "", " rollouts[0]:", "`version` is missing"),
        (", name: cart}", "}", ":12: rollouts[0].driver.statefulSet.name:", "give `name`"),
        ("labels.env", "label.env", ":12: rollouts[0].driver.statefulSet.namespace:", "cluster.labels.KEY"),
        ("name: cart}", "name: ../cart}", ":12: rollouts[0].driver.statefulSet.name:", "not a Kubernetes name"),
        ("rollback: auto", "maxConcurrent: 0", ":10: rollouts[0].maxConcurrent:", "paused: true"),
        ("rollback: auto", "upgradeAt: 2027-01-12 22:00", ":10: rollouts[0].upgradeAt:", "with a zone"),
        ("    rollback: auto", "\trollback: auto", ":10:", "tabs"),
        ("rollback: auto", "rollback:\u{a0}auto", ":10:", "no-break space"),
        ("rollback: auto", "rollback: atuo", ":10: rollouts[0].rollback:", "did you mean `auto`?"),
        ("rollback: auto", "checks: [{name: up, http: {}}]", ":10: rollouts[0].checks[0].name:", "unknown key `name`"),
        ("rollback: auto", "checks: [{tigera: {}, when: [before]}]", ":10: rollouts[0].checks[0]", "inside that one"),
        ("rollback: auto", "paused:", ":10: rollouts[0].paused:", "blank"),
        ("rollback: auto", "version: 2", ":10:", "duplicate"),
    ] {
        let message = load_error(FLEET.replace(valid, invalid));
        assert!(message.contains(location) && message.contains(fix), "{invalid}: {message}");
    }
}

#[test]
fn an_error_in_the_calendar_or_the_waves_is_reported_with_its_key_and_a_fix() {
    let calendar = "windows:
  - {name: night, days: [mon, TUESDAY], from: 22:00, to: 4:00, timezone: europe/berlin}
  - {name: month, cron: '0 2 * * SAT#2', duration: 4h}
freezes:
  - {name: sale, from: 2026-12-20, to: 2027-01-03, rollouts: [cart], streams: [X, y]}
limits:
  - {per: env, maxConcurrent: 2}
";
    let fleet = format!(
        "{FLEET}    after: []\n    exempt: {{windows: [month], reason: CVE, version: 1.30}}\n    waves: [{{name: one, soak: 1h}}]\n{calendar}"
    );
    let schedule = load_text(&fleet).unwrap().rollouts[0].spec.schedules[0].clone();
    assert_eq!(schedule.freezes[0].span.end.to_string(), "2027-01-04T00:00:00Z", "a bare date includes its day");
    let is_exempt = |version: &str| {
        load_text(fleet.replace("reason: CVE, version: 1.30", &format!("reason: CVE, version: {version}")))
            .unwrap()
            .rollouts[0]
            .spec
            .exempt
            .is_some()
    };
    assert_eq!([is_exempt("1.30"), is_exempt("1.29")], [true, false]);
    for (valid, invalid, location, fix) in [
        ("TUESDAY", "Tue-Fri", "windows[0].days[1]:", "list each"),
        ("europe/berlin", "CEST", "windows[0].timezone:", "IANA"),
        ("from: 22:00", "from: 24:00", "windows[0].from:", "00:00"),
        ("[mon, TUESDAY]", "mon", "windows[0].days:", "in brackets"),
        ("* * SAT#2", "8-14 * SAT", "windows[1].cron:", "+SAT"),
        ("from: 2026-12-20", "from: '2026-12-20T18:00[Asia/Tokyo]'", "freezes[0].from:", "`timezone`"),
        ("4:00", "4pm", "windows[0].to:", "24-hour"),
        (", to: 4:00", "", "windows[0].from:", "give both"),
        ("SAT#2", "SAT#2 *", "windows[1].cron:", "five fields"),
        ("* * SAT#2", "30 2 *", "windows[1].cron:", "never comes"),
        ("duration: 4h", "duration: 4h, always: true", "windows[1].name:", "one of"),
        ("2027-01-03", "2026-01-03", "freezes[0].to:", "check the year"),
        ("[cart]", "[carts]", "freezes[0].rollouts:", "did you mean `cart`?"),
        ("[X, y]", "[]", "freezes[0].streams:", "empty"),
        ("[month]", "[mnth]", "rollouts[0].exempt.windows:", "did you mean `month`?"),
        (", version: 1.30}", "}", "rollouts[0].exempt:", "add `version: 1.30`"),
        ("[month]", "month", "rollouts[0].exempt.windows:", "or `all`"),
        ("2027-01-03,", "2099-01-03, selector: env=prd,", "freezes[0].selector:", "allowEmpty"),
        ("per: env,", "selector: env=prd,", "limits[0].selector:", "selects no cluster"),
        ("soak: 1h}", "selector: env!=prd}, {name: prod}", "rollouts[0].waves[1]:", "earlier waves take all"),
        ("limits:", "removed: [frezee/sale]\nlimits:", "removed[0]:", "did you mean `freeze`?"),
        ("after: []", "after: [cart]", "rollouts[0].after:", "cycle"),
        ("after: []", "after: [{rollout: cart, scope: cluster}]", "rollouts[0].after:", "cycle"),
        ("after: []", "after: [{rollout: crt, scope: cluster}]", "rollouts[0].after:", "did you mean `cart`?"),
        ("after: []", "after: [{rollout: cart, scope: clustr}]", "rollouts[0].after[0]", "did you mean `cluster`?"),
        ("after: []", "after: [{rollout: cart, scope: }]", "rollouts[0].after[0]", "blank"),
        ("after: []", "after: [{scope: cluster}]", "rollouts[0].after", "`rollout` is missing"),
        ("after: []", "after: [cart, {rollout: cart, scope: cluster}]", "rollouts[0].after:", "two scopes"),
        ("after: []", "after: [1.34]", "rollouts[0].after:", "no rollout \"1.34\""),
        ("[{name: one, soak: 1h}]", "", "rollouts[0].waves:", "blank"),
        ("soak: 1h}", "soak: 1h}, {name: one}", "rollouts[0].waves[1].name:", "duplicate"),
    ] {
        let message = load_error(fleet.replace(valid, invalid));
        assert!(message.contains(location) && message.contains(fix), "{invalid}: {message}");
    }
}

#[test]
fn a_via_path_that_skips_a_minor_version_of_kubernetes_names_that_version() {
    let clusters = &FLEET[..FLEET.find("rollouts:").unwrap()];
    let rollout = "rollouts: [{name: ocp, version: 4.20.1, via: [4.18.3], driver: {openshift: {}}}]";
    let message = load_error(format!("{clusters}{rollout}"));
    assert!(message.contains("via[0]: 4.18.3 to 4.20.1 skips 4.19; add a 4.19 release to `via`"), "{message}");
}

#[test]
fn discovery_makes_labels_and_safe_names_and_listed_clusters_take_precedence() {
    let discovery = "discovery:\n  - kubeconfig: {path: 'kube*', contexts: '(?<env>[a-z]+)-1|arn.*'}\n";
    let fleet = load_text(format!("{FLEET}{discovery}")).unwrap();
    let found: Vec<_> = fleet
        .clusters
        .iter()
        .map(|cluster| (cluster.name.as_str(), cluster.labels.get("env").map(String::as_str)))
        .collect();
    assert_eq!(
        found,
        [("dev-1", Some("dev")), ("prod-1", Some("prod")), ("arn-aws-eks-eu-west-1-1-cluster-shop", None)]
    );
}

#[test]
fn the_error_for_a_broken_kubeconfig_does_not_quote_its_token() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("kubeconfig"), "users: [{name: u, user: {token: s3cret]").unwrap();
    fs::write(folder.path().join("fleet.yaml"), FLEET).unwrap();
    let message = load(folder.path()).unwrap_err().to_string();
    assert!(message.contains("not a valid kubeconfig") && !message.contains("s3cret"), "{message}");
}

#[test]
fn files_past_the_limits_are_refused() {
    let levels =
        (1..12).map(|level| format!("a{level}: &a{level} [{}]\n", vec![format!("*a{}", level - 1); 9].join(",")));
    assert!(
        load_error(format!("a0: &a0 [x]\n{}", levels.collect::<String>())).contains("over the limit of 2000000 values")
    );
    assert!(load_error(vec![b'#'; 33 << 20]).contains("over the limit of 32 MiB"));
}

#[test]
fn fifty_thousand_clusters_are_within_the_limits() {
    let mut text = "clusters:\n- &first {name: c, kubeconfig: kubeconfig, context: dev-1, labels: {a: a, b: b, c: c, d: d, e: e, f: f, g: g, h: h, i: i, j: j}}\n".to_owned();
    text.extend((0..50_000).map(|index| format!("- {{<<: *first, name: c{index}}}\n")));
    assert_eq!(load_text(text).unwrap().clusters.len(), 50_001);
}
