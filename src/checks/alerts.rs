//! Check `alerts`: none of the selected Prometheus alerts is firing.

use std::collections::BTreeSet;

use async_trait::async_trait;
use jiff::Timestamp;

use super::{
    Check,
    http_settings::http_based_check,
    prometheus::{self, PrometheusError},
    unknown,
};
use crate::{
    clients::prometheus::Sample,
    domain::{health::CheckReading, schedule::window::Span, types::names::short_list},
    k8s::{rbac::Permission, read::Reader},
    schema::{
        scalars::or_empty,
        text::{FieldError, Text},
    },
};

const FIRING: &str = r#"ALERTS{alertstate="firing"}"#;

http_based_check! {
    /// Fails while a selected alert is firing.
    pub struct AlertsCheck {
        /// Only alerts of these severities count. Default: all, but only `critical` with no `url`.
        #[serde(default, deserialize_with = "or_empty")]
        severities: Vec<Text>,
        /// Only alerts of these namespaces count, and alerts that have no namespace. Default: all.
        #[serde(default, deserialize_with = "or_empty")]
        namespaces: Vec<Text>,
        /// Only alerts of these names count. Default: all.
        #[serde(default, deserialize_with = "or_empty")]
        only: Vec<Text>,
        /// Names of alerts that never count.
        #[serde(default, deserialize_with = "or_empty")]
        ignore: Vec<Text>,
    }
}

fn contains(list: &[Text], value: &str) -> bool {
    list.iter().any(|item| item.eq_ignore_ascii_case(value))
}

/// An empty filter lets every alert through, and an alert without the label passes every filter.
fn passes(filter: &[Text], label: Option<&String>) -> bool {
    filter.is_empty() || label.is_none_or(|value| contains(filter, value))
}

impl AlertsCheck {
    /// The names of the alerts in `series` that count.
    async fn alert_names(
        &self,
        series: &str,
        at: Option<Timestamp>,
        reader: &mut Reader,
    ) -> Result<BTreeSet<String>, PrometheusError> {
        let query = format!("count by (alertname, severity, namespace) ({series})");
        let samples = prometheus::query(self.url.as_ref(), self.endpoint(), &query, at, reader).await?;
        // Some of OpenShift's lesser alerts always fire.
        let critical = [Text::from("critical".to_owned())];
        let severities =
            if self.url.is_none() && self.severities.is_empty() { &critical[..] } else { &self.severities };
        // The filters are applied here, so that no text from the fleet file goes into the query.
        let mut names = BTreeSet::new();
        for Sample { mut labels, .. } in samples {
            let name = labels.remove("alertname").unwrap_or_default();
            if passes(severities, labels.get("severity"))
                && passes(&self.namespaces, labels.get("namespace"))
                && passes(&self.only, Some(&name))
                && !contains(&self.ignore, &name)
            {
                names.insert(name);
            }
        }
        Ok(names)
    }

    /// The names of the alerts that count and that fired at any time in `span`.
    pub async fn fired_during(&self, span: Span, reader: &mut Reader) -> Result<BTreeSet<String>, PrometheusError> {
        let range = span.end.duration_since(span.start).as_millis().max(1);
        // An alert that was firing at the end may have had no sample since the start.
        self.alert_names(&format!("max_over_time({FIRING}[{range}ms]) or {FIRING}"), Some(span.end), reader).await
    }
}

#[async_trait(?Send)]
impl Check for AlertsCheck {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("alerts")
    }

    fn validate(&self) -> Result<(), FieldError> {
        self.endpoint().validate()
    }

    fn permissions(&self) -> Vec<Permission> {
        prometheus::permissions(self.url.as_ref())
    }

    async fn read(&self, reader: &mut Reader) -> CheckReading {
        match self.alert_names(FIRING, None, reader).await {
            Ok(names) => CheckReading::failing_if(!names.is_empty(), format!("firing: {}", short_list(&names))),
            Err(error) => unknown(error),
        }
    }
}
