//! Instant queries to Prometheus. A response with warnings is an error, because its data may be partial.

use jiff::Timestamp;
use reqwest::StatusCode;
use serde::Deserialize;

use super::{HttpEndpoint, HttpError, HttpResponse};
use crate::domain::types::names::Labels;

/// Why a query has no result that can be trusted.
#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error("{url} refuses the query: {message}")]
    Refused { url: String, message: String },
    #[error("{url} answers {status}")]
    Status { url: String, status: StatusCode },
    #[error("{url} does not answer like Prometheus, with an instant vector or a scalar")]
    NotPrometheus { url: String },
    #[error("{url} warns: {}", warnings.join("; "))]
    Warnings { url: String, warnings: Vec<String> },
}

/// One series of a query's result.
pub struct Sample {
    pub labels: Labels,
    pub value: f64,
}

#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum QueryResponse {
    Success {
        data: QueryData,
        #[serde(default)]
        warnings: Vec<String>,
    },
    Error {
        error: String,
    },
}

#[derive(Deserialize)]
#[serde(tag = "resultType", content = "result", rename_all = "lowercase")]
enum QueryData {
    Vector(Vec<Series>),
    Scalar((f64, String)),
}

#[derive(Deserialize)]
struct Series {
    metric: Labels,
    value: (f64, String),
}

/// Thanos lists among its warnings the hints that Prometheus keeps apart as `infos`. They mean no missing data.
fn is_hint(warning: &str) -> bool {
    warning.starts_with("PromQL info")
}

pub async fn query(endpoint: &HttpEndpoint<'_>, query: &str, at: Option<Timestamp>) -> Result<Vec<Sample>, QueryError> {
    let time = at.map(|at| format!("{at:.3}"));
    let parameters: Vec<_> = [("query", query)].into_iter().chain(time.as_deref().map(|time| ("time", time))).collect();
    let HttpResponse { status, body, .. } = endpoint.get(&["api", "v1", "query"], &parameters).await?;
    let sample = |labels, (_, value): (f64, String)| Sample { labels, value: value.parse().unwrap_or(f64::NAN) };
    let url = endpoint.display_name().to_owned();
    match serde_json::from_slice(&body) {
        Ok(QueryResponse::Error { error }) => Err(QueryError::Refused { url, message: error }),
        _ if !status.is_success() => Err(QueryError::Status { url, status }),
        Err(_) => Err(QueryError::NotPrometheus { url }),
        // This is how Thanos says that a part of the data is missing.
        Ok(QueryResponse::Success { warnings, .. }) if !warnings.iter().all(|warning| is_hint(warning)) => {
            Err(QueryError::Warnings { url, warnings })
        }
        Ok(QueryResponse::Success { data: QueryData::Scalar(value), .. }) => Ok(vec![sample(Labels::new(), value)]),
        Ok(QueryResponse::Success { data: QueryData::Vector(all), .. }) => {
            Ok(all.into_iter().map(|series| sample(series.metric, series.value)).collect())
        }
    }
}
