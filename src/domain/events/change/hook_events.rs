//! The history's events about hooks: each start, each line of output, and each end.

use jiff::Timestamp;

use super::Event;
use crate::domain::{
    hooks::{AttemptHooks, Hook, HookState},
    types::wait::one_line,
};

/// How many lines of each stream go into the history.
const MAX_LINES: usize = 40;

/// The events for the change of an attempt's hooks from `old` to `new`.
pub(super) fn hook_events(old: &AttemptHooks, new: &AttemptHooks, now: Timestamp) -> Vec<Event> {
    let event = |kind, message: String| Event { message: one_line(&message), ..Event::new(now, kind, None) };
    let mut events = Vec::new();
    for (before, hook) in old.list.iter().zip(&new.list).filter(|(before, hook)| before != hook) {
        if before.state == HookState::Pending && hook.started_at().is_some() {
            events.push(event("Hook", format!("{hook} has started")));
        }
        let Some(end) = hook.end() else { continue };
        for line in last_lines(&end.output.text).chain(last_lines(&end.stderr)) {
            events.push(event("Output", format!("{}: {line}", hook.name)));
        }
        events.push(match &end.failure {
            Some(failure) => Event::new(now, "Hook", Some(failure)),
            None => event("Hook", success_message(hook, end.output.gap.as_deref())),
        });
    }
    events
}

fn last_lines(text: &str) -> impl Iterator<Item = &str> {
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    let skipped = lines.len().saturating_sub(MAX_LINES);
    lines.into_iter().skip(skipped)
}

fn success_message(hook: &Hook, gap: Option<&str>) -> String {
    match gap {
        Some(gap) => format!("{hook} has succeeded, but {gap}"),
        None => format!("{hook} has succeeded"),
    }
}
