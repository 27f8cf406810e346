//! The demo's fleet, and what should become of each cluster.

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

const VERSION: &str = "1.4.2";
/// What the clusters run whose Kubernetes is upgraded too, and how far behind that is.
const RELEASES: [(Distribution, &str, Stream); 4] = [
    (Distribution::Openshift, "4.18.30", Stream::Y),
    (Distribution::ClusterApi, "v1.33.4", Stream::Y),
    (Distribution::K3s, "v1.34.1+k3s1", Stream::Z),
    (Distribution::Openshift, "4.19.1", Stream::Z),
];
/// The version of `kube-system/dns` that every cluster begins on, and the one that goes bad.
const GOOD_DNS: &str = "1";
const BAD_DNS: &str = "2";
/// Well after the upgrade has succeeded, and well before its soak would end.
const DNS_CRASHES_AFTER_MS: u32 = 15_000;
/// One canary, and production.
const DNS_CLUSTERS: usize = 5;
const REGIONS: [&str; 3] = ["eu", "us", "ap"];

/// Production goes in about this many turns, however many clusters there are.
const TURNS: usize = 4;

const UNTIL_NIGHT: Duration = Duration::from_secs(28);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Minor,
    Patch,
    Crashes,
    Unreachable,
    AlreadyThere,
}

struct Player {
    name: String,
    region: &'static str,
    is_canary: bool,
    part: Part,
    kubernetes: Option<(Distribution, &'static str, Stream)>,
}

pub struct Story(Vec<Player>);

/// The story's own version comes first. Every third after it is a minor.
pub fn version(release: u32) -> String {
    format!("1.{}.{}", 4 + release.div_ceil(3), (release + 2) % 3)
}

impl Story {
    pub fn new(clusters: usize) -> Self {
        let player = |index: usize| {
            let part = match index {
                _ if index == (clusters / 3).max(2) => Part::Crashes,
                _ if index == (clusters * 2 / 3).max(3) => Part::Unreachable,
                _ if index + 1 == clusters && index > 3 => Part::AlreadyThere,
                _ if index.is_multiple_of(2) => Part::Minor,
                _ => Part::Patch,
            };
            let (region, width) = (REGIONS[index % REGIONS.len()], clusters.to_string().len());
            // The canaries have no window to wait for.
            let is_canary = index < (clusters / 7).max(2) && region != "ap";
            Player { name: format!("shop-{:0width$}-{region}", index + 1), region, is_canary, part, kubernetes: None }
        };
        let mut players: Vec<_> = (0..clusters).map(player).collect();
        // From the end, so that they have the time while the canaries soak.
        let free = players.iter_mut().rev().filter(|it| it.region != "ap" && it.part != Part::Unreachable);
        free.zip(RELEASES).for_each(|(player, release)| player.kubernetes = Some(release));
        Self(players)
    }

    pub fn who(&self, part: Part) -> Option<&str> {
        self.0.iter().find(|player| player.part == part).map(|player| player.name.as_str())
    }

    /// The clusters of the rollout `dns`. The first is its only canary.
    fn dns_clusters(&self) -> impl Iterator<Item = &str> {
        let production = self.0.iter().filter(|it| !it.is_canary && it.region != "ap" && it.part != Part::Unreachable);
        self.0.first().into_iter().chain(production).take(DNS_CLUSTERS).map(|player| player.name.as_str())
    }

    pub fn told(&self) -> String {
        let mut lines = vec![format!(
            "The StatefulSet shop/cart moves to {VERSION}: a minor (y) upgrade on some clusters, a patch (z) on others."
        )];
        lines.push(
            "The canaries go first and soak. Production then needs an approval, and region ap its window.".into(),
        );
        lines.extend(
            self.who(Part::Crashes).map(|name| format!("On {name} the new version crashes, and is rolled back.")),
        );
        lines.extend(
            self.who(Part::Unreachable)
                .map(|name| format!("{name} is unreachable, and is left behind to catch up later.")),
        );
        lines.extend(self.dns_clusters().next().map(|name| {
            format!(
                "dns {BAD_DNS} succeeds on the canary {name}, and crashes during the soak. It is rolled back, and production never gets it."
            )
        }));
        let mixed = self
            .0
            .iter()
            .filter_map(|it| it.kubernetes.map(|(kind, _, stream)| format!("{} ({kind}, {stream})", it.name)));
        lines
            .push(format!("One more rollout upgrades Kubernetes itself, on {}.", mixed.collect::<Vec<_>>().join(", ")));
        lines.join("\n")
    }

