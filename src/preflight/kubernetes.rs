//! The concerns that block an upgrade of Kubernetes itself, whichever driver makes the upgrade: kubelet skew, node
//! health, disruption budgets and removed APIs.

use kube::ResourceExt;

use super::evictions;
use crate::{
    config::waiver::{Concern, Waiver},
    domain::{
        reconcile::{preflight_result::PreflightResult, target_status::VersionPosition},
        types::{
            names::short_list,
            version::Version,
            wait::{Reason, Wait, one_line},
        },
    },
    drivers::{
        Driver,
        common::nodes::{Node, Nodes},
    },
    k8s::{error::ApiError, read::Reader},
};

const DEPRECATED_API_METRIC: &str = "apiserver_requested_deprecated_apis{";
/// Every API server has this series, so it shows that an API server has answered.
const ALWAYS_PRESENT_METRIC: &str = "apiserver_current_inflight_requests";
const UNHEALTHY_NODE_CONDITIONS: [&str; 4] = ["MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"];

/// A major and a minor number.
type MinorVersion = (u64, u64);

/// One object's part in a concern.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Evidence {
    /// The node, budget, namespace or API, as a waiver's `only` names it.
    pub subject: String,
    pub reason: Reason,
    /// What is wrong, as the rest of a sentence that begins with the subject.
    pub fact: String,
}

/// Adds a blocker to `result` for each concern that is not waived. Does nothing if the cluster needs no upgrade to
/// `to`.
pub async fn check_concerns(
    driver: &dyn Driver,
    to: &Version,
    waivers: &[&Waiver],
    reader: &mut Reader,
    result: &mut PreflightResult,
) {
    let Some(status) = &result.status else { return };
    let needs_start = matches!(status.position, VersionPosition::OtherVersion | VersionPosition::Partway { .. });
    let from = status.set_to.clone();
    if !needs_start || from.is_after(to) {
        return;
    }
    let minor = kubernetes_minor_after(&from, to, reader).await;
    let nodes = Nodes::read(reader).await;
    let check_nodes = |check: &dyn Fn(&Node) -> Option<Evidence>| {
        nodes.as_ref().map(|nodes| nodes.all.iter().filter_map(|node| check(node)).collect()).map_err(ApiError::clone)
    };
    let mut concerns = vec![
        (Concern::KubeletSkew, minor.clone().and_then(|minor| check_nodes(&|node| kubelet_skew(node, minor)))),
        (Concern::NodeHealth, check_nodes(&node_problem)),
    ];
    if driver.respects_disruption_budgets() {
        let blockers = Box::pin(evictions::drain_blockers(reader, &mut result.warnings)).await;
        concerns.push((Concern::DisruptionBudgets, blockers));
    }
    // No patch release removes an API.
    if from.major_minor() != to.major_minor() {
        let metrics = reader.client().server_metrics(&[DEPRECATED_API_METRIC, ALWAYS_PRESENT_METRIC]).await;
        concerns.push((Concern::RemovedApis, metrics.and_then(|metrics| removed_apis(&metrics, minor?))));
    }
    for (concern, evidence) in concerns {
        let evidence = evidence.unwrap_or_else(|error| {
            let fact = format!("the result is unknown: {error}");
            vec![Evidence { subject: String::new(), reason: Reason::CheckUnknown, fact }]
        });
        apply_waivers(concern, evidence, waivers, result);
    }
}

fn describe(evidence: &[Evidence]) -> String {
    short_list(evidence.iter().map(|item| format!("{} {}", item.subject, item.fact).trim().to_owned()))
}

/// Adds the waived evidence to `result` as warnings, and the rest as a blocker.
fn apply_waivers(concern: Concern, mut evidence: Vec<Evidence>, waivers: &[&Waiver], result: &mut PreflightResult) {
    for waiver in waivers.iter().filter(|waiver| waiver.concern == concern) {
        let is_waived = |item: &mut Evidence| waiver.only.as_ref().is_none_or(|only| only.contains(&item.subject));
        let waived: Vec<_> = evidence.extract_if(.., is_waived).collect();
        if !waived.is_empty() {
            let warning = one_line(&format!("{concern} is waived ({}): {}", waiver.reason, describe(&waived)));
            result.waived.push(warning.clone());
            result.warnings.push(warning);
        }
    }
    let Some(reason) = evidence.iter().map(|item| item.reason).max_by_key(|reason| reason.is_misconfiguration()) else {
        return;
    };
    let wait = Wait::new(reason, format!("{concern}: {}", describe(&evidence)));
    // A repair may start despite nodes that the last attempt has left unhealthy, but despite no other concern.
    match &mut result.status {
        Some(status) if concern != Concern::NodeHealth => status.blockers.push(wait),
        _ => result.unhealthy.push(wait),
    }
}

