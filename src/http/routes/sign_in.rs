//! The routes by which people sign in and out.

use actix_web::{
    Error, HttpRequest, HttpResponse, ResponseError,
    http::{
        StatusCode,
        header::{ContentType, LOCATION},
    },
    web::{Json, Payload, Query},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::{
    api::sign_in::{RevokeRequest, SignInOffer, SignOutReceipt},
    clients::oidc::{CodeFlowSecrets, IssuerError, hash_base64, random_secret},
    domain::types::wait::one_line,
    http::{
        auth::{
            AuthError, Authenticated, ProtectedBackend,
            sign_in::{CookieKind, SignInProvider, sign_in_id, sign_in_secret},
        },
        error::{ErrorBody, json_error},
        limits,
    },
};

/// How long a person may take at the provider.
const PENDING_SECONDS: u64 = 600;
/// A cookie holds at most 4 KiB.
const MAX_PARAMETER_BYTES: usize = 1000;

/// Where to go after the sign-in. Neither form can name another host.
#[derive(Serialize, Deserialize)]
pub struct SignInTarget {
    /// For the page: the part of its URL after `#`.
    view: Option<String>,
    /// For the CLI: the port on loopback at which it waits, and the hash of its verifier.
    port: Option<u16>,
    challenge: Option<String>,
}

/// What the browser holds while it is at the provider.
#[derive(Serialize, Deserialize)]
struct PendingSignIn {
    secrets: CodeFlowSecrets,
    target: SignInTarget,
}

/// The provider's answer.
#[derive(Deserialize)]
pub struct CallbackQuery {
    state: Option<String>,
    code: Option<String>,
    error: Option<String>,
}

fn provider(protected: &ProtectedBackend) -> Result<&SignInProvider, Error> {
    let provider = protected.access.provider.as_ref();
    provider.ok_or_else(|| json_error(StatusCode::NOT_FOUND, "the daemon has no `oidc` in its settings"))
}

/// A person reads this in a browser.
fn failure_page(error: &AuthError) -> HttpResponse {
    let text = format!("You are not signed in to fleetup.\n\nThe reason: {error}.\n");
    HttpResponse::build(error.status_code()).content_type(ContentType::plaintext()).body(text)
}

/// Says whether people can sign in, and where. This route needs no credential.
#[utoipa::path(get, path = "/sign-in", security(()), responses((status = OK, body = SignInOffer)))]
pub async fn offer(protected: ProtectedBackend) -> Json<SignInOffer> {
    let url = protected.access.provider.as_ref().map(|provider| format!("{}auth/login", provider.external_url));
    Json(SignInOffer { url })
}

/// Sends the browser to the provider.
pub async fn login(Query(target): Query<SignInTarget>, protected: ProtectedBackend) -> Result<HttpResponse, Error> {
    let provider = provider(&protected)?;
    let is_long = |text: &Option<String>| text.as_ref().is_some_and(|text| text.len() > MAX_PARAMETER_BYTES);
    if target.port.is_some() != target.challenge.is_some() || is_long(&target.view) || is_long(&target.challenge) {
        return Err(json_error(StatusCode::BAD_REQUEST, "give a short `view`, or both `port` and `challenge`"));
    }
    let (url, secrets) = match provider.flow.begin().await {
        Ok(begun) => begun,
        Err(error) => return Ok(failure_page(&error.into())),
    };
    let pending = URL_SAFE_NO_PAD.encode(serde_json::to_vec(&PendingSignIn { secrets, target })?);
    Ok(HttpResponse::SeeOther()
        .insert_header((LOCATION, url.as_str()))
        .append_header(provider.set_cookie(CookieKind::Pending, &pending, PENDING_SECONDS))
        .finish())
}

/// Takes the provider's answer, and makes the sign-in.
pub async fn callback(
    request: HttpRequest,
    Query(query): Query<CallbackQuery>,
    protected: ProtectedBackend,
) -> Result<HttpResponse, Error> {
    let provider = provider(&protected)?;
    Ok(finish_sign_in(&request, query, provider, &protected).await.unwrap_or_else(|error| failure_page(&error)))
}

async fn finish_sign_in(
    request: &HttpRequest,
    CallbackQuery { state, code, error }: CallbackQuery,
    provider: &SignInProvider,
    protected: &ProtectedBackend,
) -> Result<HttpResponse, AuthError> {
    protected.access.check_transport(request)?;
    let cookie = provider.cookie(CookieKind::Pending, request).and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
    let pending = cookie.and_then(|json| serde_json::from_slice::<PendingSignIn>(&json).ok());
    let state = state.unwrap_or_default();
    let Some(PendingSignIn { secrets, target }) =
        pending.filter(|pending| pending.secrets.state.as_bytes().ct_eq(state.as_bytes()).into())
    else {
        let message =
            format!("this browser did not begin this sign-in, or took too long; begin at {}", provider.external_url);
        return Err(IssuerError::Invalid(message).into());
    };
    let refused = || IssuerError::Invalid(one_line(&format!("the provider answers {:.80}", error.unwrap_or_default())));
    let claims = provider.flow.finish(&code.ok_or_else(refused)?, &secrets).await?;

    let sign_in = protected.access.new_sign_in(provider, claims);
    let (code, verifier) = (random_secret(), random_secret());
    let id = sign_in_id(&code, &target.challenge.unwrap_or_else(|| hash_base64(&verifier)));
    let caller = match (protected.access.person(id.clone(), sign_in.clone()), target.port) {
        (Err(error), Some(port)) => {
            let query =
                form_urlencoded::Serializer::new(String::new()).append_pair("error", &error.to_string()).finish();
            return Ok(HttpResponse::SeeOther()
                .insert_header((LOCATION, format!("http://127.0.0.1:{port}/?{query}")))
                .finish());
        }
        (caller, _) => caller?,
    };
    protected.add_sign_in(id, sign_in).await?;
    tracing::info!("{} has signed in", caller.title());

    let mut response = HttpResponse::SeeOther();
    response.append_header(provider.set_cookie(CookieKind::Pending, "", 0));
    if let Some(port) = target.port {
        return Ok(response.insert_header((LOCATION, format!("http://127.0.0.1:{port}/?code={code}"))).finish());
    }
    let mut page = provider.external_url.clone();
    page.set_fragment(target.view.as_deref());
    let cookie =
        provider.set_cookie(CookieKind::SignIn, &sign_in_secret(&code, &verifier), provider.setting.lifetime.as_secs());
    Ok(response.append_header(cookie).insert_header((LOCATION, page.as_str())).finish())
}

/// Ends the sign-in that the request comes with.
#[utoipa::path(
    post, path = "/sign-out",
    security(("token" = [])),
    responses((status = OK, body = SignOutReceipt), (status = "default", body = ErrorBody))
)]
pub async fn sign_out(caller: Authenticated, protected: ProtectedBackend) -> Result<HttpResponse, Error> {
    let ended = caller.sign_out().await?.into();
    let mut response = HttpResponse::Ok();
    if let Some(provider) = &protected.access.provider {
        response.append_header(provider.set_cookie(CookieKind::SignIn, "", 0));
    }
    Ok(response.json(SignOutReceipt { ended }))
}

/// Ends every sign-in of a person. Needs the role operator with no scope.
#[utoipa::path(
    post, path = "/revoke",
    request_body = RevokeRequest,
    security(("token" = [])),
    responses((status = OK, body = SignOutReceipt), (status = "default", body = ErrorBody))
)]
pub async fn revoke(caller: Authenticated, body: Payload) -> Result<Json<SignOutReceipt>, Error> {
    let RevokeRequest { person } = serde_json::from_slice(&limits::read_body(body).await?)
        .map_err(|error| json_error(StatusCode::BAD_REQUEST, format!("the request body is not valid: {error}")))?;
    let message =
        format!("{} has no grant with the role operator and no scope, which revoking needs", caller.caller.title());
    let ended = caller.revoke(&person).await?.ok_or_else(|| json_error(StatusCode::FORBIDDEN, message))?;
    Ok(Json(SignOutReceipt { ended }))
}
