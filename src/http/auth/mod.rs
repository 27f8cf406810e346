//! Authentication and authorization for the API.
//!
//! A handler can reach the [`Backend`] only through one of the extractors here, so no route can forget the check:
//! [`Viewer`] to read, [`Authenticated`] to steer. A handler that reads has to apply [`Viewer::scope`].
//!
//! Handlers take `Path` and `Query` first, so a malformed URL is answered with 404 or 400 whether or not the request has
//! a credential.

mod access;
mod caller;
mod scope;
pub mod sign_in;
mod token;

use std::ops::Deref;

use actix_web::{
    FromRequest, HttpRequest,
    dev::Payload,
    web::{Data, ServiceConfig},
};
use futures::future::{LocalBoxFuture, Ready, ready};
use jiff::Timestamp;

pub use self::{
    access::{AccessControl, AuthError},
    caller::{Caller, CallerCredential, CallerInfo},
    scope::CallerScope,
    token::{ApiToken, TokenError},
};
use super::{Backend, backend::BackendError};
use crate::{
    config::{access::Role, fleet::Fleet},
    domain::steering::{Command, Refusal},
    store::{commands::CommandReply, sign_ins::SignIn},
};

/// The backend together with the rules for reaching it. As an extractor it needs no credential, and serves the routes
/// by which people sign in.
#[derive(Clone)]
pub struct ProtectedBackend {
    backend: Data<Backend>,
    pub access: Data<AccessControl>,
}

impl ProtectedBackend {
    pub fn new(backend: Backend, access: AccessControl) -> Self {
        Self { backend: Data::new(backend), access: Data::new(access) }
    }

    /// Makes the extractors work in an app.
    pub fn register(&self, config: &mut ServiceConfig) {
        config.app_data(self.clone());
    }

    fn from_app_data(request: &HttpRequest) -> Result<Self, AuthError> {
        request.app_data().cloned().ok_or(AuthError::NotConfigured)
    }

    async fn authenticate(&self, request: &HttpRequest) -> Result<Caller, AuthError> {
        self.access.authenticate(request, async |id| self.backend.find_sign_in(id).await).await
    }

    pub async fn add_sign_in(&self, id: String, sign_in: SignIn) -> Result<(), BackendError> {
        self.backend.add_sign_in(id, sign_in).await
    }
}

impl FromRequest for ProtectedBackend {
    type Error = AuthError;
    type Future = Ready<Result<Self, AuthError>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Self::from_app_data(request))
    }
}

/// The extractor for routes that read. It needs a grant of any role, except for local requests to a daemon on loopback.
pub struct Viewer {
    backend: Data<Backend>,
    /// `None` for a local request that needs no credential.
    pub caller: Option<Caller>,
}

impl Deref for Viewer {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.backend
    }
}

impl Viewer {
    pub fn scope_in(&self, fleet: &Fleet) -> CallerScope {
        self.caller.as_ref().map_or(CallerScope::everything(), |caller| CallerScope::new(caller.grants.clone(), fleet))
    }

    /// Reads the fleet only for a caller who may see just a part of it.
    pub async fn scope(&self) -> Result<CallerScope, BackendError> {
        if self.caller.as_ref().is_none_or(|caller| caller.grants.iter().any(|grant| grant.covers_whole_fleet())) {
            return Ok(CallerScope::everything());
        }
        Ok(self.scope_in(&*self.fleet().await?))
    }

    /// Whether the credential has expired or been revoked since the request began.
    pub async fn has_lost_access(&self) -> Result<bool, BackendError> {
        Ok(match self.caller.as_ref().map(|caller| &caller.credential) {
            None | Some(CallerCredential::Token) => false,
            Some(CallerCredential::Machine { expires_at, .. }) => *expires_at < Timestamp::now(),
            Some(CallerCredential::SignIn { id, .. }) => self.find_sign_in(id).await?.is_none(),
        })
    }
}

impl FromRequest for Viewer {
    type Error = AuthError;
    type Future = LocalBoxFuture<'static, Result<Self, AuthError>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let protected = ProtectedBackend::from_app_data(&request)?;
            let is_open = protected.access.is_open_read(&request);
            let caller = if is_open { None } else { Some(protected.authenticate(&request).await?) };
            Ok(Self { backend: protected.backend, caller })
        })
    }
}

/// The extractor for routes that always need a credential. Each of its methods checks the caller's grants.
pub struct Authenticated {
    backend: Data<Backend>,
    pub caller: Caller,
}

impl Authenticated {
    /// Applies a steering command if the caller's grants allow it. A refusal is recorded.
    pub async fn steer(&self, command: Command) -> Result<CommandReply, BackendError> {
        let Some(missing) = self.missing_grant(&command).await? else { return self.backend.steer(command).await };
        let refusal = Refusal::Forbidden(format!("{} {missing}", self.caller.title()));
        if let Err(error) = self.backend.record(command.refusal_event(&refusal)).await {
            tracing::warn!(%error, "a refused command is not in the history: {refusal}");
        }
        Ok(Some(Err(refusal)))
    }

    async fn missing_grant(&self, command: &Command) -> Result<Option<String>, BackendError> {
        let grants = match scope::grants_for(&self.caller.grants, command) {
            Ok(grants) => grants,
            Err(missing) => return Ok(Some(missing)),
        };
        if grants.iter().any(|grant| grant.clusters.is_none()) {
            return Ok(None);
        }
        let snapshot = self.backend.snapshot().await?;
        Ok(scope::check_clusters(&grants, command, &snapshot.fleet, &snapshot.state).err())
    }

    /// Ends the caller's own sign-in. Returns whether the caller had one.
    pub async fn sign_out(&self) -> Result<bool, BackendError> {
        let CallerCredential::SignIn { id, .. } = &self.caller.credential else { return Ok(false) };
        self.backend.delete_sign_in(id.clone()).await?;
        Ok(true)
    }

    /// Ends every sign-in of a person, and returns their number. `None` unless the caller is an unscoped operator.
    pub async fn revoke(&self, person: &str) -> Result<Option<usize>, BackendError> {
        let is_allowed = self
            .caller
            .grants
            .iter()
            .any(|grant| grant.role == Role::Operator && grant.covers_whole_fleet() && grant.verbs.is_none());
        if !is_allowed {
            return Ok(None);
        }
        self.backend.revoke_sign_ins(person, &self.caller.title()).await.map(Some)
    }
}

impl FromRequest for Authenticated {
    type Error = AuthError;
    type Future = LocalBoxFuture<'static, Result<Self, AuthError>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let protected = ProtectedBackend::from_app_data(&request)?;
            Ok(Self { caller: protected.authenticate(&request).await?, backend: protected.backend })
        })
    }
}

#[cfg(test)]
mod tests {
    use actix_web::{ResponseError, http::StatusCode, test::TestRequest};

    use super::*;

    #[tokio::test]
    async fn extractors_refuse_every_request_in_an_app_without_access_control() {
        let request = TestRequest::default().insert_header(("host", "localhost")).to_http_request();
        for error in [Viewer::extract(&request).await.err(), Authenticated::extract(&request).await.err()] {
            assert_eq!(error.map(|error| error.status_code()), Some(StatusCode::INTERNAL_SERVER_ERROR));
        }
    }
}