/// The minor version of Kubernetes that the cluster runs after the upgrade. A distribution with its own version
/// numbers, like OpenShift, moves one Kubernetes minor with each of its own minors.
async fn kubernetes_minor_after(from: &Version, to: &Version, reader: &Reader) -> Result<MinorVersion, ApiError> {
    let (from_major, from_minor) = from.major_minor().unwrap_or_default();
    let (to_major, to_minor) = to.major_minor().unwrap_or_default();
    if to_major == 1 {
        return Ok((to_major, to_minor));
    }
    let server_version = reader.client().probed_version().await?;
    let current = Version::from(server_version.as_str()).major_minor();
    let (major, minor) = current.ok_or_else(|| ApiError::unavailable("read the server's version", server_version))?;
    let minors_ahead = if from_major == to_major { to_minor.saturating_sub(from_minor) } else { 1 };
    Ok((major, minor + minors_ahead))
}

/// Tests a kubelet against Kubernetes' version skew policy, for an API server on this minor version.
fn kubelet_skew(node: &Node, (major, minor): MinorVersion) -> Option<Evidence> {
    let version = node.version();
    // A node that has reported no version is not Ready either, which `node_problem` reports.
    let (kubelet_major, kubelet_minor) = version.major_minor()?;
    let max_lag = if (kubelet_major, kubelet_minor) < (1, 25) { 2 } else { 3 };
    let fact = if (kubelet_major, kubelet_minor) > (major, minor) {
        format!("runs {version}, which is later than {major}.{minor}")
    } else if (kubelet_major, kubelet_minor + max_lag) < (major, minor) {
        format!("runs {version}, more than {max_lag} minors behind {major}.{minor}")
    } else {
        return None;
    };
    Some(Evidence { subject: node.name_any(), reason: Reason::Invalid, fact })
}

fn node_problem(node: &Node) -> Option<Evidence> {
    let condition = UNHEALTHY_NODE_CONDITIONS.into_iter().find(|kind| node.status.conditions.is_true(kind));
    let fact = if !node.is_ready() {
        "is not Ready".into()
    } else if let Some(condition) = condition {
        format!("has {condition}")
    } else if node.spec.unschedulable {
        "is cordoned".into()
    } else {
        return None;
    };
    Some(Evidence { subject: node.name_any(), reason: Reason::Unhealthy, fact })
}

/// The APIs that have been called, according to the API server's metrics, and that `minor` no longer serves.
fn removed_apis(metrics: &str, minor: MinorVersion) -> Result<Vec<Evidence>, ApiError> {
    if !metrics.lines().any(|line| line.starts_with("apiserver_")) {
        return Err(ApiError::unavailable("read the server's /metrics", "the response has no series of an API server"));
    }
    let mut calls: Vec<_> = metrics.lines().filter_map(|line| removed_api(line, minor)).collect();
    calls.sort_by(|a, b| a.subject.cmp(&b.subject));
    calls.dedup();
    Ok(calls)
}

fn removed_api(line: &str, minor: MinorVersion) -> Option<Evidence> {
    let (labels, value) = line.strip_prefix(DEPRECATED_API_METRIC)?.rsplit_once('}')?;
    // The labels' values are names and numbers, with no comma or quote.
    let label =
        |name| labels.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'));
    let removed_in = label("removed_release")?;
    if value.trim() == "0" || Version::from(removed_in).major_minor()? > minor {
        return None;
    }
    let subject = [label("resource")?, label("version")?, label("group")?].join(".").trim_end_matches('.').into();
    Some(Evidence { subject, reason: Reason::Invalid, fact: format!("has been called, and is gone in {removed_in}") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removed_releases_are_compared_as_numbers_and_a_page_with_no_api_server_series_is_an_error() {
        let line = |resource: &str, removed: &str| {
            format!(
                "{DEPRECATED_API_METRIC}group=\"a.io\",removed_release=\"{removed}\",resource=\"{resource}\",subresource=\"\",version=\"v1beta1\"}} 1\n"
            )
        };
        let metrics = [line("olds", "1.9"), line("dues", "1.32"), line("lates", "1.100"), line("keeps", "")].concat();
        let subjects: Vec<_> = removed_apis(&metrics, (1, 32)).unwrap().into_iter().map(|item| item.subject).collect();
        assert_eq!(subjects, ["dues.v1beta1.a.io", "olds.v1beta1.a.io"]);
        assert!(removed_apis("<html>Sign in</html>", (1, 32)).is_err());
    }
}
