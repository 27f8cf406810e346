//! The JSON body that the API sends with every error.

use actix_web::{Error, HttpResponse, error::InternalError, http::StatusCode};

/// Why a request failed.
#[derive(serde::Serialize, utoipa::ToSchema)]
#[schema(as = Problem)]
pub struct ErrorBody {
    error: String,
}

impl ErrorBody {
    pub fn new(message: impl ToString) -> Self {
        Self { error: message.to_string() }
    }
}

/// An error that is answered with `status` and an [`ErrorBody`].
pub fn json_error(status: StatusCode, message: impl ToString) -> Error {
    let message = message.to_string();
    let response = HttpResponse::build(status).json(ErrorBody::new(&message));
    InternalError::from_response(message, response).into()
}

/// A [`json_error`] with the status 503.
pub fn unavailable(message: impl ToString) -> Error {
    json_error(StatusCode::SERVICE_UNAVAILABLE, message)
}
