//! The demo's scenario: its simulated fleet, and the expected result for each cluster.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use crate::{
    api::status::Status,
    domain::{
        run::RunPhase,
        schedule::time_after,
        types::{version::Stream, wait::Reason},
        upgrade::Phase,
    },
    sim::{
        Faults,
        fleet::{Distribution, SimClusterSpec},
    },
};

const CART_VERSION: &str = "1.4.2";
/// For each cluster whose Kubernetes is upgraded too: its distribution, its first version, and the size of its upgrade.
const KUBERNETES_RELEASES: [(Distribution, &str, Stream); 4] = [
    (Distribution::Openshift, "4.18.30", Stream::Y),
    (Distribution::ClusterApi, "v1.33.4", Stream::Y),
    (Distribution::K3s, "v1.34.1+k3s1", Stream::Z),
    (Distribution::Openshift, "4.19.1", Stream::Z),
];
/// The version of `kube-system/dns` that every cluster starts on.
const GOOD_DNS: &str = "1";
/// The version of `kube-system/dns` that crashes during the soak.
const BAD_DNS: &str = "2";
/// Well after the upgrade has succeeded, and well before its soak would end.
const DNS_CRASHES_AFTER_MS: u32 = 15_000;
/// The number of clusters in the rollout `dns`: one canary, and the rest in production.
const DNS_CLUSTERS: usize = 5;
const REGIONS: [&str; 3] = ["eu", "us", "ap"];

/// Production is upgraded in about this many batches, however many clusters there are.
const PRODUCTION_BATCHES: usize = 4;

/// How long after the start the window of region `ap` opens.
const WINDOW_OPENS_AFTER: Duration = Duration::from_secs(28);

/// What happens to a cluster in the rollout `cart`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExpectedResult {
    Minor,
    Patch,
    Crashes,
    Unreachable,
    AlreadyUpToDate,
}

struct DemoCluster {
    name: String,
    region: &'static str,
    is_canary: bool,
    expected: ExpectedResult,
    kubernetes: Option<(Distribution, &'static str, Stream)>,
}

/// The demo's clusters.
pub struct DemoScenario(Vec<DemoCluster>);

/// The version of `cart` in a release. Release 0 is the scenario's own version, and every third release is a minor one.
pub fn version(release: u32) -> String {
    format!("1.{}.{}", 4 + release.div_ceil(3), (release + 2) % 3)
}

/// The source of `cart` once `release` has been published. A pre-release and a major release are not taken. The script
/// needs no program but the shell.
pub fn releases_script(release: u32) -> String {
    let releases = (release.saturating_sub(10)..=release).map(version);
    releases.chain(["1.999.0-rc.1".into(), "2.0.0".into()]).map(|version| format!("echo {version}\n")).collect()
}

impl DemoScenario {
    pub fn new(clusters: usize) -> Self {
        let cluster = |index: usize| {
            let expected = match index {
                _ if index == (clusters / 3).max(2) => ExpectedResult::Crashes,
                _ if index == (clusters * 2 / 3).max(3) => ExpectedResult::Unreachable,
                _ if index + 1 == clusters && index > 3 => ExpectedResult::AlreadyUpToDate,
                _ if index.is_multiple_of(2) => ExpectedResult::Minor,
                _ => ExpectedResult::Patch,
            };
            let region = REGIONS[index % REGIONS.len()];
            let width = clusters.to_string().len();
            // No canary is in region `ap`, so the canaries do not wait for a window.
            let is_canary = index < (clusters / 7).max(2) && region != "ap";
            DemoCluster {
                name: format!("shop-{:0width$}-{region}", index + 1),
                region,
                is_canary,
                expected,
                kubernetes: None,
            }
        };
        let mut demo_clusters: Vec<_> = (0..clusters).map(cluster).collect();
        // Kubernetes is upgraded on the last clusters, which have time for that while the canaries soak.
        let candidates = demo_clusters
            .iter_mut()
            .rev()
            .filter(|cluster| cluster.region != "ap" && cluster.expected != ExpectedResult::Unreachable);
        for (cluster, release) in candidates.zip(KUBERNETES_RELEASES) {
            cluster.kubernetes = Some(release);
        }
        Self(demo_clusters)
    }

    pub fn cluster_with(&self, expected: ExpectedResult) -> Option<&str> {
        self.0.iter().find(|cluster| cluster.expected == expected).map(|cluster| cluster.name.as_str())
    }

    /// The clusters of the rollout `dns`. The first is its only canary.
    fn dns_clusters(&self) -> impl Iterator<Item = &str> {
        let production = self.0.iter().filter(|cluster| {
            !cluster.is_canary && cluster.region != "ap" && cluster.expected != ExpectedResult::Unreachable
        });
        self.0.first().into_iter().chain(production).take(DNS_CLUSTERS).map(|cluster| cluster.name.as_str())
    }

    /// Tells the user what is about to happen.
    pub fn description(&self) -> String {
        let mut lines = vec![
            format!(
                "The StatefulSet shop/cart follows its releases to {CART_VERSION}: a minor (y) upgrade on some clusters, a patch (z) on others."
            ),
            "The canaries go first and soak. Production then waits for an approval, and region ap for its window."
                .into(),
        ];
        if let Some(name) = self.cluster_with(ExpectedResult::Crashes) {
            lines.push(format!("On {name} the new version crashes, and is rolled back."));
        }
        if let Some(name) = self.cluster_with(ExpectedResult::Unreachable) {
            lines.push(format!("{name} is unreachable, so it is deferred, and will be upgraded later."));
        }
        if let Some(name) = self.dns_clusters().next() {
            lines.push(format!(
                "dns {BAD_DNS} succeeds on the canary {name}, and crashes during the soak. It is rolled back, and \
                 production never gets it."
            ));
        }
        let mut kubernetes_clusters = Vec::new();
        for cluster in &self.0 {
            if let Some((distribution, _, stream)) = cluster.kubernetes {
                kubernetes_clusters.push(format!("{} ({distribution}, {stream})", cluster.name));
            }
        }
        lines.push(format!("One more rollout upgrades Kubernetes itself, on {}.", kubernetes_clusters.join(", ")));
        lines.join("\n")
    }

