//! Sends many notifications to Slack as one message.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use serde_json::json;
use url::Url;

use super::{DeliveryError, post, read_secret};
use crate::{
    clients::HttpEndpoint,
    config::file::notifications::Slack,
    domain::{
        events::notification::{Notification, Topic},
        schedule::time_after,
        types::names::{RolloutName, RunNumber, WaveName, short_list},
    },
    schema::scalars::Parsed,
};

const GROUP_FOR: Duration = Duration::from_secs(30);
const DIGEST_EVERY: Duration = Duration::from_hours(1);
/// With a message's 900 characters in each, this stays under Slack's limit of 40,000.
const MAX_LINES: usize = 20;

/// What one line of a message is about.
pub type Subject = (Topic, RolloutName, RunNumber, String, String, Option<WaveName>);

pub fn subject(notification: &Notification) -> Subject {
    let wave = if notification.event == Topic::ApprovalNeeded { notification.wave.clone() } else { None };
    let phase = if notification.is_routine() { String::new() } else { notification.phase.clone() };
    (notification.event, notification.rollout.clone(), notification.run, notification.to.to_string(), phase, wave)
}

/// How long a notification waits to be batched with later ones.
fn delay(slack: &Slack, notification: &Notification, sent_subjects: &BTreeSet<Subject>) -> Duration {
    let group_for = slack.group_for.map_or(GROUP_FOR, |Parsed(duration)| duration);
    let is_repeat = notification.cluster.is_some() && sent_subjects.contains(&subject(notification));
    if notification.event == Topic::Degraded {
        // A target may be down now. Repeats are still grouped, or a whole fleet would be a message for each cluster.
        if is_repeat { group_for } else { Duration::ZERO }
    } else if notification.is_routine() || is_repeat {
        slack.digest_every.map_or(DIGEST_EVERY, |Parsed(duration)| duration)
    } else {
        group_for
    }
}

/// How much longer this batch should wait, or `None` if it is due.
pub fn time_left(
    slack: &Slack,
    notifications: &[&Notification],
    sent_subjects: &BTreeSet<Subject>,
    now: Timestamp,
) -> Option<Duration> {
    let due = |notification: &&Notification| time_after(notification.at, delay(slack, notification, sent_subjects));
    notifications.iter().map(due).min()?.duration_since(now).try_into().ok().filter(|left: &Duration| !left.is_zero())
}

fn line(group: &[&Notification], Notification { event, rollout, to, phase, message, .. }: &Notification) -> String {
    let summary = match event {
        Topic::Halted if phase == "Paused" => "has PAUSED itself",
        Topic::Halted => "has HALTED",
        Topic::Failed if phase == "RollbackFailed" => "FAILED, and so did its ROLLBACK,",
        Topic::Failed if phase == "RollingBack" => "FAILED, with a rollback to follow,",
        Topic::Failed => "FAILED",
        Topic::RolledBack => "was rolled back",
        Topic::Degraded => "is UNHEALTHY after its upgrade",
        Topic::ApprovalNeeded => "needs approval",
        Topic::Completed if phase == "Completed" => "is complete",
        Topic::Completed => "has ended, incomplete",
        Topic::Delayed => "is delayed",
        Topic::Succeeded => "succeeded",
        Topic::Started => "started",
    };
    let clusters: Vec<_> = group.iter().filter_map(|notification| notification.cluster.as_ref()).collect();
    let place = if clusters.is_empty() { String::new() } else { format!(" on {}", short_list(&clusters)) };
    let first = if clusters.len() > 1 { format!("{}: ", clusters[0]) } else { String::new() };
    format!(
        "{rollout} {to} {summary}{place}{}",
        message.as_ref().map(|message| format!(". {first}{message}")).unwrap_or_default()
    )
}

