//! A client for image registries, which finds the digest that a tag points to.
//!
//! `session` sends a request, with whatever redirects and sign-in it takes. `manifest` is the request for a digest.

mod auth;
mod challenge;
mod credential_helper;
mod credentials;
mod error;
mod manifest;
mod session;

pub use self::{error::LookupError, manifest::look_up_digest};
