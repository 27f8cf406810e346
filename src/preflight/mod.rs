//! Preflight reads one cluster's permissions, Leases, targets and checks, and writes nothing. The Validator and `plan`
//! both use it.

mod access;
mod check_results;
mod digests;
mod evictions;
mod hooks;
pub mod identity;
mod kubernetes;
mod prober;
mod request;
mod target;

use std::{collections::HashSet, time::Duration};

use tokio::time::Instant;

use self::prober::TargetProber;
pub use self::{
    check_results::{ClusterChecks, ProbeContext},
    digests::{DigestAnswer, DigestQuery, DigestSource, UnstoredDigests},
    prober::selector_matches,
    request::{ComponentResult, Leases, PreflightReport, PreflightRequest},
};
use crate::domain::types::names::UpgradeId;

/// Once a probe has taken this long, it reads its remaining targets concurrently, and those share no reads but
/// their shared lists.
const MAX_SERIAL_TIME: Duration = Duration::from_secs(1);

/// Runs the preflight of one cluster. `leases` are the Leases as an earlier probe saw them. `checks` may be `None` only
/// if the request has no checks.
pub async fn run(request: PreflightRequest, mut leases: Leases, checks: Option<&ClusterChecks>) -> PreflightReport {
    let began_at = Instant::now();
    if !request.is_partial && !leases.is_empty() {
        let listed: HashSet<_> = request.upgrades.iter().map(|upgrade| &upgrade.id).collect();
        leases.retain(|id, _| listed.contains(id));
    }
    let mut prober = TargetProber::new(&request, leases, None);
    let mut remaining = Vec::new();
    for target in prober::targets_of(&request) {
        if target.shared_lists.is_none() && began_at.elapsed() < MAX_SERIAL_TIME {
            prober.probe(&target).await;
        } else {
            remaining.push(target);
        }
    }
    if !remaining.is_empty() {
        Box::pin(prober.probe_concurrently(remaining)).await;
    }
    let TargetProber { reader, mut report, target_checks, .. } = prober;
    if let Some(checks) = checks {
        Box::pin(checks.read(&request, &target_checks, began_at, &mut report)).await;
    }
    PreflightReport { reader: reader.ok(), ..report }
}

/// The span that names an upgrade in log lines. It has the highest level, so that no filter takes the names off a
/// warning.
pub fn upgrade_span(id: &UpgradeId) -> tracing::Span {
    tracing::error_span!("fleet", cluster = %id.cluster, rollout = %id.rollout, target = %id.target)
}
