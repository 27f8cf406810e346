//! Digests, variants, containers that share an image, and workloads that Helm owns, on the real controllers.

use fleetup::sim::{
    remote::{items, text},
    workload,
};
use serde_json::{Value, json};

use crate::{
    conformance::rolling,
    support::{
        assert_contains_all,
        lab::{TestEnv, phase_and_reason, rollout, upgrade},
        member::{Backend, Member},
        wait_until,
    },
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

    /// With three ready pods, and this merged over their spec.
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
        self.is_ready().await;
    }

    async fn is_ready(&self) {
        let is_ready = |it: &Value| it["status"]["availableReplicas"] == 3 || it["status"]["numberAvailable"] == 3;
        wait_until(async || self.get().await, is_ready).await;
    }

    pub async fn get(&self) -> Value {
        self.member.get(&format!("{}/cart", self.path())).await
    }

    /// Those of its template, init containers last.
    pub async fn images(&self) -> Vec<String> {
        let spec = self.get().await["spec"]["template"]["spec"].take();
        items(&spec["containers"]).chain(items(&spec["initContainers"])).map(|it| text(&it["image"]).into()).collect()
    }

    pub fn lab(&self, version: &str, mut settings: Value, more: Value) -> TestEnv {
        json_patch::merge(&mut settings, &json!({"namespace": self.member.namespace, "name": "cart"}));
        let mut rollout = rollout(version, more);
        rollout["driver"] = json!({self.driver: settings});
        TestEnv::new(&[&self.member], rollout)
    }

    pub fn crash(&self, version: &str) {
        self.member.inject(|faults| faults.crashing.extend([version.into()]));
    }
}

#[tokio::test]
async fn a_pinned_image_stays_pinned_or_is_invalid() {
    let [old, new, rebuilt] = ['a', 'b', 'c'].map(digest);
    for driver in DRIVERS {
        let cart = Cart::on(driver, &format!("shop/cart:1.2.3@{old}")).await;
        let lab = cart.lab("1.2.4", json!({}), json!({}));
        assert_contains_all(lab.plan_blockers().await, &["Invalid", "1.2.4 has no digest", "unpin: true"]);
        for version in [format!("1.2.4@{new}"), format!("1.2.4@{rebuilt}")] {
            lab.patch_rollout(json!({"version": version}));
            assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
            assert_eq!(cart.images().await, [format!("shop/cart:{version}")]);
        }
        lab.run_ok("rollback cart --cluster one").await;
        assert_eq!(upgrade(&lab.run_once(1).await, "one")["phase"], "RolledBack");
        assert_eq!(cart.images().await, [format!("shop/cart:1.2.4@{new}")]);
        cart.lab("1.2.5", json!({"unpin": true}), json!({})).run_once(0).await;
        assert_eq!(cart.images().await, ["shop/cart:1.2.5"]);
    }
}

#[tokio::test]
async fn a_variant_is_kept_by_tag_and_never_lost() {
    let cart = Cart::on("deployment", "shop/cart:1.2.3-alpine").await;
    let lab = cart.lab("1.2.4", json!({}), json!({}));
    assert_contains_all(lab.plan_blockers().await, &["Invalid", "would lose that variant"]);
    lab.patch_rollout(json!({"driver": {"deployment": {"tag": "{{ to }}-alpine"}}}));
    lab.run_once(0).await;
    assert_eq!(
        (cart.images().await, lab.attempts().await),
        (vec!["shop/cart:1.2.4-alpine".into()], vec!["1.2.3 1.2.4 succeeded".into()])
    );
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
    cart.lab("1.2.5-bookworm", json!({}), json!({})).run_once(0).await;
    assert_eq!(cart.images().await, ["shop/cart:1.2.5-bookworm"]);
}

