//! Check `http`: a URL answers as expected.

use async_trait::async_trait;

use super::{Check, http_settings::http_based_check, unknown};
use crate::{
    clients::HttpResponse,
    domain::health::CheckReading,
    k8s::read::Reader,
    schema::text::{FieldError, Text},
};

http_based_check! {
    /// Fails while a URL answers with an unexpected status or body.
    pub struct HttpCheck {
        /// The status that is healthy. Default: any from 200 to 299.
        status: Option<u16>,
        /// Text that the body must have.
        contains: Option<Text>,
    }
}

#[async_trait(?Send)]
impl Check for HttpCheck {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("http")
    }

    fn validate(&self) -> Result<(), FieldError> {
        match self.status {
            _ if self.url.is_none() => Err(FieldError::at("url", "this check needs a `url`")),
            None | Some(100..=599) => self.endpoint().validate(),
            Some(other) => Err(FieldError::at("status", format!("{other} is not an HTTP status"))),
        }
    }

    async fn read(&self, _: &mut Reader) -> CheckReading {
        let endpoint = self.endpoint();
        let HttpResponse { status, body, .. } = match endpoint.get(&[], &[]).await {
            Ok(response) => response,
            Err(error) => return unknown(error),
        };
        let message = format!("{} answers {status}", endpoint.display_name());
        if !self.status.map_or(status.is_success(), |expected| status == expected) {
            // These statuses are about fleetup's request, and say nothing about the service's health.
            let is_about_request = matches!(status.as_u16(), 300..=399 | 401 | 403 | 407 | 429);
            return if is_about_request { unknown(message) } else { CheckReading::failing_if(true, message) };
        }
        let Some(text) = self.contains.as_deref() else { return CheckReading::default() };
        let has_text = String::from_utf8_lossy(&body).contains(text);
        CheckReading::failing_if(!has_text, format!("{message}, without {text:?}"))
    }
}