    pub fn blueprints(&self) -> Vec<SimClusterSpec> {
        let blueprint = |Player { name, part, kubernetes, .. }: &Player| SimClusterSpec {
            distribution: kubernetes.map(|(distribution, release, _)| (distribution, release)),
            name: name.clone(),
            version: match part {
                Part::Minor | Part::Unreachable => "1.3.7",
                Part::Patch | Part::Crashes => "1.4.0",
                Part::AlreadyThere => VERSION,
            },
            faults: Faults {
                down: *part == Part::Unreachable,
                crashing: (0..1000).step_by(5).filter(|_| *part == Part::Crashes).map(version).collect(),
                crashing_after_ms: [(BAD_DNS.into(), DNS_CRASHES_AFTER_MS)].into(),
                pod_start_ms: fastrand::u32(1200..2200),
                pod_stop_ms: 400,
                ..Faults::default()
            },
        };
        self.0.iter().map(blueprint).collect()
    }

    pub fn fleet_file(&self, release: u32, now: Timestamp) -> String {
        let cluster = |Player { name, region, is_canary, kubernetes, .. }: &Player| {
            let (env, distribution) = (
                if *is_canary { "canary" } else { "prod" },
                kubernetes.map_or("other".into(), |(kind, ..)| kind.to_string()),
            );
            let labels = json!({"env": env, "region": region, "distribution": distribution});
            format!("  - {{name: {name}, kubeconfig: kubeconfig, labels: {labels}}}")
        };
        let opens = time_after(now, UNTIL_NIGHT);
        format!(
            include_str!("fleet.yaml"),
            clusters = self.0.iter().map(cluster).collect::<Vec<_>>().join("\n"),
            version = version(release),
            bad_dns = BAD_DNS,
            // The smallest fleets have nothing but canaries.
            allow_empty = if self.dns_clusters().count() == 1 { ", allowEmpty: true" } else { "" },
            dns_clusters = self.dns_clusters().collect::<Vec<_>>().join(", "),
            opens = opens.strftime("%H:%M:%S"),
            closes = time_after(opens, Duration::from_hours(8)).strftime("%H:%M"),
            max_concurrent = self.0.len().div_ceil(TURNS),
            per_region = self.0.len().div_ceil(7),
        )
    }

    /// Each cluster that did not end as told.
    pub fn surprises(&self, status: &Status) -> Vec<String> {
        let upgrades: std::collections::HashMap<_, _> =
            status.upgrades().map(|(rollout, it)| ((rollout.name.as_str(), it.cluster.as_str()), it)).collect();
        let surprise = |Player { name, part, kubernetes, .. }: &Player| {
            let found = upgrades.get(&("kubernetes", name.as_str())).map(|it| (it.phase, it.stream));
            if found != kubernetes.map(|(.., stream)| (Phase::Upgraded, stream)) {
                return Some(format!("Kubernetes on {name} is not upgraded"));
            }
            let Some(upgrade) = upgrades.get(&("cart", name.as_str())) else {
                return Some(format!("{name} has no upgrade"));
            };
            let as_told = match part {
                Part::Minor => (upgrade.phase, upgrade.stream) == (Phase::Upgraded, Stream::Y),
                Part::Patch => (upgrade.phase, upgrade.stream) == (Phase::Upgraded, Stream::Z),
                Part::Crashes => upgrade.phase == Phase::RolledBack,
                Part::Unreachable => upgrade.phase == Phase::Deferred,
                Part::AlreadyThere => upgrade.phase == Phase::UpToDate,
            };
            (!as_told).then(|| format!("{name} is {} {}", upgrade.phase, upgrade.reason))
        };
        self.0.iter().filter_map(surprise).chain(self.dns_surprises(status)).collect()
    }

    fn dns_surprises(&self, status: &Status) -> Vec<String> {
        let Some(rollout) = status.rollouts.iter().find(|rollout| rollout.name.as_str() == "dns") else {
            return vec!["there is no rollout dns".into()];
        };
        let mut surprises = Vec::new();
        if rollout.phase != RunPhase::Halted {
            surprises.push(format!("dns is {}", rollout.phase));
        }
        for (index, name) in self.dns_clusters().enumerate() {
            let Some(upgrade) = rollout.upgrades.iter().find(|upgrade| upgrade.cluster.as_str() == name) else {
                surprises.push(format!("{name} has no upgrade of dns"));
                continue;
            };
            let ended_as_told = if index == 0 {
                upgrade.phase == Phase::RolledBack && upgrade.reason == Reason::SoakFailed.to_string()
            } else {
                upgrade.phase == Phase::Pending && upgrade.started_at.is_none()
            };
            if !ended_as_told || upgrade.running.as_ref().is_none_or(|running| running.as_str() != GOOD_DNS) {
                surprises.push(format!("dns on {name} is {} {}", upgrade.phase, upgrade.reason));
            }
        }
        surprises
    }
}
