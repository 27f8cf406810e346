//! Check `alerts`: nothing that matters is firing.

use std::collections::BTreeSet;

use async_trait::async_trait;
use jiff::Timestamp;

use super::{Check, prometheus, unknown, web::web_check};
use crate::{
    config::{
        scalars::or_empty,
        text::{Mistake, Text},
    },
    domain::{health::Reading, names::some_of, window::Span},
    k8s::reader::Reader,
};

const FIRING: &str = r#"ALERTS{alertstate="firing"}"#;

web_check! {
    pub struct AlertsCheck {
        /// Only alerts of these severities count. Default: all.
        #[serde(default, deserialize_with = "or_empty")]
        severities: Vec<Text>,
        /// Only alerts of these namespaces count, and those of none. Default: all.
        #[serde(default, deserialize_with = "or_empty")]
        namespaces: Vec<Text>,
        /// Names of alerts that never count.
        #[serde(default, deserialize_with = "or_empty")]
        ignore: Vec<Text>,
    }
}

impl AlertsCheck {
    /// The filters are applied here, so that no text of the user's goes into a query.
    async fn names(&self, query: &str, at: Option<Timestamp>) -> Result<BTreeSet<String>, String> {
        let has = |list: &[Text], value: &String| list.iter().any(|item| item.eq_ignore_ascii_case(value));
        let is_wanted =
            |list: &[Text], value: Option<&String>| list.is_empty() || value.is_none_or(|value| has(list, value));
        let samples =
            prometheus::query(&self.web(), &format!("count by (alertname, severity, namespace) ({query})"), at).await?;
        let counting = samples.into_iter().map(|sample| sample.labels).filter(|labels| {
            is_wanted(&self.severities, labels.get("severity")) && is_wanted(&self.namespaces, labels.get("namespace"))
        });
        Ok(counting
            .map(|mut labels| labels.remove("alertname").unwrap_or_default())
            .filter(|name| !has(&self.ignore, name))
            .collect())
    }

    pub async fn fired_during(&self, Span { start, end }: Span) -> Result<BTreeSet<String>, String> {
        let range = end.duration_since(start).as_millis().max(1);
        // An alert that was firing at the end may have had no sample since the start.
        self.names(&format!("max_over_time({FIRING}[{range}ms]) or {FIRING}"), Some(end)).await
    }
}

#[async_trait(?Send)]
impl Check for AlertsCheck {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("alerts")
    }

    fn validate(&self) -> Result<(), Mistake> {
        self.web().validate()
    }

    async fn read(&self, _: &mut Reader) -> Reading {
        let failing =
            |names: BTreeSet<_>| Reading::failing_if(!names.is_empty(), format!("firing: {}", some_of(&names)));
        self.names(FIRING, None).await.map_or_else(unknown, failing)
    }
}
