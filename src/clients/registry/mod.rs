//! A client for image registries, which lists a repository's tags and finds the digest that a tag points to.
//!
//! `session` sends a request, with whatever redirects and sign-in it takes. `tags` and `manifest` are the requests.

mod auth;
mod challenge;
mod credential_helper;
mod credentials;
mod error;
mod manifest;
mod session;
mod tags;

pub use self::{
    error::{LookupError, RegistryError},
    manifest::{look_up_digest, request_digest},
    session::RegistrySession,
    tags::list_tags,
};
