//! An instant query, and an answer that is only believed when it says that it is whole.

use jiff::Timestamp;
use serde::Deserialize;

use super::{Answer, Web};
use crate::domain::types::names::Labels;

pub struct Sample {
    pub labels: Labels,
    pub value: f64,
}

#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum Reply {
    Success {
        data: Data,
        #[serde(default)]
        warnings: Vec<String>,
    },
    Error {
        error: String,
    },
}

#[derive(Deserialize)]
#[serde(tag = "resultType", content = "result", rename_all = "lowercase")]
enum Data {
    Vector(Vec<Series>),
    Scalar((f64, String)),
}

#[derive(Deserialize)]
struct Series {
    metric: Labels,
    value: (f64, String),
}

/// Thanos lists among its warnings the hints that Prometheus keeps apart as `infos`. They leave the answer whole.
fn is_hint(warning: &str) -> bool {
    warning.starts_with("PromQL info")
}

pub async fn query(web: &Web<'_>, query: &str, at: Option<Timestamp>) -> Result<Vec<Sample>, String> {
    let time = at.map(|at| format!("{at:.3}"));
    let parameters: Vec<_> = [("query", query)].into_iter().chain(time.as_deref().map(|time| ("time", time))).collect();
    let Answer { status, body, .. } = web.get(&["api", "v1", "query"], &parameters).await?;
    let sample = |labels, (_, value): (f64, String)| Sample { labels, value: value.parse().unwrap_or(f64::NAN) };
    let problem = match serde_json::from_slice(&body) {
        Ok(Reply::Error { error }) => format!("refuses the query: {error}"),
        _ if !status.is_success() => format!("answers {status}"),
        Err(_) => "does not answer like Prometheus, with an instant vector or a scalar".into(),
        // This is how Thanos says that a part of the data is missing.
        Ok(Reply::Success { warnings, .. }) if !warnings.iter().all(|it| is_hint(it)) => {
            format!("warns: {}", warnings.join("; "))
        }
        Ok(Reply::Success { data: Data::Scalar(value), .. }) => return Ok(vec![sample(Labels::new(), value)]),
        Ok(Reply::Success { data: Data::Vector(all), .. }) => {
            return Ok(all.into_iter().map(|it| sample(it.metric, it.value)).collect());
        }
    };
    Err(format!("{} {problem}", web.shown()))
}
