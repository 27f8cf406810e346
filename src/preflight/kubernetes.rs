//! What stands against an upgrade of Kubernetes itself, whichever driver makes it.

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

const GAUGE: &str = "apiserver_requested_deprecated_apis{";
/// Shows that it is an API server which has answered.
const ALWAYS_THERE: &str = "apiserver_current_inflight_requests";
const PRESSURES: [&str; 4] = ["MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"];

/// A major and a minor number.
type MinorVersion = (u64, u64);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Evidence {
    /// What a waiver's `only` names.
    pub subject: String,
    pub reason: Reason,
    pub fact: String,
}

/// Adds to `finding`, unless its target needs no start.
pub async fn check_concerns(
    driver: &dyn Driver,
    to: &Version,
    waivers: &[&Waiver],
    reader: &mut Reader,
    finding: &mut PreflightResult,
) {
    let survey = finding
        .status
        .as_ref()
        .filter(|it| matches!(it.position, VersionPosition::OtherVersion | VersionPosition::Partway { .. }));
    let Some(from) = survey.map(|survey| survey.set_to.clone()).filter(|from| !from.is_after(to)) else { return };
    let (release, nodes) = (release(&from, to, reader).await, Nodes::read(reader).await);
    let of_nodes = |judge: &dyn Fn(&Node) -> Option<Evidence>| {
        nodes.as_ref().map(|nodes| nodes.all.iter().filter_map(|node| judge(node)).collect()).map_err(ApiError::clone)
    };
    let mut results = vec![
        (Concern::KubeletSkew, release.clone().and_then(|release| of_nodes(&|node| skew(node, release)))),
        (Concern::NodeHealth, of_nodes(&health)),
    ];
    if driver.respects_disruption_budgets() {
        results
            .push((Concern::DisruptionBudgets, Box::pin(evictions::of_cluster(reader, &mut finding.warnings)).await));
    }
    // No patch release removes an API.
    if from.major_minor() != to.major_minor() {
        let calls = async { removed_apis(&reader.client().server_metrics(&[GAUGE, ALWAYS_THERE]).await?, release?) };
        results.push((Concern::RemovedApis, calls.await));
    }
    for (concern, result) in results {
        let unknown = |error| {
            vec![Evidence {
                subject: String::new(),
                reason: Reason::CheckUnknown,
                fact: format!("it is unknown: {error}"),
            }]
        };
        apply_waivers(concern, result.unwrap_or_else(unknown), waivers, finding);
    }
}

fn apply_waivers(concern: Concern, mut evidence: Vec<Evidence>, waivers: &[&Waiver], finding: &mut PreflightResult) {
    let facts = |evidence: &[Evidence]| {
        short_list(evidence.iter().map(|it| format!("{} {}", it.subject, it.fact).trim().to_owned()))
    };
    for waiver in waivers.iter().filter(|waiver| waiver.concern == concern) {
        let is_lifted = |it: &mut Evidence| waiver.only.as_ref().is_none_or(|only| only.contains(&it.subject));
        let lifted: Vec<_> = evidence.extract_if(.., is_lifted).collect();
        let note = || one_line(&format!("{concern} is waived ({}): {}", waiver.reason, facts(&lifted)));
        finding.warnings.extend((!lifted.is_empty()).then(note));
    }
    let Some(gravest) = evidence.iter().map(|it| it.reason).max_by_key(|reason| reason.is_misconfiguration()) else {
        return;
    };
    let wait = Wait::new(gravest, format!("{concern}: {}", facts(&evidence)));
    // A repair may start on nodes that the last attempt has left unwell, and on nothing else.
    match finding.status.as_mut().filter(|_| concern != Concern::NodeHealth) {
        Some(survey) => survey.blockers.push(wait),
        None => finding.unhealthy.push(wait),
    }
}

/// A distribution with numbers of its own, like OpenShift, takes one minor of Kubernetes with each of its own.
async fn release(from: &Version, to: &Version, reader: &Reader) -> Result<MinorVersion, ApiError> {
    let (from, to) = (from.major_minor().unwrap_or_default(), to.major_minor().unwrap_or_default());
    if to.0 == 1 {
        return Ok(to);
    }
    let server = reader.client().probed_version().await?;
    let now = Version::from(server.as_str()).major_minor();
    let (major, minor) = now.ok_or_else(|| ApiError::unavailable("read the server's version", server))?;
    Ok((major, minor + if from.0 == to.0 { to.1.saturating_sub(from.1) } else { 1 }))
}

fn skew(node: &Node, (major, minor): MinorVersion) -> Option<Evidence> {
    let version = node.version();
    // One that has reported no version is not Ready either.
    let own = version.major_minor()?;
    let lag = if own < (1, 25) { 2 } else { 3 };
    let fact = match own {
        _ if own > (major, minor) => format!("runs {version}, which is later than {major}.{minor}"),
        _ if (own.0, own.1 + lag) < (major, minor) => {
            format!("runs {version}, more than {lag} minors behind {major}.{minor}")
        }
        _ => return None,
    };
    Some(Evidence { subject: node.name_any(), reason: Reason::Invalid, fact })
}

fn health(node: &Node) -> Option<Evidence> {
    let pressure = PRESSURES.into_iter().find(|kind| node.status.conditions.is_true(kind));
    let fact = match pressure {
        _ if !node.is_ready() => "is not Ready".into(),
        Some(kind) => format!("has {kind}"),
        None => node.spec.unschedulable.then(|| "is cordoned".to_owned())?,
    };
    Some(Evidence { subject: node.name_any(), reason: Reason::Unhealthy, fact })
}

fn removed_apis(metrics: &str, release: MinorVersion) -> Result<Vec<Evidence>, ApiError> {
    if !metrics.lines().any(|line| line.starts_with("apiserver_")) {
        return Err(ApiError::unavailable("read the server's /metrics", "it has no series of an API server"));
    }
    let call = |line: &str| {
        let (labels, value) = line.strip_prefix(GAUGE)?.rsplit_once('}')?;
        // Their values are names and numbers, with no comma or quote.
        let label =
            |name| labels.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'));
        let removed = label("removed_release").filter(|_| value.trim() != "0")?;
        Version::from(removed).major_minor().filter(|removed| *removed <= release)?;
        let subject = [label("resource")?, label("version")?, label("group")?].join(".").trim_end_matches('.').into();
        Some(Evidence { subject, reason: Reason::Invalid, fact: format!("has been called, and is gone in {removed}") })
    };
    let mut calls: Vec<_> = metrics.lines().filter_map(call).collect();
    calls.sort_by(|a, b| a.subject.cmp(&b.subject));
    calls.dedup();
    Ok(calls)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_as_numbers_and_no_series_of_a_server_is_no_answer() {
        let line = |resource: &str, removed: &str| {
            format!(
                "{GAUGE}group=\"a.io\",removed_release=\"{removed}\",resource=\"{resource}\",subresource=\"\",version=\"v1beta1\"}} 1\n"
            )
        };
        let metrics = [line("olds", "1.9"), line("dues", "1.32"), line("lates", "1.100"), line("keeps", "")].concat();
        let subjects: Vec<_> = removed_apis(&metrics, (1, 32)).unwrap().into_iter().map(|it| it.subject).collect();
        assert_eq!(subjects, ["dues.v1beta1.a.io", "olds.v1beta1.a.io"]);
        assert!(removed_apis("<html>Sign in</html>", (1, 32)).is_err());
    }
}
