//! A made-up graph of updates.

use serde_json::{Value, json};

use crate::domain::types::{names::short_hash, version::Version};

const RELEASES: [&str; 9] = ["4.18.10", "4.18.30", "4.19.1", "4.19.5", "4.19.7", "4.20.2", "4.22.3", "4.22.9", "5.0.1"];
/// A conditional update, and its risks.
const CONDITIONAL_UPDATE: (&str, [&str; 2]) = ("4.19.7", ["SlowStorage", "OldNetworkPlugin"]);

pub fn image(release: &str) -> String {
    format!("registry.test/release@sha256:{}", short_hash(release).repeat(8))
}

/// Returns the channels that contain the release. The stable channel of the release's own minor version comes first.
pub fn channels(release: &str) -> Vec<String> {
    match Version::from(release).major_minor().unwrap_or_default() {
        (4, 22) => vec!["stable-4.22".into(), "stable-5.0".into()],
        (major, minor) => {
            let next = [format!("stable-{major}.{}", minor + 1), format!("eus-{major}.{}", minor + 2 - minor % 2)];
            let own = (minor % 2 == 0).then(|| format!("eus-{major}.{minor}"));
            [format!("stable-{major}.{minor}")].into_iter().chain(next).chain(own).collect()
        }
    }
}

pub fn release(version: &str) -> Value {
    json!({"version": version, "image": image(version), "channels": channels(version)})
}

/// Returns the recommended updates and the conditional updates.
pub fn updates(from: &str, channel: &str) -> (Vec<Value>, Vec<Value>) {
    let from = Version::from(from);
    let is_edge = |to: &&str| {
        let to = Version::from(*to);
        to.is_after(&from) && !from.skips_minor_to(&to) && channels(to.as_str()).iter().any(|known| known == channel)
    };
    let (risky, plain): (Vec<_>, Vec<_>) =
        RELEASES.into_iter().filter(is_edge).partition(|to| *to == CONDITIONAL_UPDATE.0);
    let risks = CONDITIONAL_UPDATE.1.map(|name| {
        json!({"name": name, "url": format!("https://issues.test/{name}"), "message": "It may apply.", "matchingRules": [{"type": "Always"}]})
    });
    (
        plain.into_iter().map(release).collect(),
        risky.into_iter().map(|to| json!({"release": release(to), "risks": risks})).collect(),
    )
}
