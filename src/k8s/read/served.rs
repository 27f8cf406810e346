//! Tells an API server's 404 for a kind that it does not serve from a proxy's 404. The two look alike.

use super::if_served;
use crate::k8s::{
    client::{CALL_DEADLINE, Client},
    error::{ApiError, ErrorKind},
};

/// Runs a read. Returns `None` if there is no such object, or if `path` is not served.
pub async fn get<T>(
    client: &Client,
    object: &str,
    path: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<Option<T>, ApiError> {
    let operation = format!("get {object}");
    let confirmed = async {
        match request.await {
            Ok(found) => Ok(found),
            Err(error) => Err(confirm(&client.kube(), path, ApiError::new(&operation, &error)).await),
        }
    };
    if_served(client.with_deadline(CALL_DEADLINE, "get", &operation, confirmed).await)
}

/// Turns a bare 404 into `NotFound`, if discovery answers properly and lacks the version or the resource.
/// `path` is that of a version, or of a list in it.
pub async fn confirm(kube: &kube::Client, path: &str, mut error: ApiError) -> ApiError {
    if error.is_bare_404 && Box::pin(is_absent(kube, path)).await.unwrap_or(false) {
        error.kind = ErrorKind::NotFound;
    }
    error
}

async fn is_absent(kube: &kube::Client, path: &str) -> kube::Result<bool> {
    let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    let (group, version, plural) = match segments[..] {
        ["api", version] => return Ok(version != "v1"),
        ["apis", group, version] => (group, version, None),
        // Built-in groups have no dot in their names, and are always served.
        ["apis", group, version, .., plural] if group.contains('.') => (group, version, Some(plural)),
        _ => return Ok(false),
    };
    let api_version = format!("{group}/{version}");
    let groups = kube.list_api_groups().await?.groups;
    if !groups.iter().flat_map(|group| &group.versions).any(|served| served.group_version == api_version) {
        return Ok(!groups.is_empty());
    }
    let Some(plural) = plural else { return Ok(false) };
    let resources = kube.list_api_group_resources(&api_version).await?.resources;
    Ok(!resources.is_empty() && resources.iter().all(|resource| resource.name != plural))
}