/// One line for each subject, the most severe first.
fn digest(notifications: &[&Notification]) -> String {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let non_successes: Vec<_> =
        notifications.iter().enumerate().filter(|(_, notification)| notification.event != Topic::Succeeded).collect();
    for (index, notification) in notifications.iter().enumerate() {
        let mut later = non_successes.iter().rev().take_while(|(position, _)| *position > index);
        let is_good = matches!(notification.event, Topic::Succeeded | Topic::Completed);
        if !(is_good && later.any(|(_, later)| notification.is_superseded_by(later))) {
            groups.entry(subject(notification)).or_default().push(*notification);
        }
    }
    let lines = groups.values().filter_map(|group| Some(line(group, group.first()?))).take(MAX_LINES);
    let rest = (groups.len() > MAX_LINES)
        .then(|| format!("There is more: see `fleetup history` ({} lines).", groups.len() - MAX_LINES));
    // Escaping these three characters keeps a cluster's text from becoming a link or a mention.
    lines.chain(rest).collect::<Vec<_>>().join("\n").replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

pub(super) async fn send(
    slack: &Slack,
    notifications: &[&Notification],
    link: Option<Url>,
) -> Result<(), DeliveryError> {
    let url = read_secret(slack.url_file.clone(), slack.url_env.clone()).await?;
    let link = link.map(|link| format!("\n<{}>", link.as_str().replace('&', "&amp;"))).unwrap_or_default();
    let body = json!({"text": digest(notifications) + &link, "mrkdwn": false, "unfurl_links": false});
    post(&HttpEndpoint { alias: Some("Slack"), ..HttpEndpoint::new(&url) }, &body).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        domain::{
            events::notification::of_upgrade,
            types::wait::{Reason, Wait},
            upgrade::attempt::AttemptReport,
        },
        testing::fixtures::{at, finished, upgrading},
    };

    fn failure(cluster: &str) -> Notification {
        let failed = finished(cluster, AttemptReport::Fault(Wait::new(Reason::PodFaulty, "it crashes")));
        of_upgrade(&upgrading(cluster), &failed, at(10)).next().unwrap()
    }

    #[test]
    fn a_success_that_a_later_failure_overtook_is_left_out() {
        let success = of_upgrade(&upgrading("a"), &finished("a", AttemptReport::Succeeded), at(5)).next().unwrap();
        let end = Notification { event: Topic::Completed, cluster: None, phase: "Completed".into(), ..success.clone() };
        assert_eq!(digest(&[&success, &end, &failure("a")]), "shop 1.1 FAILED on a. it crashes");
        assert_eq!(digest(&[&failure("a"), &success]).lines().count(), 2);
    }

    #[test]
    fn the_first_failure_is_urgent_and_more_of_the_same_are_not() {
        let slack = Slack { url_file: None, url_env: None, group_for: None, digest_every: None };
        let left = |notification: &Notification, sent_subjects: &[Subject]| {
            time_left(&slack, &[notification], &sent_subjects.iter().cloned().collect(), at(10))
        };
        let (sent_subjects, worse) =
            ([subject(&failure("a"))], Notification { phase: "RollbackFailed".into(), ..failure("b") });
        let lefts = [left(&failure("a"), &[]), left(&failure("b"), &sent_subjects), left(&worse, &sent_subjects)];
        assert_eq!(lefts, [GROUP_FOR, DIGEST_EVERY, GROUP_FOR].map(Some));
    }

    #[test]
    fn an_incident_never_waits_for_the_digest() {
        let slack = Slack { url_file: None, url_env: None, group_for: None, digest_every: None };
        let incident = |cluster| Notification { event: Topic::Degraded, phase: "Upgraded".into(), ..failure(cluster) };
        assert_eq!(time_left(&slack, &[&incident("a")], &BTreeSet::new(), at(10)), None);
        assert_eq!(time_left(&slack, &[&incident("b")], &[subject(&incident("a"))].into(), at(10)), Some(GROUP_FOR));
    }

    #[test]
    fn five_hundred_clusters_are_one_line_and_their_text_stays_text() {
        let report = |index| {
            if index == 7 {
                AttemptReport::Fault(Wait::new(Reason::PodFaulty, "<!channel>"))
            } else {
                AttemptReport::Succeeded
            }
        };
        let mut notifications = Vec::new();
        for (index, name) in (0..500).map(|index| (index, format!("c{index}"))) {
            notifications.extend(of_upgrade(&upgrading(&name), &finished(&name, report(index)), at(10)));
        }
        let expected = "shop 1.1 FAILED on c7. &lt;!channel&gt;\nshop 1.1 succeeded on c0, c1, c2, c3, c4 and 494 more";
        assert_eq!(digest(&notifications.iter().collect::<Vec<_>>()), expected);
    }
}
