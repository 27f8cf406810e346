//! Authentication and authorization for the API.
//!
//! A handler can reach the [`Backend`] only through one of the extractors here, so no route can forget the check:
//! [`Viewer`] to read, [`Operator`] to steer.
//!
//! actix runs extractors in the order of the handler's parameters. Handlers take `Path` and `Query` first, so a
//! malformed URL is answered with 404 or 400 whether or not the request has a token.

mod access;
mod token;

use std::{
    future::{Ready, ready},
    ops::Deref,
};

use actix_web::{
    FromRequest, HttpRequest,
    dev::Payload,
    web::{Data, ServiceConfig},
};

pub use self::{
    access::{AccessControl, AuthError},
    token::{ApiToken, TokenError, TokenInfo},
};
use super::Backend;

/// The backend together with the rules for reaching it. The fields are private, so only the extractors can open it.
#[derive(Clone)]
pub struct ProtectedBackend {
    backend: Data<Backend>,
    access: Data<AccessControl>,
}

impl ProtectedBackend {
    pub fn new(backend: Backend, access: AccessControl) -> Self {
        Self { backend: Data::new(backend), access: Data::new(access) }
    }

    /// Makes the extractors work in an app.
    pub fn register(&self, config: &mut ServiceConfig) {
        config.app_data(self.clone());
    }

    fn from_app_data(request: &HttpRequest) -> Result<&Self, AuthError> {
        request.app_data().ok_or(AuthError::NotConfigured)
    }
}

/// The extractor for routes that read. It needs a token of any role, except for local requests to a daemon on loopback.
pub struct Viewer(Data<Backend>);

impl Deref for Viewer {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.0
    }
}

impl FromRequest for Viewer {
    type Error = AuthError;
    type Future = Ready<Result<Self, AuthError>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(ProtectedBackend::from_app_data(request).and_then(|protected| {
            protected.access.authorize_viewer(request)?;
            Ok(Self(protected.backend.clone()))
        }))
    }
}

/// The extractor for routes that steer. It always needs a token with the role `operator`.
pub struct Operator {
    backend: Data<Backend>,
    token_name: String,
}

impl Operator {
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    pub fn token_name(&self) -> &str {
        &self.token_name
    }
}

impl FromRequest for Operator {
    type Error = AuthError;
    type Future = Ready<Result<Self, AuthError>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(ProtectedBackend::from_app_data(request).and_then(|protected| {
            let token = protected.access.authorize_operator(request)?;
            Ok(Self { backend: protected.backend.clone(), token_name: token.info.name.clone() })
        }))
    }
}

/// As an extractor, [`TokenInfo`] always needs a valid token, and gives no access to the backend.
impl FromRequest for TokenInfo {
    type Error = AuthError;
    type Future = Ready<Result<Self, AuthError>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let token =
            ProtectedBackend::from_app_data(request).and_then(|protected| protected.access.authenticate(request));
        ready(token.map(|token| token.info.clone()))
    }
}

#[cfg(test)]
mod tests {
    use actix_web::{ResponseError, http::StatusCode, test::TestRequest};

    use super::*;

    #[test]
    fn extractors_refuse_every_request_in_an_app_without_access_control() {
        let request = TestRequest::default().insert_header(("host", "localhost")).to_http_request();
        let errors = [
            Viewer::extract(&request).into_inner().err(),
            Operator::extract(&request).into_inner().err(),
            TokenInfo::extract(&request).into_inner().err(),
        ];
        for error in errors {
            assert_eq!(error.map(|error| error.status_code()), Some(StatusCode::INTERNAL_SERVER_ERROR));
        }
    }
}
