//! Check `http`: a URL answers as expected.

use async_trait::async_trait;

use super::{Check, http_settings::web_check, unknown};
use crate::{
    clients::HttpResponse,
    domain::health::CheckReading,
    k8s::read::Reader,
    schema::text::{FieldError, Text},
};

web_check! {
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
            None | Some(100..=599) => self.web().validate(),
            Some(other) => Err(FieldError::at("status", format!("{other} is not an HTTP status"))),
        }
    }

    async fn read(&self, _: &mut Reader) -> CheckReading {
        let web = self.web();
        let HttpResponse { status, body, .. } = match web.get(&[], &[]).await {
            Ok(answer) => answer,
            Err(error) => return unknown(error.to_string()),
        };
        let (is_expected, answers) = (
            self.status.map_or(status.is_success(), |wanted| status == wanted),
            format!("{} answers {status}", web.display_name()),
        );
        let lacking = self.contains.as_ref().filter(|text| !String::from_utf8_lossy(&body).contains(&***text));
        match (status.as_u16(), lacking) {
            // These are about our request, and say nothing about the service.
            (300..=399 | 401 | 403 | 407 | 429, _) if !is_expected => unknown(answers),
            (_, Some(text)) if is_expected => CheckReading::failing_if(true, format!("{answers}, without {text:?}")),
            _ => CheckReading::failing_if(!is_expected, answers),
        }
    }
}
