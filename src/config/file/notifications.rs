//! `notifications` in the fleet file.
//!
//! The fleet's summary stores a hash of each receiver's `Debug` output. Renaming a type or a field here, or in `Parsed`
//! or `Topic`, would make every receiver look changed.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    domain::events::notification::Topic,
    schema::scalars::{Parsed, choice, not_blank},
};

choice!(Topic, "event");

/// A destination for notifications. Give either `webhook` or `slack`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Receiver {
    /// The receiver's name, which must be unique. The store tracks under this name what the receiver has been sent.
    pub name: String,
    /// Sends each event as a signed POST request.
    pub webhook: Option<Webhook>,
    /// Sends events to an incoming webhook of Slack, several in one message.
    pub slack: Option<Slack>,
    /// The rollouts to send events for. Default: all rollouts.
    #[serde(default, deserialize_with = "not_blank")]
    pub rollouts: Option<Vec<String>>,
    /// The kinds of event to send. Default: all.
    #[serde(default, deserialize_with = "not_blank")]
    pub events: Option<Vec<Parsed<Topic>>>,
}

/// A webhook that is sent a signed POST request for each event.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Webhook {
    /// The URL to send the requests to.
    pub url: String,
    /// A file that holds the key to sign requests with.
    pub secret_file: Option<String>,
    /// An environment variable that holds the key to sign requests with.
    pub secret_env: Option<String>,
    /// A PEM file with the only certificate authorities to trust. Default: the system's authorities.
    pub ca_file: Option<String>,
}

/// An incoming webhook of Slack, which is sent several events in one message. Its URL is a secret.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Slack {
    /// A file that holds the webhook's URL.
    pub url_file: Option<String>,
    /// An environment variable that holds the webhook's URL.
    pub url_env: Option<String>,
    /// How long to wait for more events, so that they are sent in one message. Default: 30s.
    pub group_for: Option<Parsed<Duration>>,
    /// How long to collect `started`, `succeeded` and `delayed` events. A message for any other event includes them
    /// sooner. Default: 1h.
    pub digest_every: Option<Parsed<Duration>>,
}
