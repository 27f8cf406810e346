//! The demo's fleet, and what should become of each cluster.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use crate::{
    domain::{schedule::later, status::Status, upgrade::Phase, version::Stream},
    sim::{
        Faults,
        fleet::{Blueprint, Distribution},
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
            Player { name: format!("shop-{:0width$}-{region}", index + 1), region, part, kubernetes: None }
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
        let mixed = self
            .0
            .iter()
            .filter_map(|it| it.kubernetes.map(|(kind, _, stream)| format!("{} ({kind}, {stream})", it.name)));
        lines
            .push(format!("One more rollout upgrades Kubernetes itself, on {}.", mixed.collect::<Vec<_>>().join(", ")));
        lines.join("\n")
    }

    pub fn blueprints(&self) -> Vec<Blueprint> {
        let blueprint = |Player { name, part, kubernetes, .. }: &Player| Blueprint {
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
                pod_start_ms: fastrand::u32(1200..2200),
                pod_stop_ms: 400,
                ..Faults::default()
            },
        };
        self.0.iter().map(blueprint).collect()
    }

    pub fn fleet_file(&self, release: u32, now: Timestamp) -> String {
        let cluster = |(index, Player { name, region, kubernetes, .. }): (usize, &Player)| {
            // The canaries have no window to wait for.
            let is_canary = index < (self.0.len() / 7).max(2) && *region != "ap";
            let (env, distribution) = (
                if is_canary { "canary" } else { "prod" },
                kubernetes.map_or("other".into(), |(kind, ..)| kind.to_string()),
            );
            let labels = json!({"env": env, "region": region, "distribution": distribution});
            format!("  - {{name: {name}, kubeconfig: kubeconfig, labels: {labels}}}")
        };
        let opens = later(now, UNTIL_NIGHT);
        format!(
            include_str!("fleet.yaml"),
            clusters = self.0.iter().enumerate().map(cluster).collect::<Vec<_>>().join("\n"),
            version = version(release),
            opens = opens.strftime("%H:%M:%S"),
            closes = later(opens, Duration::from_hours(8)).strftime("%H:%M"),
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
        self.0.iter().filter_map(surprise).collect()
    }
}
