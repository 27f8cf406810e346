//! Tells an API server's 404 for a kind that it does not serve from a proxy's 404. The two look alike.

use super::if_served;
use crate::k8s::{
    client::{CALL_DEADLINE, Client},
    error::{ApiError, ErrorKind},
};

/// Runs a read. It gives `None` if there is no such object, or if what is at `path` is not served.
pub async fn get<T>(
    client: &Client,
    what: &str,
    path: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<Option<T>, ApiError> {
    let doing = format!("get {what}");
    let confirmed = async {
        match request.await {
            Ok(found) => Ok(found),
            Err(error) => Err(confirm(&client.kube(), path, ApiError::new(&doing, &error)).await),
        }
    };
    if_served(client.within(CALL_DEADLINE, "get", &doing, confirmed).await)
}

/// Makes `NotFound` of a bare 404, if discovery answers properly and lacks the version or the resource.
/// `path` is that of a version, or of a list in it.
pub async fn confirm(kube: &kube::Client, path: &str, mut error: ApiError) -> ApiError {
    if error.is_bare_404 && Box::pin(is_absent(kube, path)).await.unwrap_or(false) {
        error.kind = ErrorKind::NotFound;
    }
    error
}

async fn is_absent(kube: &kube::Client, path: &str) -> kube::Result<bool> {
    let steps: Vec<_> = path.split('/').filter(|step| !step.is_empty()).collect();
    let (group, version, plural) = match steps[..] {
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
