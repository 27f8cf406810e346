//! Where a KubeBlocks Cluster stands before an attempt, and the plan for moving it.

use serde::Deserialize;
use serde_json::json;

use super::{
    next::PART,
    observation::{KubeBlocksObservation, KubeBlocksPlan, VersionConfig},
};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::common::annotations::Annotations,
};

/// KubeBlocks' own list of the requests that run or are queued.
const QUEUE: &str = "kubeblocks.io/ops-request";

/// The oldest first. A ClusterVersion is written as `to` is: with its name, or by its number.
fn versions(configuration: &VersionConfig, to: &Version, wanted: &VersionConfig) -> Vec<Version> {
    let mut all: Vec<Version> = match configuration {
        VersionConfig::ClusterVersion(name) if *wanted == VersionConfig::ClusterVersion(to.to_string()) => {
            vec![name.as_str().into()]
        }
        VersionConfig::ClusterVersion(name) => vec![Version::from(name.as_str()).split_name().1.into()],
        VersionConfig::ServiceVersions(all) => all.values().map(|version| version.as_str().into()).collect(),
    };
    let oldest = (0..all.len())
        .find(|index| all[*index] != *to && !all.iter().any(|other| other != to && all[*index].is_after(other)));
    all.rotate_left(oldest.unwrap_or(0));
    all
}

pub fn survey(
    view: &KubeBlocksObservation,
    to: &Version,
    last_move: Option<&VersionChange>,
) -> Result<TargetStatus, Wait> {
    let now = view.configuration();
    let recorded = last_move
        .and_then(|last| Some((last, KubeBlocksPlan::deserialize(&*last.saved_plan).ok()?)))
        .filter(|(_, saved)| saved.wanted == now);
    // Going back restores each component as it was.
    let way_back = recorded.as_ref().filter(|(last, _)| last.from == *to).map(|(_, saved)| saved.previous.clone());
    let wanted = way_back.unwrap_or_else(|| view.configuration_for(to));
    let running = view.requests.iter().rev().find(|request| !request.has_ended());
    let under_way = running.filter(|request| now.after(request) == wanted);
    let unfinished = under_way.or(view.failed_request().filter(|_| now == wanted));
    let previous = match (recorded.filter(|_| now == wanted && unfinished.is_some()), unfinished) {
        (Some((_, saved)), _) => saved.previous,
        (None, Some(request)) => now.before(request),
        (None, None) => now.clone(),
    };
    let position = match under_way {
        Some(request) => {
            VersionPosition::Moving { since: request.metadata.creation_timestamp.as_ref().map(|time| time.0) }
        }
        None if now == wanted && unfinished.is_some() && view.unconfirmed_reason().is_some() => {
            VersionPosition::Partway { since: None }
        }
        None if now == wanted => VersionPosition::Arrived,
        None => VersionPosition::OtherVersion,
    };
    let first = |configuration| versions(configuration, to, &wanted).into_iter().next();
    let (from, set_to) = first(&previous)
        .zip(first(&now))
        .ok_or_else(|| Wait::new(Reason::Invalid, format!("{} has no component", view.title)))?;
    let objection =
        view.objection(&previous, &wanted).map(|why| Wait::new(Reason::Invalid, format!("{}: {why}", view.title)));
    let is_off = ["Creating", "Stopping", "Stopped", "Deleting"].contains(&view.cluster.status.phase.as_str());
    let failed = view
        .requests
        .iter()
        .rev()
        .find_map(|request| Annotations::<()>::read(&request.metadata).ok()?.failed.remove(PART));
    let saved = KubeBlocksPlan {
        changed: view.changes(&previous, &wanted),
        adopted: under_way.map(|it| it.name().into()),
        previous,
        wanted: wanted.clone(),
    };
    Ok(TargetStatus {
        uid: view.cluster.metadata.uid.clone().unwrap_or_default(),
        versions: versions(&saved.previous, to, &wanted),
        instances: (!view.is_stale()).then(|| view.instances()),
        set_to,
        blockers: objection.into_iter().chain(unfit(view, position).filter(|_| is_off)).collect(),
        unhealthy: unfit(view, position).filter(|_| !is_off || position == VersionPosition::Arrived),
        failure_annotation: failed,
        saved_plan: json!(saved),
        ..TargetStatus::healthy(position, &from)
    })
}

/// An upgrade may be the repair, so it starts from `Abnormal` and `Failed` too. But only `Running` is a success.
fn unfit(view: &KubeBlocksObservation, position: VersionPosition) -> Option<Wait> {
    let phase = view.cluster.status.phase.as_str();
    let queue = view
        .cluster
        .metadata
        .annotations
        .as_ref()
        .and_then(|all| all.get(QUEUE))
        .filter(|list| !["", "[]", "null"].contains(&list.as_str()));
    let other = view.requests.iter().find(|request| !request.has_ended()).map(|request| request.name());
    let (reason, why) = match other.or(queue.map(String::as_str)) {
        _ if view.is_stale() => (Reason::StaleStatus, "its controller has not yet seen the latest change".into()),
        _ if position == VersionPosition::Arrived && phase == "Running" => {
            (Reason::Unhealthy, view.unconfirmed_reason()?)
        }
        _ if position == VersionPosition::Arrived || !["Running", "Abnormal", "Failed"].contains(&phase) => {
            (Reason::Unhealthy, format!("it is {phase}"))
        }
        Some(request) => (Reason::Unhealthy, format!("another request has to end first: {request}")),
        None => return None,
    };
    Some(Wait::new(reason, format!("{}: {why}", view.title)))
}
