//! Digests, variants, containers that share an image, and workloads that Helm owns, on the real controllers.

use fleetup::sim::{
    remote::{items, text},
    workload,
};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    targets::rolling,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

pub const DRIVERS: [&str; 3] = ["statefulSet", "deployment", "daemonSet"];

pub fn digest(digit: char) -> String {
    format!("sha256:{}", digit.to_string().repeat(64))
}

/// The workload `cart` of one driver's kind.
pub struct Cart {
    pub member: Member,
    driver: &'static str,
}

impl Cart {
    pub async fn absent(driver: &'static str) -> Self {
        Self { member: Member::empty(Backend::RealA, "one").await, driver }
    }

    pub async fn on(driver: &'static str, image: &str) -> Self {
        let cart = Self::absent(driver).await;
        cart.install(json!({"containers": [{"name": "cart", "image": image}]})).await;
        cart
    }

    fn path(&self) -> String {
        format!("apis/apps/v1/{}s", self.driver.to_lowercase())
    }

    /// Creates the workload with three ready pods. `pod` is merged over the pod spec.
    pub async fn install(&self, pod: Value) {
        let namespace = &self.member.namespace;
        let mut object = match self.driver {
            "statefulSet" => workload::stateful_set("cart", "", 3),
            "deployment" => rolling::workload("cart", "", None),
            _ => {
                rolling::add_nodes(&self.member).await;
                rolling::workload("cart", "", Some(namespace))
            }
        };
        json_patch::merge(&mut object["spec"]["template"]["spec"], &pod);
        self.member.create(&self.path(), object).await;
        self.wait_until_ready().await;
    }

    async fn wait_until_ready(&self) {
        let is_ready = |workload: &Value| {
            workload["status"]["availableReplicas"] == 3 || workload["status"]["numberAvailable"] == 3
        };
        wait_until(async || self.get().await, is_ready).await;
    }

    pub async fn get(&self) -> Value {
        self.member.get(&format!("{}/cart", self.path())).await
    }

    /// The images of the pod template, with init containers last.
    pub async fn images(&self) -> Vec<String> {
        let spec = self.get().await["spec"]["template"]["spec"].take();
        items(&spec["containers"])
            .chain(items(&spec["initContainers"]))
            .map(|container| text(&container["image"]).into())
            .collect()
    }

    pub fn create_env(&self, version: &str, mut settings: Value, extra: Value) -> TestEnv {
        json_patch::merge(&mut settings, &json!({"namespace": self.member.namespace, "name": "cart"}));
        let mut rollout = rollout(version, extra);
        rollout["driver"] = json!({self.driver: settings});
        TestEnv::new(&[&self.member], rollout)
    }

    pub fn crash(&self, version: &str) {
        self.member.inject(|faults| faults.crashing.extend([version.into()]));
    }
}

#[tokio::test]
async fn an_image_with_a_digest_needs_a_new_digest_or_unpin() {
    let [old, new, rebuilt] = ['a', 'b', 'c'].map(digest);
    for driver in DRIVERS {
        let cart = Cart::on(driver, &format!("shop/cart:1.2.3@{old}")).await;
        let env = cart.create_env("1.2.4", json!({}), json!({}));
        assert_contains_all(env.plan_blockers().await, &["Invalid", "1.2.4 has no digest", "unpin: true"]);
        for version in [format!("1.2.4@{new}"), format!("1.2.4@{rebuilt}")] {
            env.patch_rollout(json!({"version": version}));
            assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
            assert_eq!(cart.images().await, [format!("shop/cart:{version}")]);
        }
        env.run_ok("rollback cart --cluster one").await;
        assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
        assert_eq!(cart.images().await, [format!("shop/cart:1.2.4@{new}")]);
        cart.create_env("1.2.5", json!({"unpin": true}), json!({})).run_once(0).await;
        assert_eq!(cart.images().await, ["shop/cart:1.2.5"]);
    }
}

#[tokio::test]
async fn an_image_variant_is_kept_by_the_tag_key_and_never_dropped_silently() {
    let cart = Cart::on("deployment", "shop/cart:1.2.3-alpine").await;
    let env = cart.create_env("1.2.4", json!({}), json!({}));
    assert_contains_all(env.plan_blockers().await, &["Invalid", "would lose that variant"]);
    env.patch_rollout(json!({"driver": {"deployment": {"tag": "{{ to }}-alpine"}}}));
    env.run_once(0).await;
    assert_eq!(
        (cart.images().await, env.attempts().await),
        (vec!["shop/cart:1.2.4-alpine".into()], vec!["1.2.3 1.2.4 succeeded".into()])
    );
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    cart.create_env("1.2.5-bookworm", json!({}), json!({})).run_once(0).await;
    assert_eq!(cart.images().await, ["shop/cart:1.2.5-bookworm"]);
}

