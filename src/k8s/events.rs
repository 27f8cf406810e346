//! Kubernetes Events on the target, for people who look at the target with kubectl.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
};

use super::{MANAGER, client::Client, error::ErrorKind};
use crate::domain::types::{names::AttemptId, wait::one_line};

/// An Event is optional, and must not delay an upgrade for long.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(5);

/// The reason of an Event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Milestone {
    UpgradeStarted,
    UpgradeSucceeded,
    UpgradeFailed,
    RollbackStarted,
    RolledBack,
    RollbackFailed,
}

/// Creates an Event. A failure is only logged.
pub async fn publish(
    client: &Client,
    regarding: ObjectReference,
    attempt: &AttemptId,
    milestone: Milestone,
    note: &str,
) {
    let warning = matches!(milestone, Milestone::UpgradeFailed | Milestone::RollbackFailed);
    let api = Api::<Event>::namespaced(client.kube(), regarding.namespace.as_deref().unwrap_or("default"));
    let event = Event {
        // Named for its attempt: a restart cannot repeat it, and a later attempt cannot collide with it.
        metadata: ObjectMeta {
            name: Some(format!("{MANAGER}.{attempt}.{milestone}").to_lowercase()),
            ..ObjectMeta::default()
        },
        event_time: Some(MicroTime(Timestamp::now())),
        type_: Some(if warning { "Warning" } else { "Normal" }.into()),
        reason: Some(milestone.to_string()),
        action: Some("Upgrade".into()),
        note: Some(one_line(note)),
        regarding: Some(regarding),
        reporting_controller: Some(MANAGER.into()),
        reporting_instance: Some(attempt.to_string()),
        ..Event::default()
    };
    match tokio::time::timeout(
        PUBLISH_TIMEOUT,
        client.call("create", "an Event", api.create(&PostParams::default(), &event)),
    )
    .await
    {
        Ok(Err(error)) if error.kind != ErrorKind::Conflict => {
            tracing::warn!(%error, %milestone, "cannot create a Kubernetes Event")
        }
        Err(_) => tracing::warn!(%milestone, "creating a Kubernetes Event timed out"),
        Ok(_) => {}
    }
}
