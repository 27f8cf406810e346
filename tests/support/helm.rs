//! Charts for tests, and the real Helm as an administrator would run it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use fleetup::sim::remote::{items, text};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    control_plane::{self, ADMIN_TOKEN},
    http_server::HttpServer,
    member::Member,
    programs::{find, output},
    registry::Registry,
    test_env::TestEnv,
    wait_until,
};

pub const HELM_3: &str = "helm3";
pub const HELM_4: &str = "helm";
/// A value that every test release has, and that fleetup must never store or show.
pub const PASSWORD: &str = "hunter2";

const WORKLOAD: &str = r#"
apiVersion: apps/v1
kind: {{ .Values.kind }}
metadata: {name: {{ .Release.Name }}, labels: {{ toJson .Values.labels }}}
spec:
  {{- if eq .Values.kind "StatefulSet" }}
  serviceName: cart
  updateStrategy: {type: {{ .Values.strategy }}}
  {{- end }}
  replicas: 3
  selector: {matchLabels: {app: {{ .Release.Name }}}}
  template:
    metadata: {labels: {app: {{ .Release.Name }}}}
    spec: {containers: [{name: cart, image: "shop/cart:{{ .Values.tag }}"}]}
"#;
const SECRET: &str = r#"
apiVersion: v1
kind: Secret
metadata: {name: {{ .Release.Name }}}
stringData: {password: {{ quote .Values.password }}}
"#;
/// A hook that keeps Helm running for as long as pods with the tag `hook` hang.
pub const POST_UPGRADE_HOOK: (&str, &str) = (
    "templates/hook.yaml",
    r#"
apiVersion: batch/v1
kind: Job
metadata: {name: migrate, annotations: {helm.sh/hook: post-upgrade}}
spec:
  backoffLimit: 0
  template: {spec: {restartPolicy: Never, containers: [{name: migrate, image: "shop/migrate:hook"}]}}
"#,
);

/// A folder with versions of the chart `cart`, whose default image tag is the chart's version.
pub struct Charts(TempDir);

impl Charts {
    pub fn new(versions: &[&str]) -> Self {
        let charts = Self(tempfile::tempdir().unwrap());
        for version in versions {
            charts.write(version, &[]);
        }
        charts
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    /// With `{{ to }}` as the version, this is a driver's `chart`.
    pub fn path(&self, version: &str) -> String {
        self.folder().join(format!("cart-{version}")).display().to_string()
    }

    /// Writes a version of the chart. `extra_files` may replace the usual files.
    pub fn write(&self, version: &str, extra_files: &[(&str, &str)]) {
        let metadata = format!("{{apiVersion: v2, name: cart, version: {version}}}");
        let values =
            format!("{{tag: {version}, kind: Deployment, strategy: RollingUpdate, labels: {{}}, password: none}}");
        let files = [
            ("Chart.yaml", metadata.as_str()),
            ("values.yaml", &values),
            ("templates/workload.yaml", WORKLOAD),
            ("templates/secret.yaml", SECRET),
            ("templates/NOTES.txt", "The password is {{ .Values.password }}."),
        ];
        for (name, content) in files.iter().chain(extra_files) {
            let path = PathBuf::from(self.path(version)).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
    }

    /// Returns the path of the archive.
    pub async fn package(&self, version: &str) -> String {
        output(HELM_4, &["package", &self.path(version), "--destination", self.folder().to_str().unwrap()], "").await;
        format!("{}.tgz", self.path(version))
    }

    /// Pushes a version to `oci://HOST/charts/cart`.
    pub async fn push(&self, version: &str, registry: &Registry) {
        let url = format!("oci://{}/charts", registry.host());
        output(HELM_4, &["push", &self.package(version).await, &url, "--plain-http"], "").await;
    }

    /// Serves these versions as a chart repository.
    pub async fn serve(&self, versions: &[&str]) -> HttpServer {
        for version in versions {
            self.package(version).await;
        }
        let folder = self.folder().to_owned();
        output(HELM_4, &["repo", "index", folder.to_str().unwrap()], "").await;
        HttpServer::start(false, move |request| {
            let file = fs::read(folder.join(request.uri().path().trim_start_matches('/')));
            let status = if file.is_ok() { 200 } else { 404 };
            std::future::ready(http::Response::builder().status(status).body(file.unwrap_or_default()).unwrap())
        })
        .await
    }
}

/// One Helm program, for the release `cart` in one member.
pub struct HelmCli<'a> {
    program: &'static str,
    member: &'a Member,
}

impl<'a> HelmCli<'a> {
    pub fn new(program: &'static str, member: &'a Member) -> Self {
        Self { program, member }
    }

