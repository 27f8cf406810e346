//! One member of a test's fleet: a namespace of its own, on a real API server or on the simulator.

use fleetup::sim::{
    self, Faults, kinds,
    remote::{self, JsonApi, Reconcile},
    standins::{StandIns, openshift::OpenShift},
    workload,
};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::ListParams};
use serde_json::{Value, json};
use tokio::sync::{OnceCell, watch};

use super::{
    Task,
    api_proxy::ApiProxy,
    control_plane::{self, ADMIN_TOKEN, ControlPlane, DAEMON_TOKEN},
    crds::{self, DedicatedControlPlane},
    pod_log::{self, PodLog},
};

pub const STATEFUL_SET_PATH: &str = "apis/apps/v1/statefulsets/cart";
const ROLE: &kinds::ResourceKind =
    &kinds::cluster_scoped("rbac.authorization.k8s.io/v1", "clusterroles", "ClusterRole");
const BINDING: &kinds::ResourceKind =
    &kinds::cluster_scoped("rbac.authorization.k8s.io/v1", "clusterrolebindings", "ClusterRoleBinding");

/// The kind of API server that a member runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    /// A real API server with the real controllers.
    RealA,
    /// A second server like `RealA`, for tests that need two different clusters.
    RealB,
    /// A real API server with the stand-in controllers, which a test can stall.
    StandIn,
    /// Like `StandIn`, with the CRDs of operators. KubeBlocks is 1.x.
    Operators,
    /// Like `StandIn`, with the CRDs of KubeBlocks 0.9 and Cluster API v1beta1.
    KubeBlocks09AndCapiV1Beta1,
    /// Like `StandIn`, with the CRDs of KubeBlocks 0.7 and an early Embedded Cluster.
    KubeBlocks07AndEarlyEmbeddedCluster,
    /// Like `StandIn`, but for this test alone, and with the CRDs of cluster-wide singletons such as ClusterVersion.
    Dedicated,
    /// The simulator, in the test's own process.
    Simulated,
}

impl Backend {
    pub async fn control_plane(self) -> &'static ControlPlane {
        static CONTROL_PLANES: [OnceCell<ControlPlane>; 6] = [const { OnceCell::const_new() }; 6];
        let start = async || {
            let control_plane = ControlPlane::start(self.has_real_controllers()).await;
            crds::install_for(self, &control_plane.admin_client()).await;
            control_plane
        };
        CONTROL_PLANES[self as usize].get_or_init(start).await
    }

    fn has_real_controllers(self) -> bool {
        matches!(self, Self::RealA | Self::RealB)
    }
}

/// One cluster of a test's fleet.
pub struct Member {
    pub name: String,
    pub namespace: String,
    /// An administrator's client, for the test itself.
    pub client: Client,
    /// The `cluster` entry of the kubeconfig that the daemon gets.
    pub cluster: Value,
    /// The `user` entry of the kubeconfig that the daemon gets.
    pub user: Value,
    pub backend: Backend,
    faults: watch::Sender<Faults>,
    /// The tasks of the member's stand-in controllers and operators.
    pub tasks: std::sync::Mutex<Vec<Task>>,
    pub dedicated: Option<DedicatedControlPlane>,
}

impl Member {
    /// A member with a new, empty namespace.
    pub async fn empty(backend: Backend, name: &str) -> Self {
        Self::in_namespace(backend, name, format!("{name}-{:08x}", fastrand::u32(..))).await
    }

    pub async fn in_namespace(backend: Backend, name: &str, namespace: String) -> Self {
        fleetup::install_crypto_provider();
        let mut tasks = Vec::new();
        let dedicated = if backend == Backend::Dedicated { Some(DedicatedControlPlane::acquire().await) } else { None };
        let (cluster, user, faults) = if backend == Backend::Simulated {
            let simulated = sim::SimCluster::default();
            let server = sim::Server::bind(&[(name.to_owned(), simulated.clone())]).await.unwrap();
            let config = server.kubeconfig.clone();
            tasks.push(Task::spawn(server.run()));
            (config["clusters"][0]["cluster"].clone(), config["users"][0]["user"].clone(), simulated.faults)
        } else {
            let control_plane = match &dedicated {
                Some(dedicated) => dedicated,
                None => backend.control_plane().await,
            };
            (control_plane.cluster(), json!({"token": ADMIN_TOKEN}), watch::Sender::default())
        };
        let client = control_plane::client(&control_plane::kubeconfig(name, &cluster, &user));
        workload::namespace(&client, &namespace).await.unwrap();
        let stand_ins = StandIns {
            client: client.clone(),
            namespace: Some(namespace.clone()),
            controllers: !backend.has_real_controllers(),
            faults: faults.subscribe(),
        };
        tasks.push(Task::spawn(stand_ins.run()));
        let user = if backend == Backend::Simulated { user } else { json!({"token": DAEMON_TOKEN}) };
        Self {
            name: name.to_owned(),
            backend,
            namespace,
            client,
            cluster,
            user,
            faults,
            tasks: tasks.into(),
            dedicated,
        }
    }

