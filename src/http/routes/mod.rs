//! The handlers of the HTTP API.

pub mod events;
pub mod openapi;
pub mod read;
pub mod status_body;
pub mod steer;
