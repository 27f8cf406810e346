//! Tests whether the API server would let an attempt write: its permissions, and an admission webhook that was down.

use crate::{
    config::attempt_spec::AttemptSpec,
    domain::types::{names::TargetName, wait::Wait},
    k8s::{
        client::Client,
        error::{ApiError, ErrorKind},
        rbac::{self, Permission},
        read::Reader,
    },
};

/// The permissions that are missing in the cluster, or else in its management cluster.
pub async fn missing_permissions(
    spec: &AttemptSpec,
    discovered: Option<Vec<Permission>>,
    reader: &mut Reader,
) -> Result<Option<Wait>, ApiError> {
    if let Some(missing) = rbac::missing(reader.client(), &spec.permissions(discovered.clone())).await? {
        return Ok(Some(missing));
    }
    let (Some(endpoint), Some((name, permissions))) = (&spec.management, spec.management_permissions(discovered))
    else {
        return Ok(None);
    };
    let review = async { rbac::missing(reader.peer(endpoint).await?.client(), &permissions).await };
    let missing = review.await.map_err(|error| error.in_management_cluster(name))?;
    Ok(missing.map(|wait| Wait::new(wait.reason, format!("in {name}, {}", wait.message))))
}

/// `Some` while the admission webhook that failed this target's last start is still down.
pub async fn webhook_outage(target: &TargetName, client: &Client) -> Option<Wait> {
    let write = client.blocked_writes().get(target).cloned()?;
    match Box::pin(write.dry_run(client)).await {
        Err(error) if matches!(error.kind, ErrorKind::WebhookDown | ErrorKind::Unavailable) => Some(error.wait()),
        Ok(_) | Err(_) => {
            client.blocked_writes().remove(target);
            None
        }
    }
}
