//! The recipe for EKS with the real AWS CLI, which talks to a stand-in on loopback with made-up keys.

use std::{collections::BTreeMap, sync::Arc};

use fleetup::sim::{
    kinds,
    remote::{JsonApi, text},
    standins::nodes,
};
use http::{Request, Response};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::recipes::env_from_recipe;
use crate::support::{
    assert_contains_all,
    http_server::{HttpServer, json_response},
    member::{Backend, Member},
    targets::cluster::kubelet_version,
    test_env::{TestEnv, upgrade},
    wait_until,
};

const PROFILE: &str = "[profile profile]\naws_access_key_id = made-up\naws_secret_access_key = made-up\n";

struct Update {
    /// The node that stands for the control plane or the node group under update.
    node: String,
    version: String,
    status: &'static str,
}

/// The node `server-1` stands for the control plane, and each agent for a node group of its name.
struct Eks {
    nodes: JsonApi,
    /// The AMI type of each node group that is not on AL2023.
    images: BTreeMap<&'static str, &'static str>,
    /// The node group whose next update fails.
    failing: Option<&'static str>,
    updates: Vec<Update>,
}

impl Eks {
    async fn minor(&self, node: &str) -> String {
        nodes::version(&self.nodes.get(node).await.unwrap())[1..5].to_owned()
    }

    async fn start_update(&mut self, node: &str, body: &str) -> Result<Value, &'static str> {
        let version = text(&serde_json::from_str::<Value>(body).unwrap()["version"]).to_owned();
        let control_plane = self.minor(nodes::SERVER).await;
        if self.updates.iter().any(|update| update.status == "InProgress") {
            return Err("an update is in progress");
        }
        for group in nodes::AGENTS {
            if node == nodes::SERVER && self.minor(group).await != control_plane {
                return Err("a node group is not on the version of the cluster");
            }
            if node == group && (version != control_plane || self.images.contains_key(group)) {
                return Err("the node group cannot have that version");
            }
        }
        self.updates.push(Update { node: node.into(), version, status: "InProgress" });
        Ok(json!({"update": {"id": (self.updates.len() - 1).to_string(), "status": "InProgress"}}))
    }

    /// An update is in progress when it is first described, and has ended when it is described again.
    async fn describe_update(&mut self, id: usize, query: &str) -> Result<Value, &'static str> {
        let update = &mut self.updates[id];
        if update.node != nodes::SERVER && query != format!("nodegroupName={}", update.node) {
            return Err("there is no such update");
        }
        let error = json!({"errorCode": "PodEvictionFailure", "errorMessage": "pods could not be evicted"});
        let answer = json!({"update": {"status": update.status, "errors": [error]}});
        if update.status == "InProgress" && self.failing.take_if(|group| *group == update.node).is_some() {
            update.status = "Failed";
        } else if update.status == "InProgress" {
            update.status = "Successful";
            nodes::set_version(&self.nodes, &update.node, &format!("v{}.1-eks-49a6c0", update.version)).await.unwrap();
        }
        Ok(answer)
    }

    /// The cluster and its groups always report ACTIVE, as they do just after an update has begun and after it has
    /// failed.
    async fn answer(&mut self, request: Request<String>) -> Response<String> {
        let path: Vec<_> = request.uri().path().split('/').skip(1).collect();
        let answer = match (request.method().as_str(), &path[..]) {
            ("GET", ["clusters", "one"]) => {
                Ok(json!({"cluster": {"status": "ACTIVE", "version": self.minor(nodes::SERVER).await}}))
            }
            ("GET", ["clusters", "one", "node-groups"]) => Ok(json!({"nodegroups": nodes::AGENTS})),
            ("GET", ["clusters", "one", "node-groups", group]) => {
                let image = self.images.get(group).unwrap_or(&"AL2023_x86_64_STANDARD");
                Ok(json!({"nodegroup": {"status": "ACTIVE", "version": self.minor(group).await, "amiType": image}}))
            }
            ("GET", ["clusters", "one", "updates", id]) => {
                self.describe_update(id.parse().unwrap(), request.uri().query().unwrap_or_default()).await
            }
            ("POST", ["clusters", "one", "updates"]) => self.start_update(nodes::SERVER, request.body()).await,
            ("POST", ["clusters", "one", "node-groups", group, "update-version"]) => {
                self.start_update(group, request.body()).await
            }
            _ => Err("there is no such operation"),
        };
        match answer {
            Ok(answer) => json_response(200, &answer),
            Err(message) => json_response(400, &json!({"__type": "InvalidRequestException", "message": message})),
        }
    }
}

struct Cluster {
    member: Member,
    eks: Arc<Mutex<Eks>>,
    env: TestEnv,
    _server: HttpServer,
}

impl Cluster {
    async fn on_1_33() -> Self {
        let member = Member::empty(Backend::Simulated, "one").await;
        let nodes = member.remote(kinds::NODE);
        nodes::install(&nodes, "v1.33.1-eks-49a6c0", json!({})).await.unwrap();
        let eks = Arc::new(Mutex::new(Eks { nodes, images: BTreeMap::new(), failing: None, updates: Vec::new() }));
        let shared = eks.clone();
        let server = HttpServer::start(false, move |request| {
            let eks = shared.clone();
            async move { eks.lock().await.answer(request).await }
        })
        .await;
        let mut env = env_from_recipe("eks", &member, "1.34");
        env.write("aws.ini", PROFILE);
        env.variables.extend([
            ("AWS_CONFIG_FILE", env.path("aws.ini").display().to_string()),
            ("AWS_ENDPOINT_URL", server.url.clone()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
        ]);
        Self { member, eks, env, _server: server }
    }

    async fn updates(&self) -> Vec<String> {
        self.eks
            .lock()
            .await
            .updates
            .iter()
            .map(|update| format!("{} {} {}", update.node, update.version, update.status))
            .collect()
    }
}

#[tokio::test]
async fn a_lagging_node_group_goes_first_and_a_retry_continues_from_the_failed_update() {
    let cluster = Cluster::on_1_33().await;
    nodes::set_version(&cluster.member.remote(kinds::NODE), "agent-1", "v1.32.1-eks-49a6c0").await.unwrap();
    cluster.eks.lock().await.failing = Some("agent-2");
    let daemon = cluster.env.start_daemon(&[]).await;
    // Each call of the CLI takes a second or more, so a single wait for all updates could time out.
    for count in 1..=4 {
        wait_until(async || cluster.updates().await, |updates| updates.len() >= count).await;
    }
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Failed").await["message"],
        &["agent-2", "pods could not be evicted"],
    );
    cluster.env.run_ok_when_idle("retry cart --cluster one").await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(
        cluster.updates().await,
        [
            "agent-1 1.33 Successful",
            "server-1 1.34 Successful",
            "agent-1 1.34 Successful",
            "agent-2 1.34 Failed",
            "agent-2 1.34 Successful"
        ]
    );
    assert_eq!(kubelet_version(&cluster.member).await.unwrap(), "v1.34.1-eks-49a6c0");
}

#[tokio::test]
async fn the_control_plane_is_not_upgraded_if_a_node_group_could_not_follow() {
    for (image, cause) in [("AL2_x86_64", "Amazon Linux 2 ends at 1.32"), ("CUSTOM", "launch template")] {
        let cluster = Cluster::on_1_33().await;
        cluster.eks.lock().await.images.insert("agent-2", image);
        assert_contains_all(&upgrade(&cluster.env.run_once(1).await, "one")["message"], &["node group agent-2", cause]);
        assert_eq!(cluster.updates().await, [""; 0]);
    }
}
