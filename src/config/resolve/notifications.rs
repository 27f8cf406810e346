//! Who is told of what.

use std::path::Path;

use super::{Document, Findings, Place, Unique, entries};
use crate::{
    clients::HttpEndpoint,
    config::file::notifications::Receiver,
    discovery::kubeconfig_files,
    schema::{diagnostic::suggest, secret},
};

fn require_one(place: &Place<'_>, keys: [&str; 2], given: [bool; 2], findings: &mut Findings) {
    if given[0] == given[1] {
        findings.refuse(place, format!("give one of `{}` and `{}`", keys[0], keys[1]));
    }
}

pub(super) fn resolve(documents: &[Document<'_>], findings: &mut Findings) -> Vec<Receiver> {
    let rollouts: Vec<_> =
        entries(documents, "rollouts", |file| &file.rollouts).map(|(_, entry)| entry.name.as_str()).collect();
    let (mut names, mut receivers) = (Unique::new("receiver"), Vec::new());
    for (place, entry) in entries(documents, "notifications", |file| &file.notifications) {
        names.claim(&entry.name, &place, findings);
        require_one(&place, ["webhook", "slack"], [entry.webhook.is_some(), entry.slack.is_some()], findings);
        for name in entry.rollouts.iter().flatten().filter(|name| !rollouts.contains(&name.as_str())) {
            findings
                .refuse(&place.at("rollouts"), format!("there is no rollout {name:?}; {}", suggest(name, &rollouts)));
        }
        for (key, _) in [("rollouts", entry.rollouts == Some(vec![])), ("events", entry.events == Some(vec![]))]
            .iter()
            .filter(|it| it.1)
        {
            findings.refuse(&place.at(key), "this list is empty; fill it, or take the key out for all");
        }
        let mut receiver = entry.clone();
        let anchor = |file: &mut String| {
            *file = kubeconfig_files::resolve(&place.document.folder, Path::new(file)).to_string_lossy().into()
        };
        if let Some(hook) = &mut receiver.webhook {
            let place = place.at("webhook");
            require_one(
                &place,
                ["secretFile", "secretEnv"],
                [hook.secret_file.is_some(), hook.secret_env.is_some()],
                findings,
            );
            if let Err(mistake) = HttpEndpoint::new(&hook.url).validate() {
                findings.refuse(&place.at("url"), mistake.message);
            }
            hook.secret_file.iter_mut().chain(&mut hook.ca_file).for_each(anchor);
        }
        if let Some(slack) = &mut receiver.slack {
            require_one(
                &place.at("slack"),
                ["urlFile", "urlEnv"],
                [slack.url_file.is_some(), slack.url_env.is_some()],
                findings,
            );
            slack.url_file.iter_mut().for_each(anchor);
        }
        let of_hook = receiver.webhook.iter().map(|it| (&it.secret_file, &it.secret_env));
        for (file, variable) in of_hook.chain(receiver.slack.iter().map(|it| (&it.url_file, &it.url_env))) {
            // Not an error: it may be there by the time that it is needed, or only where the daemon runs.
            if let Err(error) = secret::token_from_file_or_env(file.as_deref(), variable.as_deref()) {
                findings.warn(&place, format!("nothing can be sent to it: {error:#}"));
            }
        }
        receivers.push(receiver);
    }
    receivers
}
