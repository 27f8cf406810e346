//! The JSON of signing in and out. Fields may be added, but never renamed or removed.

use serde::{Deserialize, Serialize};

/// Whether people can sign in.
#[derive(Serialize, Deserialize, utoipa::ToSchema)]
pub struct SignInOffer {
    /// Where a browser begins. Null if the daemon has no provider.
    pub url: Option<String>,
}

/// Whose sign-ins to end.
#[derive(Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeRequest {
    /// The person's name or subject.
    pub person: String,
}

/// The answer to a sign-out or a revocation.
#[derive(Serialize, Deserialize, utoipa::ToSchema)]
pub struct SignOutReceipt {
    /// How many sign-ins have ended.
    pub ended: usize,
}