    /// A member on a test's own control plane, which has the real controllers.
    pub async fn on_control_plane(control_plane: &ControlPlane, name: &str, namespace: &str) -> Self {
        let client = control_plane.admin_client();
        workload::namespace(&client, namespace).await.unwrap();
        let faults = watch::Sender::default();
        let stand_ins = StandIns {
            client: client.clone(),
            namespace: Some(namespace.into()),
            controllers: false,
            faults: faults.subscribe(),
        };
        Self {
            name: name.to_owned(),
            backend: Backend::Dedicated,
            namespace: namespace.to_owned(),
            client,
            cluster: control_plane.cluster(),
            user: json!({"token": DAEMON_TOKEN}),
            faults,
            tasks: vec![Task::spawn(stand_ins.run())].into(),
            dedicated: None,
        }
    }

    /// A member with the StatefulSet `cart`, which has three ready pods on `version`.
    pub async fn running(backend: Backend, name: &str, version: &str) -> Self {
        let member = Self::empty(backend, name).await;
        member.deploy(workload::stateful_set("cart", &format!("shop/cart:{version}"), 3)).await;
        member
    }

    pub async fn deploy(&self, set: Value) {
        let deployed = tokio::time::timeout(super::WAIT_TIMEOUT, workload::deploy(&self.client, &self.namespace, set));
        deployed.await.expect("the pods should turn ready").unwrap();
    }

