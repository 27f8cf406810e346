//! `notifications` in the fleet file.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    domain::events::notification::Topic,
    schema::scalars::{Parsed, choice, not_blank},
};

choice!(Topic, "event");

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Receiver {
    /// What it has been sent is remembered under this name.
    pub name: String,
    pub webhook: Option<Webhook>,
    pub slack: Option<Slack>,
    /// Default: all.
    #[serde(default, deserialize_with = "not_blank")]
    pub rollouts: Option<Vec<String>>,
    /// Default: all.
    #[serde(default, deserialize_with = "not_blank")]
    pub events: Option<Vec<Parsed<Topic>>>,
}

/// A signed POST for each event.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Webhook {
    pub url: String,
    /// A file that holds the key to sign with.
    pub secret_file: Option<String>,
    /// A variable that holds it.
    pub secret_env: Option<String>,
    /// The only authorities to trust, in PEM. Default: the system's.
    pub ca_file: Option<String>,
}

/// An incoming webhook of Slack's, which gets many events in one message. Its URL is a secret.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Slack {
    /// A file that holds the URL.
    pub url_file: Option<String>,
    /// A variable that holds it.
    pub url_env: Option<String>,
    /// How long news waits for more of it. Default: 30s.
    pub group_for: Option<Parsed<Duration>>,
    /// How long `started`, `succeeded` and `delayed` wait, unless other news takes them along. Default: 1h.
    pub digest_every: Option<Parsed<Duration>>,
}