    /// Runs Helm as an administrator, and returns whether it has succeeded, and its output.
    pub async fn try_run(&self, args: &[&str]) -> (bool, String) {
        let home = tempfile::tempdir().unwrap();
        let config = control_plane::kubeconfig("admin", &self.member.cluster, &json!({"token": ADMIN_TOKEN}));
        fs::write(home.path().join("config"), config.to_string()).unwrap();
        let mut command = tokio::process::Command::new(find(self.program));
        command.args(args).args(["--namespace", &self.member.namespace]).env_clear().kill_on_drop(true);
        let ended =
            command.env("HOME", home.path()).env("KUBECONFIG", home.path().join("config")).output().await.unwrap();
        let is_success = ended.status.success();
        (is_success, String::from_utf8(if is_success { ended.stdout } else { ended.stderr }).unwrap())
    }

    pub async fn run(&self, args: &[&str]) -> String {
        let (is_success, output) = self.try_run(args).await;
        assert!(is_success, "{} {args:?}: {output}", self.program);
        output
    }

    /// Installs the chart with [`PASSWORD`] and the values in `set`, and waits for its pods.
    pub async fn install(&self, chart: &str, set: &str) {
        self.run(&["install", "cart", chart, "--set", &format!("password={PASSWORD},{set}")]).await;
        let kinds = ["deployments", "statefulsets"];
        let available = async || {
            let mut counts = Vec::new();
            for kind in kinds {
                let list = self.member.get(&format!("apis/apps/v1/{kind}")).await;
                counts.extend(items(&list["items"]).map(|workload| workload["status"]["availableReplicas"].clone()));
            }
            counts
        };
        wait_until(available, |counts| counts.iter().all(|count| *count == 3)).await;
    }

    /// The status and the chart of each revision, such as `deployed cart-1.1.0`.
    pub async fn history(&self) -> Vec<String> {
        let history: Value = serde_json::from_str(&self.run(&["history", "cart", "--output", "json"]).await).unwrap();
        items(&history).map(|revision| format!("{} {}", text(&revision["status"]), text(&revision["chart"]))).collect()
    }

    pub async fn values(&self) -> Value {
        serde_json::from_str(&self.run(&["get", "values", "cart", "--output", "json"]).await).unwrap()
    }
}

/// Whether the latest revision in the member's namespace is pending, according to the Secrets' labels. An earlier
/// revision stays pending after a rollback has cleared it.
pub async fn has_pending_revision(member: &Member) -> bool {
    let secrets = member.get("api/v1/secrets").await;
    let labels = items(&secrets["items"]).map(|secret| &secret["metadata"]["labels"]);
    let latest = labels.max_by_key(|labels| text(&labels["version"]).parse::<u32>().ok());
    latest.is_some_and(|labels| text(&labels["status"]).starts_with("pending"))
}

/// The driver for the release `cart`. `extra` is merged over its settings.
pub fn driver(chart: &str, extra: Value) -> Value {
    let mut settings = json!({"namespace": "{{ cluster.labels.namespace }}", "release": "cart", "chart": chart});
    json_patch::merge(&mut settings, &extra);
    json!({"statefulSet": null, "helm": settings})
}

/// Writes the program `./helm`, which adds its process ID and its arguments to the file `helm.log`, runs the shell
/// commands in `before`, and then becomes the real Helm.
pub fn write_wrapper(env: &TestEnv, program: &str, before: &str) {
    let folder = env.path("").display().to_string();
    let real = find(program).display().to_string();
    env.write_script(
        "helm",
        &format!(
            "#!/bin/sh\nfolder={folder} real={real}\necho $$ \"$@\" >>$folder/helm.log\n{before}\nexec $real \"$@\"\n"
        ),
    );
}
