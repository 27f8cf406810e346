//! Simulated clusters that speak the Kubernetes HTTP API. The daemon cannot tell them from real ones.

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

/// One cluster: its objects, and what is wrong with it.
#[derive(Clone, Default)]
pub struct SimCluster {
    objects: Arc<Mutex<ObjectStorage>>,
    pub faults: watch::Sender<Faults>,
}

impl SimCluster {
    fn objects(&self) -> MutexGuard<'_, ObjectStorage> {
        self.objects.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A client from inside the cluster: it needs no socket, and faults of the network do not touch it.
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

    /// Runs the kubelet and the controllers. It never returns.
    pub async fn run_controllers(self) {
        StandIns { client: self.client(), namespace: None, controllers: true, faults: self.faults.subscribe() }
            .run()
            .await;
    }
}
