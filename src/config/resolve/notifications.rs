//! Resolves the receivers in `notifications`: validates them, and makes their paths absolute.

use std::path::Path;

use super::{
    FleetDocument,
    diagnostics::{DiagnosticCollector, FieldPath, UniqueNames},
    entries, reject_empty_list, rollout_names, validate_rollout_names,
};
use crate::{
    clients::HttpEndpoint,
    config::file::notifications::Receiver,
    schema::{paths::resolve_path, secret},
};

pub(super) fn resolve(documents: &[FleetDocument<'_>], diagnostics: &mut DiagnosticCollector) -> Vec<Receiver> {
    let rollouts = rollout_names(documents);
    let mut names = UniqueNames::new("receiver");
    let mut receivers = Vec::new();
    for (field, entry) in entries(documents, "notifications", |file| &file.notifications) {
        names.insert(&entry.name, &field, diagnostics);
        require_one_of(&field, ("webhook", &entry.webhook), ("slack", &entry.slack), diagnostics);
        let wanted_rollouts = entry.rollouts.as_deref();
        validate_rollout_names(&field.child("rollouts"), wanted_rollouts.unwrap_or_default(), &rollouts, diagnostics);
        reject_empty_list(&field, "rollouts", wanted_rollouts, diagnostics);
        reject_empty_list(&field, "events", entry.events.as_deref(), diagnostics);

        let mut receiver = entry.clone();
        if let Some(webhook) = &mut receiver.webhook {
            let webhook_field = field.child("webhook");
            let secret_file = ("secretFile", &webhook.secret_file);
            require_one_of(&webhook_field, secret_file, ("secretEnv", &webhook.secret_env), diagnostics);
            if let Err(error) = HttpEndpoint::new(&webhook.url).validate() {
                diagnostics.error(&webhook_field.child("url"), error.message);
            }
            make_absolute(&field, &mut webhook.secret_file);
            make_absolute(&field, &mut webhook.ca_file);
            warn_if_unreadable(&field, webhook.secret_file.as_deref(), webhook.secret_env.as_deref(), diagnostics);
        }
        if let Some(slack) = &mut receiver.slack {
            require_one_of(
                &field.child("slack"),
                ("urlFile", &slack.url_file),
                ("urlEnv", &slack.url_env),
                diagnostics,
            );
            make_absolute(&field, &mut slack.url_file);
            warn_if_unreadable(&field, slack.url_file.as_deref(), slack.url_env.as_deref(), diagnostics);
        }
        receivers.push(receiver);
    }
    receivers
}

fn require_one_of<A, B>(
    field: &FieldPath<'_>,
    (first_key, first): (&str, &Option<A>),
    (second_key, second): (&str, &Option<B>),
    diagnostics: &mut DiagnosticCollector,
) {
    if first.is_some() == second.is_some() {
        diagnostics.error(field, format!("give exactly one of `{first_key}` and `{second_key}`"));
    }
}

fn make_absolute(field: &FieldPath<'_>, file: &mut Option<String>) {
    if let Some(file) = file {
        *file = resolve_path(&field.document.folder, Path::new(file)).to_string_lossy().into_owned();
    }
}

/// An unreadable secret is not an error: it may exist by the time it is needed, or only where the daemon runs.
fn warn_if_unreadable(
    field: &FieldPath<'_>,
    file: Option<&str>,
    variable: Option<&str>,
    diagnostics: &mut DiagnosticCollector,
) {
    if !diagnostics.is_offline
        && let Err(error) = secret::token_from_file_or_env(file, variable)
    {
        diagnostics.warn(field, format!("nothing can be sent to this receiver: {error}"));
    }
}