#[tokio::test]
async fn containers_that_share_an_image_are_upgraded_and_rolled_back_together() {
    let container = |name, image| json!({"name": name, "image": image});
    let pod = json!({
        "containers": [container("cart", "shop/cart:1.0.0"), container("worker", "shop/cart:1.0.0")],
        "initContainers": [container("migrate", "shop/cart:1.0.0"), container("wait", "shop/tools:1.0.0")],
    });
    let expected =
        |cart: &str, tools: &str| [vec![format!("shop/cart:{cart}"); 3], vec![format!("shop/tools:{tools}")]].concat();
    for driver in DRIVERS {
        let cart = Cart::absent(driver).await;
        cart.install(pod.clone()).await;
        cart.crash("1.1.0");
        let env = cart.create_env("1.1.0", json!({}), json!({}));
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed PodFaulty");
        env.run_ok("rollback cart --cluster one").await;
        assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
        assert_eq!(cart.images().await, expected("1.0.0", "1.0.0"));
        env.patch_rollout(json!({"version": "1.2.0"}));
        env.run_once(0).await;
        assert_eq!(cart.images().await, expected("1.2.0", "1.0.0"));
        let listed = cart.create_env("1.2.0", json!({"containers": ["cart", "wait"]}), json!({}));
        assert_eq!(phase_and_reason(&upgrade(&listed.run_once(0).await, "one")), "Upgraded");
        assert_eq!(cart.images().await, expected("1.2.0", "1.2.0"));
    }
}

async fn with_images(driver: &'static str, images: &[&str]) -> Cart {
    let cart = Cart::absent(driver).await;
    let containers: Vec<_> =
        ["cart", "side"].iter().zip(images).map(|(name, image)| json!({"name": name, "image": image})).collect();
    cart.install(json!({"containers": containers})).await;
    cart
}

#[tokio::test]
async fn a_rollback_restores_the_exact_images_whatever_the_driver_settings_would_write() {
    let before = [&format!("shop/cart:1.0.0-debian@{}", digest('a')), "shop/side:0.9.0"];
    let keys =
        json!({"containers": ["cart", "side"], "repository": "new/cart", "tag": "{{ to }}-alpine", "unpin": true});
    for (driver, code) in [("statefulSet", 0), ("deployment", 0), ("statefulSet", 1), ("daemonSet", 1)] {
        let cart = with_images(driver, &before).await;
        if code == 1 {
            cart.crash("1.1.0-alpine");
        }
        let env = cart.create_env("1.1.0", keys.clone(), json!({}));
        env.run_once(code).await;
        env.run_ok("rollback cart --cluster one").await;
        assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
        assert_eq!(cart.images().await, before);
    }
}

#[tokio::test]
async fn a_tag_that_would_drop_a_variant_or_downgrade_a_container_blocks_the_start() {
    let both = || json!({"containers": ["cart", "side"]});
    for (images, version, keys, expected) in [
        (&["app:stable-alpine"][..], "1.27.0", json!({}), "would lose that variant"),
        (&["app:1.0.0-management-alpine"], "1.1.0-alpine", json!({}), "would lose that variant"),
        (&["app:1.0.0-alpine", "app:1.0.0-debug"], "1.1.0-alpine", both(), "would lose its own variant"),
        (&["app:1.0.0", "app:2.0.0"], "1.1.0", both(), "2.0.0, which is later than 1.1.0"),
    ] {
        let cart = with_images("deployment", images).await;
        assert_contains_all(cart.create_env(version, keys, json!({})).plan_blockers().await, &["Invalid", expected]);
    }
}

#[tokio::test]
async fn the_tag_key_applies_without_a_version_change_and_never_doubles_a_suffix() {
    let cart = Cart::on("deployment", "shop/cart:1.0.0").await;
    for (version, tag) in [("1.0.0", "1.0.0-alpine"), ("1.1.0-alpine", "1.1.0-alpine")] {
        cart.create_env(version, json!({"tag": "{{ to }}-alpine"}), json!({})).run_once(0).await;
        assert_eq!(cart.images().await, [format!("shop/cart:{tag}")]);
    }
}

#[tokio::test]
async fn short_and_full_image_names_match_and_a_container_on_another_version_is_reported() {
    let cart = Cart::absent("deployment").await;
    let init = json!([{"name": "migrate", "image": "app:1.0.0"}, {"name": "seed", "image": "app:0.9.0"}]);
    cart.install(
        json!({"containers": [{"name": "cart", "image": "docker.io/library/app:1.0.0"}], "initContainers": init}),
    )
    .await;
    let ended = upgrade(&cart.create_env("1.1.0", json!({}), json!({})).run_once(0).await, "one");
    assert_eq!(cart.images().await, ["docker.io/library/app:1.1.0", "app:1.1.0", "app:0.9.0"]);
    assert_contains_all(&ended["warnings"], &["container seed", "stays on app:0.9.0"]);
}