#[tokio::test]
async fn containers_that_share_the_image_move_and_go_back_together() {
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
        let lab = cart.lab("1.1.0", json!({}), json!({}));
        assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed PodFaulty");
        lab.run_ok("rollback cart --cluster one").await;
        assert_eq!(upgrade(&lab.run_once(1).await, "one")["phase"], "RolledBack");
        assert_eq!(cart.images().await, expected("1.0.0", "1.0.0"));
        lab.patch_rollout(json!({"version": "1.2.0"}));
        lab.run_once(0).await;
        assert_eq!(cart.images().await, expected("1.2.0", "1.0.0"));
        let listed = cart.lab("1.2.0", json!({"containers": ["cart", "wait"]}), json!({}));
        assert_eq!(phase_and_reason(&upgrade(&listed.run_once(0).await, "one")), "Upgraded");
        assert_eq!(cart.images().await, expected("1.2.0", "1.2.0"));
    }
}

async fn with_images(driver: &'static str, images: &[&str]) -> Cart {
    let cart = Cart::absent(driver).await;
    let containers: Vec<_> =
        ["cart", "side"].iter().zip(images).map(|(name, it)| json!({"name": name, "image": it})).collect();
    cart.install(json!({"containers": containers})).await;
    cart
}

#[tokio::test]
async fn a_rollback_restores_the_very_images_whatever_the_keys_would_write() {
    let before = [&format!("shop/cart:1.0.0-debian@{}", digest('a')), "shop/side:0.9.0"];
    let keys =
        json!({"containers": ["cart", "side"], "repository": "new/cart", "tag": "{{ to }}-alpine", "unpin": true});
    for (driver, code) in [("statefulSet", 0), ("deployment", 0), ("statefulSet", 1), ("daemonSet", 1)] {
        let cart = with_images(driver, &before).await;
        if code == 1 {
            cart.crash("1.1.0-alpine");
        }
        let lab = cart.lab("1.1.0", keys.clone(), json!({}));
        lab.run_once(code).await;
        lab.run_ok("rollback cart --cluster one").await;
        assert_eq!(upgrade(&lab.run_once(1).await, "one")["phase"], "RolledBack");
        assert_eq!(cart.images().await, before);
    }
}

#[tokio::test]
async fn what_a_tag_would_lose_or_take_down_holds_the_start() {
    let both = || json!({"containers": ["cart", "side"]});
    for (images, version, keys, said) in [
        (&["app:stable-alpine"][..], "1.27.0", json!({}), "would lose that variant"),
        (&["app:1.0.0-management-alpine"], "1.1.0-alpine", json!({}), "would lose that variant"),
        (&["app:1.0.0-alpine", "app:1.0.0-debug"], "1.1.0-alpine", both(), "would lose its own variant"),
        (&["app:1.0.0", "app:2.0.0"], "1.1.0", both(), "2.0.0, which is later than 1.1.0"),
    ] {
        let cart = with_images("deployment", images).await;
        assert_contains_all(cart.lab(version, keys, json!({})).plan_blockers().await, &["Invalid", said]);
    }
}

#[tokio::test]
async fn tag_counts_on_the_same_version_too_and_is_never_doubled() {
    let cart = Cart::on("deployment", "shop/cart:1.0.0").await;
    for (version, tag) in [("1.0.0", "1.0.0-alpine"), ("1.1.0-alpine", "1.1.0-alpine")] {
        cart.lab(version, json!({"tag": "{{ to }}-alpine"}), json!({})).run_once(0).await;
        assert_eq!(cart.images().await, [format!("shop/cart:{tag}")]);
    }
}

