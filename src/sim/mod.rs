//! Simulated clusters that speak the Kubernetes HTTP API. The daemon treats them like real clusters.

mod api;
mod faults;
pub mod fleet;
pub mod kinds;
mod objects;
mod patch;
pub mod remote;
mod server;
pub mod standins;
pub mod workload;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;

pub use self::{faults::Faults, server::Server};
use self::{objects::ObjectStorage, standins::StandIns};

/// One simulated cluster: its objects, and the faults that are injected into it.
#[derive(Clone, Default)]
pub struct SimCluster {
    objects: Arc<Mutex<ObjectStorage>>,
    pub faults: watch::Sender<Faults>,
}

impl SimCluster {
    fn objects(&self) -> MutexGuard<'_, ObjectStorage> {
        self.objects.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns an in-process client, which needs no socket and is not affected by network faults.
    pub fn client(&self) -> kube::Client {
        let cluster = self.clone();
        let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let cluster = cluster.clone();
            async move {
                let (head, body) = request.into_parts();
                Ok::<_, kube::Error>(api::handle_request(&cluster, &head, &body.collect_bytes().await?))
            }
        });
        kube::Client::new(service, "default")
    }

    /// Runs the stand-in kubelet and controllers forever.
    pub async fn run_controllers(self) {
        StandIns { client: self.client(), namespace: None, controllers: true, faults: self.faults.subscribe() }
            .run()
            .await;
    }
}