#[tokio::test]
async fn a_lower_version_that_someone_has_already_set_repairs_a_failed_upgrade() {
    let cart = Cart::on("statefulSet", "shop/cart:1.0.0").await;
    cart.crash("6.6.6");
    let env = cart.create_env("6.6.6", json!({}), json!({}));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed PodFaulty");
    cart.member.set_image("helm", "shop/cart:1.0.1").await;
    env.patch_rollout(json!({"version": "1.0.1"}));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_eq!(cart.member.versions().await, ["1.0.1"; 3]);
}

#[tokio::test]
async fn a_hash_that_looks_like_a_huge_number_needs_no_quotes() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("11e4567", json!({})));
    env.write("fleet.yaml", env.read("fleet.yaml").replace("\"11e4567\"", "11e4567"));
    env.run_once(0).await;
    assert_eq!(member.versions().await, ["11e4567"; 3]);
}

#[tokio::test]
async fn versions_are_ordered_by_dates_and_commit_counts_but_not_by_hashes() {
    for (from, to, code, expected) in [
        ("2027.3.9-93a4127", "2027.3.9-15a9033", 0, "Upgraded"),
        ("1.4.0-g8812345", "1.4.0-g2204567", 0, "Upgraded"),
        ("RELEASE.2026-06-01T10-00-00Z", "RELEASE.2024-12-18T13-15-44Z", 1, "Skipped AheadOfTarget"),
        ("v2.1.0-150-gfe12ab3", "v2.1.0-40-g0c77d1e", 1, "Skipped AheadOfTarget"),
    ] {
        let member = Member::running(Backend::Simulated, "one", from).await;
        assert_eq!(
            phase_and_reason(&upgrade(&TestEnv::new(&[&member], rollout(to, json!({}))).run_once(code).await, "one")),
            expected
        );
    }
}

#[tokio::test]
async fn invalid_versions_tags_and_container_lists_are_refused() {
    let member = Member::empty(Backend::Simulated, "one").await;
    let set = |settings| json!({"driver": {"statefulSet": settings}});
    for (version, extra, expected) in [
        ("1.33.x".to_owned(), json!({}), "stands for several versions"),
        ("^1.33".into(), json!({}), "is not a version"),
        ("1.1.0@sha256:abc".into(), json!({}), "64 hexadecimal digits"),
        (
            format!("1.33.4@{}", digest('a')),
            json!({"driver": {"statefulSet": null, "command": {"upgrade": ["true"]}}}),
            "takes no digest",
        ),
        ("1.1.0".into(), set(json!({"tag": "alpine"})), "with the version in it"),
        ("1.1.0".into(), set(json!({"containers": []})), "each container once"),
        ("1.1.0".into(), set(json!({"containers": ["a"], "container": "a"})), "not both"),
    ] {
        let checked = TestEnv::new(&[&member], rollout(&version, extra)).run(&["check"]).await;
        assert_eq!(checked.code, 2, "{version}");
        assert_contains_all(checked.stderr, &[expected]);
    }
}

#[tokio::test]
async fn helm_ownership_is_reported_and_helm_can_still_upgrade_after_a_success_or_a_failure() {
    for (driver, kind) in [("deployment", "Deployment"), ("statefulSet", "StatefulSet")] {
        let cart = Cart::absent(driver).await;
        let env = cart.create_env("1.1.0", json!({}), json!({}));
        let image = "shop/cart:{{ .Values.tag }}";
        let mut object = if kind == "Deployment" {
            rolling::workload("cart", "{{ .Values.tag }}", None)
        } else {
            workload::stateful_set("cart", image, 3)
        };
        json_patch::merge(&mut object, &json!({"apiVersion": "apps/v1", "kind": kind}));
        std::fs::create_dir_all(env.path("chart/templates")).unwrap();
        env.write("chart/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}");
        env.write("chart/templates/cart.yaml", format!("{object:#}"));
        let helm = async |tag: &str| {
            let [chart, config] = ["chart", "one.kubeconfig"].map(|file| env.path(file).display().to_string());
            let line = format!(
                "upgrade --install shop {chart} --kubeconfig {config} -n {} --set tag={tag}",
                cart.member.namespace
            );
            crate::support::programs::output("helm", &line.split(' ').collect::<Vec<_>>(), "").await;
            assert_eq!(cart.images().await, [format!("shop/cart:{tag}")]);
        };
        helm("1.0.0").await;
        cart.wait_until_ready().await;
        assert_contains_all(&upgrade(&env.run_once(0).await, "one")["warnings"], &["Helm, as release shop, manages"]);
        helm("1.2.0").await;
        wait_until(async || cart.member.versions().await, |versions| *versions == ["1.2.0"; 3]).await;
        cart.crash("1.3.0");
        let second_env = cart.create_env("1.3.0", json!({}), json!({}));
        assert_eq!(phase_and_reason(&upgrade(&second_env.run_once(1).await, "one")), "Failed PodFaulty");
        helm("1.4.0").await;
    }
}
