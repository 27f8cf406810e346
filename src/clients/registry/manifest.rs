//! Finds the digest of the manifest or index that a tag points to.

use std::time::Duration;

use reqwest::{Method, StatusCode, header::CONTENT_TYPE};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{
    error::{LookupError, RegistryError},
    session::RegistrySession,
};
use crate::{clients::HttpResponse, domain::types::image_digests::ImageTag};

/// The deadline of a whole lookup: a credential helper, a token and the manifest.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(90);

/// All four are needed. Without its type an index is "not found", or is answered with the manifest of one platform.
const MEDIA_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

/// Asks the image's registry for the tag's digest. For an image with several platforms, this is the index's digest.
pub async fn look_up_digest(image: &ImageTag) -> Result<String, LookupError> {
    let lookup = async { request_digest(&mut RegistrySession::new(&image.registry, &image.path)?, &image.tag).await };
    let result = tokio::time::timeout(LOOKUP_TIMEOUT, lookup).await;
    let result = result.unwrap_or(Err(RegistryError::Timeout(LOOKUP_TIMEOUT)));
    result.map_err(|cause| LookupError { image: image.clone(), cause })
}

pub async fn request_digest(session: &mut RegistrySession, tag: &str) -> Result<String, RegistryError> {
    let path = ["manifests", tag];
    let accept = MEDIA_TYPES.join(", ");
    // HEAD comes first, because Docker Hub counts only a GET against its rate limit.
    match session.request(Method::HEAD, &path, None, &accept).await {
        Ok(response) => {
            if let Some(digest) = announced_digest(&response) {
                return Ok(digest.to_owned());
            }
        }
        Err(RegistryError::Status { status: StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED, .. }) => {}
        Err(error) => return Err(error),
    }
    hash_manifest(&session.request(Method::GET, &path, None, &accept).await?.body)
}

/// The digest in the response's headers, if they describe a manifest.
fn announced_digest(response: &HttpResponse) -> Option<&str> {
    let media_type = response.headers.get(CONTENT_TYPE)?.to_str().ok()?.split(';').next()?.trim();
    let digest = response.headers.get("docker-content-digest")?.to_str().ok()?;
    let hash = digest.strip_prefix("sha256:")?;
    let is_valid = hash.len() == 64 && hash.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    (is_valid && MEDIA_TYPES.contains(&media_type)).then_some(digest)
}

fn hash_manifest(body: &[u8]) -> Result<String, RegistryError> {
    // A proxy's login page also has a hash.
    if !serde_json::from_slice::<Value>(body).is_ok_and(|manifest| manifest["schemaVersion"] == 2) {
        return Err(RegistryError::NotAManifest);
    }
    Ok(format!("sha256:{}", hex::encode(Sha256::digest(body))))
}