    /// Runs a stand-in operator for as long as the member lasts.
    pub fn spawn_operator<F: Future<Output = ()> + Send + 'static>(
        &self,
        operator: impl FnOnce(watch::Receiver<Faults>) -> F,
    ) {
        self.tasks.lock().unwrap().push(Task::spawn(operator(self.faults.subscribe())));
    }

    /// The API for objects of a kind, in the member's namespace if the kind is namespaced.
    pub fn remote(&self, kind: &'static kinds::ResourceKind) -> JsonApi {
        JsonApi::new(&self.client, kind, if kind.is_namespaced { &self.namespace } else { "" })
    }

    /// Runs a stand-in operator on these kinds.
    pub fn spawn_reconciler(
        &self,
        operator: impl Reconcile + Send + Sync + 'static,
        watched: &[&'static kinds::ResourceKind],
    ) {
        let watched: Vec<_> = watched.iter().map(|kind| self.remote(kind)).collect();
        self.spawn_operator(|faults| async move { remote::run_operator(operator, &watched, faults).await });
    }

    /// Binds a ClusterRole to the user `guest`.
    pub async fn grant_to_guest(&self, role: Value) {
        let name = &self.namespace;
        let group = "rbac.authorization.k8s.io";
        JsonApi::new(&self.client, ROLE, "").create(name, json!({"rules": role["rules"]})).await.unwrap();
        let binding = json!({"roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": name}, "subjects": [{"kind": "User", "name": "guest"}]});
        JsonApi::new(&self.client, BINDING, "").create(name, binding).await.unwrap();
    }

    /// Runs kubectl as an administrator, in the member's namespace.
    pub async fn kubectl(&self, args: &[&str], input: &str) -> String {
        let mut config = control_plane::kubeconfig("admin", &self.cluster, &json!({"token": ADMIN_TOKEN}));
        config["contexts"][0]["context"]["namespace"] = self.namespace.clone().into();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        super::programs::output("kubectl", &[&["--kubeconfig", file.path().to_str().unwrap()], args].concat(), input)
            .await
    }

    /// Makes the member an OpenShift cluster on this release.
    pub async fn install_openshift(&self, release: &str) -> OpenShift {
        let openshift = OpenShift::new(&self.client);
        openshift.install(release).await.unwrap();
        self.spawn_operator(|faults| openshift.clone().run(faults));
        openshift
    }

    /// Changes the faults that the member's stand-ins and simulated API server inject.
    pub fn inject(&self, edit: impl FnOnce(&mut Faults)) {
        self.faults.send_modify(edit);
    }

    /// Returns once the API server shows the pod crashing.
    pub async fn break_pod(&self, name: &str) {
        self.inject(|faults| faults.broken_pods.extend([name.into()]));
        let status = async || self.get(&format!("api/v1/pods/{name}")).await["status"].to_string();
        super::wait_until(status, |status| status.contains("CrashLoopBackOff")).await;
    }

    /// Starts a proxy, and points the member's kubeconfig entries at the proxy.
    pub async fn start_proxy(&mut self) -> ApiProxy {
        let proxy = ApiProxy::start(self.client.clone()).await;
        self.cluster = json!({"server": proxy.url});
        self.user = json!({});
        proxy
    }

    /// `path` is an API path without its namespace, such as [`STATEFUL_SET_PATH`].
    async fn call(&self, method: &str, path: &str, content_type: &str, body: &Value) -> kube::Result<Value> {
        let (prefix, rest) = path.split_once("/v1/").unwrap();
        let uri = format!("/{prefix}/v1/namespaces/{}/{rest}", self.namespace);
        let request = http::Request::builder().method(method).uri(uri).header("content-type", content_type);
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        self.client.request(request.body(body).unwrap()).await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call("GET", path, "application/json", &Value::Null).await.unwrap()
    }

    pub async fn create(&self, path: &str, object: Value) {
        self.call("POST", path, "application/json", &object).await.unwrap();
    }

    pub async fn patch(&self, path: &str, patch: Value) {
        self.try_patch(path, patch).await.unwrap();
    }

    pub async fn try_patch(&self, path: &str, patch: Value) -> kube::Result<Value> {
        self.call("PATCH", path, "application/strategic-merge-patch+json", &patch).await
    }

    /// Sets the image of `cart` under another field manager, as another tool would.
    pub async fn set_image(&self, manager: &str, image: &str) {
        let patch = json!({"spec": {"template": {"spec": {"containers": [{"name": "cart", "image": image}]}}}});
        self.patch(&format!("{STATEFUL_SET_PATH}?fieldManager={manager}"), patch).await;
    }

    pub fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The tags of `cart`'s pods, by ordinal.
    pub async fn versions(&self) -> Vec<String> {
        self.pods().list(&ListParams::default().labels("app=cart")).await.unwrap().iter().map(pod_log::tag).collect()
    }

    /// New pods on `version` do not turn ready until [`Self::unhang_pods`] is called.
    pub fn hang_pods_on(&self, version: &str) {
        self.inject(|faults| faults.hanging.extend([version.into()]));
    }

    /// Stalls or resumes the member's stand-in controllers and operators.
    pub fn set_stalled(&self, stalled: bool) {
        self.inject(|faults| faults.stalled = stalled);
    }

    pub fn unhang_pods(&self) {
        self.inject(|faults| faults.hanging.clear());
    }

    pub async fn wait_for_pod_on(&self, version: &str) {
        super::wait_until(async || self.versions().await, |versions| versions.iter().any(|found| found == version))
            .await;
    }

    pub async fn log_pods(&self) -> PodLog {
        PodLog::start(self.pods()).await
    }

    /// The reasons of fleetup's Kubernetes Events, in order.
    pub async fn events(&self) -> Vec<String> {
        let mut events = self.get("apis/events.k8s.io/v1/events").await["items"].as_array().unwrap().clone();
        events.retain(|event| event["reportingController"] == "fleetup" && event["regarding"]["name"] == "cart");
        events.sort_by_key(|event| event["eventTime"].to_string());
        events.iter().map(|event| event["reason"].as_str().unwrap().to_owned()).collect()
    }

    pub async fn leases(&self) -> Vec<Value> {
        let is_shared = self.dedicated.is_none() && self.backend != Backend::Simulated;
        let all = JsonApi::new(&self.client, kinds::LEASE, if is_shared { &self.namespace } else { "" })
            .list()
            .await
            .unwrap();
        all.into_iter().filter(|lease| remote::name(lease).starts_with("fleetup")).collect()
    }

    /// Asserts from the audit log that the daemon has read this member and has sent no write.
    pub async fn assert_only_read(&self) {
        let verbs = self.backend.control_plane().await.audited_verbs(&self.namespace);
        assert!(
            verbs.contains("list") && verbs.iter().all(|verb| ["get", "list", "watch"].contains(&verb.as_str())),
            "{verbs:?}"
        );
    }

    /// Asserts that nobody has changed the StatefulSet's spec or annotations since its creation.
    pub async fn assert_untouched(&self) {
        let metadata = &self.get(STATEFUL_SET_PATH).await["metadata"];
        assert!(metadata["generation"] == 1 && metadata["annotations"].is_null(), "{metadata}");
    }
}
