//! Many notices as one message.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use serde_json::json;

use super::{Undelivered, post, read_secret};
use crate::{
    clients::Web,
    config::file::notifications::Slack,
    domain::{
        events::notification::{Notice, Topic},
        schedule::later,
        types::names::{RolloutName, RunNumber, WaveName, some_of},
    },
    schema::scalars::Parsed,
};

const GROUP_FOR: Duration = Duration::from_secs(30);
const DIGEST_EVERY: Duration = Duration::from_hours(1);
/// With a message's 900 characters in each, this stays under Slack's limit of 40,000.
const MAX_LINES: usize = 20;

/// What one line of a message is about.
pub type Subject = (Topic, RolloutName, RunNumber, String, String, Option<WaveName>);

pub fn subject(notice: &Notice) -> Subject {
    let wave = notice.wave.clone().filter(|_| notice.event == Topic::ApprovalNeeded);
    let phase = if notice.is_routine() { String::new() } else { notice.phase.clone() };
    (notice.event, notice.rollout.clone(), notice.run, notice.to.to_string(), phase, wave)
}

/// How long a notice waits for more news.
fn delay(slack: &Slack, notice: &Notice, told: &BTreeSet<Subject>) -> Duration {
    let group_for = slack.group_for.map_or(GROUP_FOR, |Parsed(own)| own);
    let is_repeat = notice.cluster.is_some() && told.contains(&subject(notice));
    if notice.event == Topic::Degraded {
        // A target may be down now. Repeats are still grouped, or a whole fleet would be a message for each cluster.
        if is_repeat { group_for } else { Duration::ZERO }
    } else if notice.is_routine() || is_repeat {
        slack.digest_every.map_or(DIGEST_EVERY, |Parsed(own)| own)
    } else {
        group_for
    }
}

/// How much longer these should wait for more, if at all.
pub fn time_left(slack: &Slack, notices: &[&Notice], told: &BTreeSet<Subject>, now: Timestamp) -> Option<Duration> {
    let due = |notice: &&Notice| later(notice.at, delay(slack, notice, told));
    notices.iter().map(due).min()?.duration_since(now).try_into().ok().filter(|left: &Duration| !left.is_zero())
}

fn line(group: &[&Notice], Notice { event, rollout, to, phase, message, .. }: &Notice) -> String {
    let what = match event {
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
    let clusters: Vec<_> = group.iter().filter_map(|notice| notice.cluster.as_ref()).collect();
    let place = if clusters.is_empty() { String::new() } else { format!(" on {}", some_of(&clusters)) };
    let first =
        clusters.first().filter(|_| clusters.len() > 1).map(|cluster| format!("{cluster}: ")).unwrap_or_default();
    format!(
        "{rollout} {to} {what}{place}{}",
        message.as_ref().map(|message| format!(". {first}{message}")).unwrap_or_default()
    )
}

/// A line for each kind of news, the gravest first.
fn digest(notices: &[&Notice]) -> String {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let news: Vec<_> = notices.iter().enumerate().filter(|(_, notice)| notice.event != Topic::Succeeded).collect();
    for (index, notice) in notices.iter().enumerate() {
        let mut later = news.iter().rev().take_while(|(place, _)| *place > index);
        let is_good = matches!(notice.event, Topic::Succeeded | Topic::Completed);
        if !(is_good && later.any(|(_, later)| notice.is_overtaken_by(later))) {
            groups.entry(subject(notice)).or_default().push(*notice);
        }
    }
    let lines = groups.values().filter_map(|group| Some(line(group, group.first()?))).take(MAX_LINES);
    let rest = (groups.len() > MAX_LINES)
        .then(|| format!("There is more: see `fleetup history` ({} lines).", groups.len() - MAX_LINES));
    // These three are all that Slack takes for links and mentions.
    lines.chain(rest).collect::<Vec<_>>().join("\n").replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

pub(super) async fn send(slack: &Slack, notices: &[&Notice]) -> Result<(), Undelivered> {
    let url = read_secret(slack.url_file.clone(), slack.url_env.clone()).await?;
    let body = json!({"text": digest(notices), "mrkdwn": false, "unfurl_links": false});
    post(&Web { alias: Some("Slack"), ..Web::to(&url) }, &body).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        domain::{
            events::notification::of_upgrade,
            types::wait::{Reason, Wait},
            upgrade::attempt::Report,
        },
        testing::fixtures::{at, finished, upgrading},
    };

    fn failure(cluster: &str) -> Notice {
        let failed = finished(cluster, Report::Fault(Wait::new(Reason::PodFaulty, "it crashes")));
        of_upgrade(&upgrading(cluster), &failed, at(10)).next().unwrap()
    }

    #[test]
    fn good_news_that_has_been_overtaken_is_left_out() {
        let success = of_upgrade(&upgrading("a"), &finished("a", Report::Reached), at(5)).next().unwrap();
        let end = Notice { event: Topic::Completed, cluster: None, phase: "Completed".into(), ..success.clone() };
        assert_eq!(digest(&[&success, &end, &failure("a")]), "shop 1.1 FAILED on a. it crashes");
        assert_eq!(digest(&[&failure("a"), &success]).lines().count(), 2);
    }

    #[test]
    fn the_first_failure_is_urgent_and_more_of_the_same_are_not() {
        let slack = Slack { url_file: None, url_env: None, group_for: None, digest_every: None };
        let left =
            |notice: &Notice, told: &[Subject]| time_left(&slack, &[notice], &told.iter().cloned().collect(), at(10));
        let (told, worse) = ([subject(&failure("a"))], Notice { phase: "RollbackFailed".into(), ..failure("b") });
        let lefts = [left(&failure("a"), &[]), left(&failure("b"), &told), left(&worse, &told)];
        assert_eq!(lefts, [GROUP_FOR, DIGEST_EVERY, GROUP_FOR].map(Some));
    }

    #[test]
    fn an_incident_never_waits_for_the_digest() {
        let slack = Slack { url_file: None, url_env: None, group_for: None, digest_every: None };
        let incident = |cluster| Notice { event: Topic::Degraded, phase: "Upgraded".into(), ..failure(cluster) };
        assert_eq!(time_left(&slack, &[&incident("a")], &BTreeSet::new(), at(10)), None);
        assert_eq!(time_left(&slack, &[&incident("b")], &[subject(&incident("a"))].into(), at(10)), Some(GROUP_FOR));
    }

    #[test]
    fn five_hundred_clusters_are_one_line_and_their_text_stays_text() {
        let verdict = |index| {
            if index == 7 { Report::Fault(Wait::new(Reason::PodFaulty, "<!channel>")) } else { Report::Reached }
        };
        let mut notices = Vec::new();
        for (index, name) in (0..500).map(|index| (index, format!("c{index}"))) {
            notices.extend(of_upgrade(&upgrading(&name), &finished(&name, verdict(index)), at(10)));
        }
        let expected = "shop 1.1 FAILED on c7. &lt;!channel&gt;\nshop 1.1 succeeded on c0, c1, c2, c3, c4 and 494 more";
        assert_eq!(digest(&notices.iter().collect::<Vec<_>>()), expected);
    }
}
