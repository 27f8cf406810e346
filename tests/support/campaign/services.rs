//! The servers that a scenario has beside its clusters, each behind a proxy that injects faults.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use fastrand::Rng;
use http::{Request, Response};
use hyper::body::Bytes;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    fleet,
    invariants::InvariantChecker,
    people, pinning,
    repository::GitServer,
    scenario::{Fault, Scenario, VersionSource},
};
use crate::support::{http_server::HttpServer, issuer::Issuer, registry::Registry};

/// How long a fault waits for a request to hit, before its duration begins.
const MAX_WAIT_FOR_REQUEST: Duration = Duration::from_secs(20);

pub const IMAGE_PATH: &str = "shop/cart";

/// Injects faults into the services of a scenario.
#[derive(Clone)]
pub struct ServiceFaults {
    checker: Arc<InvariantChecker>,
    /// The active fault, and the name of the service that it hits.
    fault: watch::Sender<Option<(Fault, &'static str)>>,
    names: Arc<Mutex<Vec<&'static str>>>,
    hits: watch::Sender<()>,
}

fn empty_response(status: u16) -> Response<Bytes> {
    Response::builder().status(status).body(Bytes::new()).unwrap()
}

/// Sends the request to the server at `url`.
pub async fn forward(url: &str, request: Request<Bytes>) -> Response<Bytes> {
    let (mut head, body) = request.into_parts();
    head.headers.remove("host");
    let request = people::client().request(head.method, format!("{url}{}", head.uri)).headers(head.headers).body(body);
    let Ok(answer) = request.send().await else { return empty_response(502) };
    let mut response = empty_response(answer.status().as_u16());
    *response.headers_mut() = answer.headers().clone();
    *response.body_mut() = answer.bytes().await.unwrap_or_default();
    response
}

impl ServiceFaults {
    /// Injects the fault into one of the services.
    pub async fn inject(&self, fault: Fault, duration: Duration, rng: &mut Rng) {
        let service = rng.choice(self.names.lock().unwrap().clone()).unwrap();
        let mut hits = self.hits.subscribe();
        self.fault.send_replace(Some((fault, service)));
        timeout(MAX_WAIT_FOR_REQUEST, hits.changed()).await.ok();
        sleep(duration).await;
        self.fault.send_replace(None);
    }

    /// Starts a server that answers with `respond`, unless a fault hits the request. `service` is its name in the report.
    pub async fn serve<F>(
        &self,
        service: &'static str,
        respond: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> HttpServer
    where
        F: Future<Output = Response<Bytes>> + Send + 'static,
    {
        self.names.lock().unwrap().push(service);
        let faults = self.clone();
        HttpServer::start_binary(false, move |request| {
            let is_write = request.method() != "GET" && !request.uri().path().ends_with("git-upload-pack");
            // In a task of its own, a request goes on after its client has given up, as on a real server.
            let response = tokio::spawn(faults.clone().handle(service, is_write, respond(request)));
            async { response.await.unwrap_or_else(|_| empty_response(500)) }
        })
        .await
    }

    async fn proxy(&self, service: &'static str, url: String) -> HttpServer {
        self.serve(service, move |request| {
            let url = url.clone();
            async move { forward(&url, request).await }
        })
        .await
    }

    async fn handle(
        self,
        service: &str,
        is_write: bool,
        response: impl Future<Output = Response<Bytes>>,
    ) -> Response<Bytes> {
        let hits = |(fault, name): &(Fault, &str)| *name == service && (is_write || *fault != Fault::ServiceLostAnswer);
        let active = self.fault.borrow().filter(hits);
        let Some((fault, _)) = active else { return response.await };
        self.checker.count_fault(fault);
        self.checker.count_fault(format_args!("{fault:?} in the {service}"));
        self.hits.send_replace(());
        match fault {
            Fault::ServiceHang => {
                self.fault.subscribe().wait_for(|now| *now != active).await.ok();
                response.await
            }
            Fault::ServiceLostAnswer => {
                response.await;
                empty_response(502)
            }
            _ => empty_response(503),
        }
    }
}

/// A real registry with both versions of the image.
pub struct ProxiedRegistry {
    pub server: Registry,
    proxy: HttpServer,
    /// The first build of the new version.
    pub first_digest: String,
}

impl ProxiedRegistry {
    async fn start(scenario: &Scenario, faults: &ServiceFaults) -> Self {
        let server = Registry::start().await;
        server.push(IMAGE_PATH, scenario.driver.old_version()).await;
        let first_digest = server.push(IMAGE_PATH, scenario.driver.new_version()).await;
        let proxy = faults.proxy("registry", format!("http://{}", server.host())).await;
        Self { server, proxy, first_digest }
    }

    /// The image's name, without a tag.
    pub fn repository(&self) -> String {
        format!("{}/{IMAGE_PATH}", self.proxy.url.replace("http://", ""))
    }
}

/// The running services of a scenario.
pub struct Services {
    pub faults: ServiceFaults,
    pub git: Option<GitServer>,
    registry: Option<ProxiedRegistry>,
    pub provider: Option<(Arc<Issuer>, HttpServer)>,
}

impl Services {
    pub async fn start(checker: &Arc<InvariantChecker>) -> Self {
        let scenario = &checker.scenario;
        let faults = ServiceFaults {
            checker: checker.clone(),
            fault: Default::default(),
            names: Default::default(),
            hits: Default::default(),
        };
        let mut services = Self { faults: faults.clone(), git: None, registry: None, provider: None };
        if scenario.driver.is_git() {
            services.git = Some(GitServer::start(checker, &faults).await);
        }
        if scenario.source == VersionSource::Registry || scenario.is_pinned {
            services.registry = Some(ProxiedRegistry::start(scenario, &faults).await);
        }
        if let Some(registry) = services.pinned_registry() {
            registry.serve_clusters(checker).await;
        }
        if scenario.has_sign_in {
            let issuer = Issuer::start().await;
            let proxy = faults.proxy("provider", issuer.url.clone()).await;
            issuer.advertise(&proxy.url);
            services.provider = Some((Arc::new(issuer), proxy));
        }
        services
    }

    /// The registry, if the rollout pins its images.
    pub fn pinned_registry(&self) -> Option<&ProxiedRegistry> {
        self.registry.as_ref().filter(|_| self.faults.checker.scenario.is_pinned)
    }

    /// The keys with which the rollout uses these services.
    pub fn rollout_keys(&self) -> Value {
        let scenario = &self.faults.checker.scenario;
        let mut keys = match self.registry.as_ref().filter(|_| scenario.source == VersionSource::Registry) {
            Some(registry) => fleet::follow(json!({"image": registry.repository()})),
            None => json!({}),
        };
        if scenario.is_pinned {
            keys["driver"] = pinning::driver_settings(scenario.driver);
        }
        if let Some(git) = &self.git {
            keys["driver"] = json!({"git": git.settings()});
        }
        keys
    }
}
