//! Check `alerts`: nothing that matters is firing.

use std::collections::BTreeSet;

use async_trait::async_trait;
use jiff::Timestamp;

use super::{Check, http_settings::web_check, prometheus, unknown};
use crate::{
    clients,
    domain::{health::CheckReading, schedule::window::Span, types::names::short_list},
    k8s::{rbac::Permission, read::Reader},
    schema::{
        scalars::or_empty,
        text::{FieldError, Text},
    },
};

const FIRING: &str = r#"ALERTS{alertstate="firing"}"#;

web_check! {
    pub struct AlertsCheck {
        /// Only alerts of these severities count. Default: all, but only `critical` with no `url`.
        #[serde(default, deserialize_with = "or_empty")]
        severities: Vec<Text>,
        /// Only alerts of these namespaces count, and those of none. Default: all.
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

impl AlertsCheck {
    /// The filters are applied here, so that no text of the user's goes into a query.
    async fn names(&self, query: &str, at: Option<Timestamp>, reader: &mut Reader) -> Result<BTreeSet<String>, String> {
        let has = |list: &[Text], value: &String| list.iter().any(|item| item.eq_ignore_ascii_case(value));
        let is_wanted =
            |list: &[Text], value: Option<&String>| list.is_empty() || value.is_none_or(|value| has(list, value));
        let source = prometheus::locate(self.url.as_ref(), self.web(), reader).await?;
        let samples =
            clients::prometheus::query(&source, &format!("count by (alertname, severity, namespace) ({query})"), at)
                .await
                .map_err(|error| error.to_string())?;
        // Some of OpenShift's alerts always fire.
        let critical = [Text::from("critical".to_owned())];
        let severities =
            if self.url.is_none() && self.severities.is_empty() { &critical[..] } else { &self.severities };
        let counting = samples.into_iter().map(|sample| sample.labels).filter(|labels| {
            is_wanted(severities, labels.get("severity")) && is_wanted(&self.namespaces, labels.get("namespace"))
        });
        Ok(counting
            .map(|mut labels| labels.remove("alertname").unwrap_or_default())
            .filter(|name| !has(&self.ignore, name) && is_wanted(&self.only, Some(name)))
            .collect())
    }

    pub async fn fired_during(
        &self,
        Span { start, end }: Span,
        reader: &mut Reader,
    ) -> Result<BTreeSet<String>, String> {
        let range = end.duration_since(start).as_millis().max(1);
        // An alert that was firing at the end may have had no sample since the start.
        self.names(&format!("max_over_time({FIRING}[{range}ms]) or {FIRING}"), Some(end), reader).await
    }
}

#[async_trait(?Send)]
impl Check for AlertsCheck {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("alerts")
    }

    fn validate(&self) -> Result<(), FieldError> {
        self.web().validate()
    }

    fn permissions(&self) -> Vec<Permission> {
        prometheus::permissions(self.url.as_ref())
    }

    async fn read(&self, reader: &mut Reader) -> CheckReading {
        let failing =
            |names: BTreeSet<_>| CheckReading::failing_if(!names.is_empty(), format!("firing: {}", short_list(&names)));
        self.names(FIRING, None, reader).await.map_or_else(unknown, failing)
    }
}
