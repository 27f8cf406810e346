//! A real Prometheus, and a real Alertmanager.

use fleetup::sim::remote::items;
use serde_json::{Value, json};

use super::{
    lab::{TestEnv, http_client},
    programs::{self, ProcessGuard},
    wait_until,
};

pub struct Prometheus {
    pub url: String,
    _guard: ProcessGuard,
    _folder: TestEnv,
}

impl Prometheus {
    pub fn start(target: &str, rules: Value) -> Self {
        let (folder, address) = (TestEnv::empty(), format!("127.0.0.1:{}", programs::free_port()));
        let job = json!({"job_name": "fleetup", "static_configs": [{"targets": Some(target).filter(|it| !it.is_empty()).as_slice()}]});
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

    /// Waits until the query has given a number at some time since then.
    pub async fn wait_for_data_since(&self, query: &str, since: jiff::Timestamp) {
        let ask = async || {
            let [start, end] = [since, jiff::Timestamp::now()].map(|time| time.to_string());
            let range = [("query", query), ("start", &start), ("end", &end), ("step", "500ms")];
            let answer =
                http_client().get(format!("{}/api/v1/query_range", self.url)).query(&range).send().await.unwrap();
            let answer: Value = answer.json().await.unwrap();
            assert_eq!(answer["status"], "success", "{query}: {answer}");
            let mut samples = items(&answer["data"]["result"]).flat_map(|series| items(&series["values"]));
            (query, samples.any(|sample| sample[1] != "NaN"))
        };
        wait_until(ask, |(_, has_data)| *has_data).await;
    }

    /// Waits until the query's first sample has this value.
    pub async fn wait_for_value(&self, query: &str, expected: &str) {
        let is_there = |(_, answer): &(&str, Option<Value>)| {
            answer.as_ref().is_some_and(|it| it["data"]["result"][0]["value"][1] == expected)
        };
        wait_until(async || (query, self.query(query).await), is_there).await;
    }
}

pub struct Alertmanager {
    pub url: String,
    _guard: ProcessGuard,
    _folder: TestEnv,
}

impl Alertmanager {
    pub async fn start() -> Self {
        let (folder, address) = (TestEnv::empty(), format!("127.0.0.1:{}", programs::free_port()));
        folder.write(
            "config.yml",
            json!({"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}).to_string(),
        );
        // Debian's build needs them to exist.
        ["default.tmpl", "email.tmpl"].into_iter().for_each(|template| folder.write(template, ""));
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

    /// Those that have not ended.
    pub async fn silences(&self) -> Vec<Value> {
        let all: Vec<Value> =
            http_client().get(format!("{}/api/v2/silences", self.url)).send().await.unwrap().json().await.unwrap();
        all.into_iter().filter(|silence| silence["status"]["state"] != "expired").collect()
    }
}