    pub fn cluster_specs(&self) -> Vec<SimClusterSpec> {
        let cluster_spec = |DemoCluster { name, expected, kubernetes, .. }: &DemoCluster| SimClusterSpec {
            distribution: kubernetes.map(|(distribution, release, _)| (distribution, release)),
            name: name.clone(),
            version: match expected {
                ExpectedResult::Minor | ExpectedResult::Unreachable => "1.3.7",
                ExpectedResult::Patch | ExpectedResult::Crashes => "1.4.0",
                ExpectedResult::AlreadyUpToDate => CART_VERSION,
            },
            faults: Faults {
                down: *expected == ExpectedResult::Unreachable,
                crashing: if *expected == ExpectedResult::Crashes {
                    (0..1000).step_by(5).map(version).collect()
                } else {
                    Default::default()
                },
                crashing_after_ms: [(BAD_DNS.into(), DNS_CRASHES_AFTER_MS)].into(),
                pod_start_ms: fastrand::u32(1200..2200),
                pod_stop_ms: 400,
                ..Faults::default()
            },
        };
        self.0.iter().map(cluster_spec).collect()
    }

    pub fn fleet_file(&self, now: Timestamp) -> String {
        let cluster = |DemoCluster { name, region, is_canary, kubernetes, .. }: &DemoCluster| {
            let env = if *is_canary { "canary" } else { "prod" };
            let distribution = kubernetes.map_or("other".into(), |(distribution, ..)| distribution.to_string());
            let labels = json!({"env": env, "region": region, "distribution": distribution});
            format!("  - {{name: {name}, kubeconfig: kubeconfig, labels: {labels}}}")
        };
        let opens = time_after(now, WINDOW_OPENS_AFTER);
        format!(
            include_str!("fleet.yaml"),
            clusters = self.0.iter().map(cluster).collect::<Vec<_>>().join("\n"),
            bad_dns = BAD_DNS,
            // The smallest fleets have nothing but canaries.
            allow_empty = if self.dns_clusters().count() == 1 { ", allowEmpty: true" } else { "" },
            dns_clusters = self.dns_clusters().collect::<Vec<_>>().join(", "),
            opens = opens.strftime("%H:%M:%S"),
            closes = time_after(opens, Duration::from_hours(8)).strftime("%H:%M"),
            max_concurrent = self.0.len().div_ceil(PRODUCTION_BATCHES),
            per_region = self.0.len().div_ceil(7),
        )
    }

    /// One message for each cluster that did not end as expected.
    pub fn unexpected_results(&self, status: &Status) -> Vec<String> {
        let upgrades: std::collections::HashMap<_, _> = status
            .upgrades()
            .map(|(rollout, upgrade)| ((rollout.name.as_str(), upgrade.cluster.as_str()), upgrade))
            .collect();
        let unexpected_result = |DemoCluster { name, expected, kubernetes, .. }: &DemoCluster| {
            let found = upgrades.get(&("kubernetes", name.as_str())).map(|upgrade| (upgrade.phase, upgrade.stream));
            if found != kubernetes.map(|(.., stream)| (Phase::Upgraded, stream)) {
                return Some(format!("Kubernetes on {name} is not upgraded"));
            }
            let Some(upgrade) = upgrades.get(&("cart", name.as_str())) else {
                return Some(format!("{name} has no upgrade"));
            };
            let is_as_expected = match expected {
                ExpectedResult::Minor => (upgrade.phase, upgrade.stream) == (Phase::Upgraded, Stream::Y),
                ExpectedResult::Patch => (upgrade.phase, upgrade.stream) == (Phase::Upgraded, Stream::Z),
                ExpectedResult::Crashes => upgrade.phase == Phase::RolledBack,
                ExpectedResult::Unreachable => upgrade.phase == Phase::Deferred,
                ExpectedResult::AlreadyUpToDate => upgrade.phase == Phase::UpToDate,
            };
            if is_as_expected { None } else { Some(format!("{name} is {} {}", upgrade.phase, upgrade.reason)) }
        };
        self.0.iter().filter_map(unexpected_result).chain(self.unexpected_dns_results(status)).collect()
    }

    fn unexpected_dns_results(&self, status: &Status) -> Vec<String> {
        let Some(rollout) = status.rollouts.iter().find(|rollout| rollout.name.as_str() == "dns") else {
            return vec!["there is no rollout dns".into()];
        };
        let mut unexpected_results = Vec::new();
        if rollout.phase != RunPhase::Halted {
            unexpected_results.push(format!("dns is {}", rollout.phase));
        }
        for (index, name) in self.dns_clusters().enumerate() {
            let Some(upgrade) = rollout.upgrades.iter().find(|upgrade| upgrade.cluster.as_str() == name) else {
                unexpected_results.push(format!("{name} has no upgrade of dns"));
                continue;
            };
            let is_as_expected = if index == 0 {
                upgrade.phase == Phase::RolledBack && upgrade.reason == Reason::SoakFailed.to_string()
            } else {
                upgrade.phase == Phase::Pending && upgrade.started_at.is_none()
            };
            if !is_as_expected || upgrade.running.as_ref().is_none_or(|running| running.as_str() != GOOD_DNS) {
                unexpected_results.push(format!("dns on {name} is {} {}", upgrade.phase, upgrade.reason));
            }
        }
        unexpected_results
    }
}
