//! Check `promql`: every sample of a query is within its bounds.

use async_trait::async_trait;

use super::{Check, http_settings::web_check, prometheus, unknown};
use crate::{
    clients,
    domain::{health::CheckReading, types::names::short_list},
    k8s::{rbac::Permission, read::Reader},
    schema::text::{FieldError, Text},
};

web_check! {
    pub struct PromqlCheck {
        query: Text,
        /// The lowest value that is healthy.
        min: Option<f64>,
        /// The highest value that is healthy.
        max: Option<f64>,
    }
}

#[async_trait(?Send)]
impl Check for PromqlCheck {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("promql")
    }

    fn validate(&self) -> Result<(), FieldError> {
        match (self.min, self.max) {
            (None, None) => Err(FieldError::at("query", "give a threshold: `max`, `min` or both")),
            (min, max) if min.iter().chain(&max).any(|bound| !bound.is_finite()) => {
                Err(FieldError::at("query", "a threshold has to be a finite number"))
            }
            (Some(min), Some(max)) if min > max => {
                Err(FieldError::at("min", "it is above `max`, so nothing could pass"))
            }
            _ => self.web().validate(),
        }
    }

    fn permissions(&self) -> Vec<Permission> {
        prometheus::permissions(self.url.as_ref())
    }

    async fn read(&self, reader: &mut Reader) -> CheckReading {
        let samples = async {
            clients::prometheus::query(
                &prometheus::locate(self.url.as_ref(), self.web(), reader).await?,
                &self.query,
                None,
            )
            .await
            .map_err(|error| error.to_string())
        };
        let samples = match samples.await {
            Ok(samples) => samples,
            Err(why) => return unknown(why),
        };
        let breaches = samples.iter().filter_map(|sample| {
            let above = self.max.filter(|max| sample.value > *max).map(|max| format!("above the limit of {max}"));
            let side =
                above.or(self.min.filter(|min| sample.value < *min).map(|min| format!("below the limit of {min}")))?;
            let labels = if sample.labels.is_empty() { String::new() } else { format!(" for {:?}", sample.labels) };
            Some(format!("{} ({side}){labels}", sample.value))
        });
        let breaches: std::collections::BTreeSet<_> = breaches.collect();
        if breaches.is_empty() && (samples.is_empty() || samples.iter().any(|sample| sample.value.is_nan())) {
            return unknown(format!("{} has no data, or NaN", self.query));
        }
        CheckReading::failing_if(!breaches.is_empty(), format!("{} is {}", self.query, short_list(&breaches)))
    }
}