#[tokio::test]
async fn an_image_is_shared_under_its_long_name_too_and_a_container_that_stays_behind_is_named() {
    let cart = Cart::absent("deployment").await;
    let init = json!([{"name": "migrate", "image": "app:1.0.0"}, {"name": "seed", "image": "app:0.9.0"}]);
    cart.install(
        json!({"containers": [{"name": "cart", "image": "docker.io/library/app:1.0.0"}], "initContainers": init}),
    )
    .await;
    let ended = upgrade(&cart.lab("1.1.0", json!({}), json!({})).run_once(0).await, "one");
    assert_eq!(cart.images().await, ["docker.io/library/app:1.1.0", "app:1.1.0", "app:0.9.0"]);
    assert_contains_all(&ended["warnings"], &["container seed", "stays on app:0.9.0"]);
}

#[tokio::test]
async fn a_lower_fix_that_someone_has_set_already_is_a_repair() {
    let cart = Cart::on("statefulSet", "shop/cart:1.0.0").await;
    cart.crash("6.6.6");
    let lab = cart.lab("6.6.6", json!({}), json!({}));
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed PodFaulty");
    cart.member.set_image("helm", "shop/cart:1.0.1").await;
    lab.patch_rollout(json!({"version": "1.0.1"}));
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
    assert_eq!(cart.member.versions().await, ["1.0.1"; 3]);
}

#[tokio::test]
async fn a_hash_that_looks_like_a_huge_number_needs_no_quotes() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("11e4567", json!({})));
    lab.write("fleet.yaml", lab.read("fleet.yaml").replace("\"11e4567\"", "11e4567"));
    lab.run_once(0).await;
    assert_eq!(member.versions().await, ["11e4567"; 3]);
}

#[tokio::test]
async fn hashes_have_no_order_and_dates_and_counts_have() {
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
async fn what_is_no_version_or_no_tag_is_refused() {
    let member = Member::empty(Backend::Simulated, "one").await;
    let set = |settings| json!({"driver": {"statefulSet": settings}});
    for (version, more, said) in [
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
        let checked = TestEnv::new(&[&member], rollout(&version, more)).run(&["check"]).await;
        assert_eq!(checked.code, 2, "{version}");
        assert_contains_all(checked.stderr, &[said]);
    }
}

#[tokio::test]
async fn helm_is_named_and_its_next_upgrade_works_after_a_success_and_after_a_failure() {
    for (driver, kind) in [("deployment", "Deployment"), ("statefulSet", "StatefulSet")] {
        let cart = Cart::absent(driver).await;
        let lab = cart.lab("1.1.0", json!({}), json!({}));
        let image = "shop/cart:{{ .Values.tag }}";
        let mut object = if kind == "Deployment" {
            rolling::workload("cart", "{{ .Values.tag }}", None)
        } else {
            workload::stateful_set("cart", image, 3)
        };
        json_patch::merge(&mut object, &json!({"apiVersion": "apps/v1", "kind": kind}));
        std::fs::create_dir_all(lab.path("chart/templates")).unwrap();
        lab.write("chart/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}");
        lab.write("chart/templates/cart.yaml", format!("{object:#}"));
        let helm = async |tag: &str| {
            let [chart, config] = ["chart", "one.kubeconfig"].map(|file| lab.path(file).display().to_string());
            let line = format!(
                "upgrade --install shop {chart} --kubeconfig {config} -n {} --set tag={tag}",
                cart.member.namespace
            );
            crate::support::programs::output("helm", &line.split(' ').collect::<Vec<_>>(), "").await;
            assert_eq!(cart.images().await, [format!("shop/cart:{tag}")]);
        };
        helm("1.0.0").await;
        cart.is_ready().await;
        assert_contains_all(&upgrade(&lab.run_once(0).await, "one")["warnings"], &["Helm, as release shop, manages"]);
        helm("1.2.0").await;
        wait_until(async || cart.member.versions().await, |versions| *versions == ["1.2.0"; 3]).await;
        cart.crash("1.3.0");
        let daemon_lab = cart.lab("1.3.0", json!({}), json!({}));
        assert_eq!(phase_and_reason(&upgrade(&daemon_lab.run_once(1).await, "one")), "Failed PodFaulty");
        helm("1.4.0").await;
    }
}
