//! A real Prometheus, and a real Alertmanager.

use fleetup::sim::remote::items;
use serde_json::{Value, json};

use super::{
    programs::{self, ProcessGuard},
    test_env::{TestEnv, http_client},
    wait_until,
};

/// A running Prometheus with at most one scrape target.
pub struct Prometheus {
    pub url: String,
    _guard: ProcessGuard,
    _folder: TestEnv,
}

impl Prometheus {
    pub fn start(target: &str, rules: Value) -> Self {
        let folder = TestEnv::empty();
        let address = format!("127.0.0.1:{}", programs::free_port());
        let targets = if target.is_empty() { vec![] } else { vec![target] };
        let job = json!({"job_name": "fleetup", "static_configs": [{"targets": targets}]});
        let global = json!({"scrape_interval": "250ms", "evaluation_interval": "250ms"});
        folder.write(
            "prometheus.yml",
            json!({"global": global, "scrape_configs": [job], "rule_files": ["rules.yml"]}).to_string(),
        );
        folder.write("rules.yml", json!({"groups": [{"name": "all", "rules": rules}]}).to_string());
        let args =
            ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", &format!("--web.listen-address={address}")];
        let guard = ProcessGuard::start(&folder.path(""), "prometheus", &args.map(String::from));
        Self { url: format!("http://{address}"), _guard: guard, _folder: folder }
    }

    async fn query(&self, query: &str) -> Option<Value> {
        http_client()
            .get(format!("{}/api/v1/query", self.url))
            .query(&[("query", query)])
            .send()
            .await
            .ok()?
            .json()
            .await
            .ok()
    }

    /// Waits until the query has returned a number at some time after `since`.
    pub async fn wait_for_data_since(&self, query: &str, since: jiff::Timestamp) {
        let query_range = async || {
            let [start, end] = [since, jiff::Timestamp::now()].map(|time| time.to_string());
            let range = [("query", query), ("start", &start), ("end", &end), ("step", "500ms")];
            let response =
                http_client().get(format!("{}/api/v1/query_range", self.url)).query(&range).send().await.unwrap();
            let response: Value = response.json().await.unwrap();
            assert_eq!(response["status"], "success", "{query}: {response}");
            let mut samples = items(&response["data"]["result"]).flat_map(|series| items(&series["values"]));
            (query, samples.any(|sample| sample[1] != "NaN"))
        };
        wait_until(query_range, |(_, has_data)| *has_data).await;
    }

    /// Waits until the query's first sample has this value.
    pub async fn wait_for_value(&self, query: &str, expected: &str) {
        let has_value = |(_, response): &(&str, Option<Value>)| {
            response.as_ref().is_some_and(|body| body["data"]["result"][0]["value"][1] == expected)
        };
        wait_until(async || (query, self.query(query).await), has_value).await;
    }
}

/// A running Alertmanager that notifies nobody.
pub struct Alertmanager {
    pub url: String,
    _guard: ProcessGuard,
    _folder: TestEnv,
}

impl Alertmanager {
    pub async fn start() -> Self {
        let folder = TestEnv::empty();
        let address = format!("127.0.0.1:{}", programs::free_port());
        folder.write(
            "config.yml",
            json!({"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}).to_string(),
        );
        // Debian's build of Alertmanager needs these templates to exist.
        for template in ["default.tmpl", "email.tmpl"] {
            folder.write(template, "");
        }
        let args = [
            "--config.file=config.yml",
            "--storage.path=data",
            "--cluster.listen-address=",
            &format!("--web.listen-address={address}"),
        ];
        let guard = ProcessGuard::start(&folder.path(""), "alertmanager", &args.map(String::from));
        let url = format!("http://{address}");
        wait_until(async || http_client().get(format!("{url}/-/ready")).send().await.is_ok(), |is_up| *is_up).await;
        Self { url, _guard: guard, _folder: folder }
    }

    /// The silences that have not expired.
    pub async fn silences(&self) -> Vec<Value> {
        let all: Vec<Value> =
            http_client().get(format!("{}/api/v2/silences", self.url)).send().await.unwrap().json().await.unwrap();
        all.into_iter().filter(|silence| silence["status"]["state"] != "expired").collect()
    }
}
