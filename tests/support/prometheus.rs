//! A real Prometheus.

use serde_json::{Value, json};

use super::{
    lab::{Lab, web},
    programs::{self, Leash},
    until,
};

pub struct Prometheus {
    pub url: String,
    _leash: Leash,
    _folder: Lab,
}

impl Prometheus {
    pub fn start(target: &str, rules: Value) -> Self {
        let (folder, address) = (Lab::empty(), format!("127.0.0.1:{}", programs::free_port()));
        let job = json!({"job_name": "target", "static_configs": [{"targets": [target]}]});
        let global = json!({"scrape_interval": "250ms", "evaluation_interval": "250ms"});
        folder.write(
            "prometheus.yml",
            json!({"global": global, "scrape_configs": [job], "rule_files": ["rules.yml"]}).to_string(),
        );
        folder.write("rules.yml", json!({"groups": [{"name": "all", "rules": rules}]}).to_string());
        let args =
            ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", &format!("--web.listen-address={address}")];
        let leash = Leash::start(&folder.path(""), "prometheus", &args.map(String::from));
        Self { url: format!("http://{address}"), _leash: leash, _folder: folder }
    }

    async fn query(&self, query: &str) -> Option<Value> {
        web().get(format!("{}/api/v1/query", self.url)).query(&[("query", query)]).send().await.ok()?.json().await.ok()
    }

    /// Waits until the query's first sample has this value.
    pub async fn finds(&self, query: &str, expected: &str) {
        let is_there = |(_, answer): &(&str, Option<Value>)| {
            answer.as_ref().is_some_and(|it| it["data"]["result"][0]["value"][1] == expected)
        };
        until(async || (query, self.query(query).await), is_there).await;
    }
}
