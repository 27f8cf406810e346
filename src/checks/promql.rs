//! Check `promql`: every sample of a query is within its bounds.

use std::collections::BTreeSet;

use async_trait::async_trait;

use super::{Check, http_settings::http_based_check, prometheus, unknown};
use crate::{
    clients::prometheus::Sample,
    domain::{health::CheckReading, types::names::short_list},
    k8s::{rbac::Permission, read::Reader},
    schema::text::{FieldError, Text},
};

http_based_check! {
    /// Fails while a sample of a query is out of bounds.
    pub struct PromqlCheck {
        /// A PromQL query that gives an instant vector or a scalar.
        query: Text,
        /// The lowest value that is healthy.
        min: Option<f64>,
        /// The highest value that is healthy.
        max: Option<f64>,
    }
}

impl PromqlCheck {
    /// Describes a sample that is out of bounds.
    fn breach(&self, sample: &Sample) -> Option<String> {
        let side = match (self.min, self.max) {
            (_, Some(max)) if sample.value > max => format!("above the limit of {max}"),
            (Some(min), _) if sample.value < min => format!("below the limit of {min}"),
            _ => return None,
        };
        let labels = if sample.labels.is_empty() { String::new() } else { format!(" for {:?}", sample.labels) };
        Some(format!("{} ({side}){labels}", sample.value))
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
                Err(FieldError::at("min", "`min` is above `max`, so no value could pass"))
            }
            _ => self.endpoint().validate(),
        }
    }

    fn permissions(&self) -> Vec<Permission> {
        prometheus::permissions(self.url.as_ref())
    }

    async fn read(&self, reader: &mut Reader) -> CheckReading {
        let samples = match prometheus::query(self.url.as_ref(), self.endpoint(), &self.query, None, reader).await {
            Ok(samples) => samples,
            Err(error) => return unknown(error),
        };
        let breaches: BTreeSet<_> = samples.iter().filter_map(|sample| self.breach(sample)).collect();
        if breaches.is_empty() && (samples.is_empty() || samples.iter().any(|sample| sample.value.is_nan())) {
            return unknown(format!("{} has no data, or NaN", self.query));
        }
        CheckReading::failing_if(!breaches.is_empty(), format!("{} is {}", self.query, short_list(&breaches)))
    }
}
