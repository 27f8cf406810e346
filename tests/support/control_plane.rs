//! Real control planes: kube-apiserver, etcd and kube-controller-manager. Tests share them, with a namespace for each
//! test.

use std::{fs, path::PathBuf};

use base64::{Engine, engine::general_purpose::STANDARD};
use fleetup::sim::remote::text;
use kube::{Client, Config, config::Kubeconfig};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use super::{
    programs::{ProcessGuard, find, free_port},
    wait_until,
};

pub const ADMIN_TOKEN: &str = "admin-secret";
/// The token of the user `guest`, who has no permissions until a test grants some.
pub const GUEST_TOKEN: &str = "guest-secret";

/// The token of an administrator whose requests are all recorded in the audit log.
pub const DAEMON_TOKEN: &str = "daemon-secret";

/// A running kube-apiserver with its etcd, and optionally a kube-controller-manager.
pub struct ControlPlane {
    pub port: u16,
    pub folder: PathBuf,
    authority: CertifiedIssuer<'static, KeyPair>,
    guards: Vec<ProcessGuard>,
}

pub fn kubeconfig(name: &str, cluster: &Value, user: &Value) -> Value {
    json!({
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    })
}

pub fn client(kubeconfig: &Value) -> Client {
    let kubeconfig = Kubeconfig::from_yaml(&kubeconfig.to_string()).unwrap();
    let mut config = Config::try_from(kubeconfig).unwrap();
    config.default_retry = false;
    config.proxy_url = None;
    Client::try_from(config).unwrap()
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

impl ControlPlane {
    pub async fn start(with_controllers: bool) -> Self {
        Self::start_with("kube-apiserver", with_controllers, "").await
    }

    /// A control plane with extra API server flags, which override the default flags.
    pub async fn with_flags(flags: &str) -> Self {
        Self::start_with("kube-apiserver", false, flags).await
    }

    /// A control plane whose API server can be replaced. When the process in the file `pid` ends, the program named in
    /// the file `program` starts. Both files are in `folder`.
    pub async fn replaceable(version: &str) -> Self {
        Self::start_with(&format!("kube-apiserver-{version}"), false, "").await
    }

    async fn start_with(program: &str, with_controllers: bool, flags: &str) -> Self {
        fleetup::install_crypto_provider();
        let folder = tempfile::Builder::new().prefix("fleetup-plane-").tempdir().unwrap().keep();
        let write = |name, text: &str| fs::write(folder.join(name), text).unwrap();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let [key, accounts] = [(); 2].map(|()| KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap());
        let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap().self_signed(&key).unwrap();
        write("clients.crt", &authority.pem());
        write("server.crt", &certificate.pem());
        write("server.key", &key.serialize_pem());
        write("accounts.key", &accounts.serialize_pem());
        write("accounts.pub", &accounts.public_key_pem());
        let rules =
            json!([{"level": "Metadata", "users": ["daemon"], "omitStages": ["ResponseStarted", "ResponseComplete"]}]);
        write("audit.json", &json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}).to_string());
        write(
            "tokens.csv",
            &format!(
                "{ADMIN_TOKEN},admin,1,system:masters\n{GUEST_TOKEN},guest,2\n{DAEMON_TOKEN},daemon,3,system:masters\n"
            ),
        );

        let [etcd, peer, port] = [(); 3].map(|()| free_port());
        let etcd = format!("http://127.0.0.1:{etcd}");
        let peer = format!("http://127.0.0.1:{peer}");
        let etcd_args = format!(
            "--data-dir etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} --unsafe-no-fsync
             --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
        );
        let server_args = format!(
            "--etcd-servers {etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port}
             --tls-cert-file server.crt --tls-private-key-file server.key --client-ca-file clients.crt
             --endpoint-reconciler-type none --token-auth-file tokens.csv --authorization-mode RBAC
             --service-account-key-file accounts.pub --service-account-signing-key-file accounts.key
             --service-account-issuer https://127.0.0.1 --service-cluster-ip-range 10.96.0.0/24
             --disable-admission-plugins ServiceAccount --audit-policy-file audit.json --audit-log-path audit.log {flags}"
        );
        write("program", &find(program).display().to_string());
        let supervise = r#"while test -e program; do "$(cat program)" "$@" & echo $! >pid; wait; sleep 0.1; done"#;
        let guards = vec![
            ProcessGuard::remove_later(&folder),
            ProcessGuard::start(&folder, "etcd", &words(&etcd_args)),
            ProcessGuard::start(
                &folder,
                "sh",
                &[vec!["-c".into(), supervise.into(), "sh".into()], words(&server_args)].concat(),
            ),
        ];
        let mut control_plane = Self { port, folder, authority, guards };
        let admin = kubeconfig("admin", &control_plane.cluster(), &json!({"token": ADMIN_TOKEN}));
        let client = client(&admin);
        let log = control_plane.folder.join("sh.log");
        let ready = async || {
            let response = client.request_text(http::Request::get("/readyz").body(Vec::new()).unwrap()).await;
            response.map_err(|error| (error, fs::read_to_string(&log).unwrap().lines().last().map(String::from)))
        };
        wait_until(ready, Result::is_ok).await.unwrap();
        if with_controllers {
            fs::write(control_plane.folder.join("kubeconfig"), admin.to_string()).unwrap();
            let args =
                "--kubeconfig kubeconfig --leader-elect=false --secure-port 0 --kube-api-qps 500 --kube-api-burst 500
                        --controllers statefulset,deployment,replicaset,daemonset,disruption,job";
            control_plane.guards.push(ProcessGuard::start(
                &control_plane.folder,
                "kube-controller-manager",
                &words(args),
            ));
        }
        control_plane
    }

    pub fn admin_client(&self) -> Client {
        client(&kubeconfig("admin", &self.cluster(), &json!({"token": ADMIN_TOKEN})))
    }

    /// The certificate that a client has to trust, in PEM.
    pub fn ca_pem(&self) -> String {
        fs::read_to_string(self.folder.join("server.crt")).unwrap()
    }

    /// The `cluster` entry of a kubeconfig.
    pub fn cluster(&self) -> Value {
        let ca = STANDARD.encode(self.ca_pem());
        json!({"server": format!("https://127.0.0.1:{}", self.port), "certificate-authority-data": ca})
    }

    /// The verbs of the daemon's requests in a namespace according to the audit log, without dry runs.
    pub fn audited_verbs(&self, namespace: &str) -> std::collections::BTreeSet<String> {
        let log = fs::read_to_string(self.folder.join("audit.log")).unwrap();
        let entries = log
            .lines()
            .filter(|line| line.contains(namespace) && !line.contains("dryRun=All"))
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries.map(|entry| entry["verb"].as_str().unwrap().to_owned()).collect()
    }

    /// All of the daemon's requests, as `verb resource`.
    pub fn requests(&self) -> Vec<String> {
        let log = fs::read_to_string(self.folder.join("audit.log")).unwrap_or_default();
        let line = |entry: Value| format!("{} {}", text(&entry["verb"]), text(&entry["objectRef"]["resource"]));
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).map(line).collect()
    }

    /// An administrator's client certificate and key, in PEM.
    pub fn admin_certificate(&self) -> (String, String) {
        let mut params = CertificateParams::default();
        let key = KeyPair::generate().unwrap();
        params.distinguished_name.push(DnType::CommonName, "holder");
        params.distinguished_name.push(DnType::OrganizationName, "system:masters");
        (params.signed_by(&key, &self.authority).unwrap().pem(), key.serialize_pem())
    }
}
