//! Cleanup after an attempt on a KubeBlocks Cluster.

use super::{FAILURE_KEY, api::metadata_only, observation::KubeBlocksObservation};
use crate::{
    drivers::{AttemptContext, common::annotations::Annotations},
    k8s::write::Write,
};

impl KubeBlocksObservation {
    /// Deletes a request of this attempt that is still waiting, because it could start outside any window.
    /// A running request cannot be stopped, and is left alone.
    pub fn delete_waiting_request(&self, context: &AttemptContext<'_>) -> Option<Write> {
        let names = [false, true].map(|is_rollback| self.request_name(context, is_rollback));
        let mut requests = names.iter().filter_map(|name| self.request_named(name));
        let request = requests.find(|request| request.is_waiting() && request.metadata.deletion_timestamp.is_none())?;
        let description = format!("delete OpsRequest {}, which has not started", request.name());
        Some(Write::delete_if_unchanged(
            &self.generation.ops_requests(),
            &metadata_only(&request.metadata),
            description,
        ))
    }

    /// A failed version is recorded on the OpsRequests, which stay in the cluster. A failure annotates the newest
    /// request, and a success removes the record from every request.
    pub fn update_failure_annotation(&self, context: &AttemptContext<'_>, failed: bool) -> Option<Write> {
        let first = if failed { self.requests.len().saturating_sub(1) } else { 0 };
        self.requests[first..].iter().find_map(|request| {
            let annotations = Annotations::<()>::parse(&request.metadata).ok()?;
            let (body, description) = annotations.cleanup_patch(FAILURE_KEY, context, failed)?;
            Some(Write::merge_dynamic(
                &self.generation.ops_requests(),
                &metadata_only(&request.metadata),
                body,
                description,
            ))
        })
    }
}
