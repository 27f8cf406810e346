//! What an attempt needs to know while its change waits in a pull request, which other clusters' attempts may share.

use std::time::Duration;

use jiff::Timestamp;

use super::AdmissionState;
use crate::domain::{
    schedule::{Schedule, ScheduleStatus},
    types::{
        names::{AttemptId, ClusterName, WaveName, short_list},
        wait::{Reason, Wait},
    },
    upgrade::{Upgrade, attempt::AttemptStage},
};

/// An attempt whose change is in a pull request.
#[derive(Clone, Debug, PartialEq)]
pub struct ReviewMember {
    pub cluster: ClusterName,
    pub attempt: AttemptId,
}

/// The surroundings of an attempt's pull request.
#[derive(Clone, Debug, PartialEq)]
pub struct ReviewStatus {
    pub wave: WaveName,
    /// Equal for attempts that the windows and freezes treat alike. Only such attempts share a pull request.
    pub group: String,
    /// One line for each earlier wave.
    pub earlier_waves: Vec<String>,
    /// Why the pull request must not be merged now.
    pub hold: Option<Wait>,
    /// The pull request has a change for an attempt that has ended.
    pub has_lost_member: bool,
    /// The windows and freezes at this moment, with no room left for the sync. It is recorded with the merge.
    pub schedule: Option<Box<ScheduleStatus>>,
}

impl AdmissionState {
    /// `hold` is set only for the other members. The attempt adds its own gates.
    pub fn review_status(&self, upgrade: &Upgrade, members: &[ReviewMember], now: Timestamp) -> ReviewStatus {
        let member = self.find_member(&upgrade.id, upgrade.run);
        let schedule = member.map(|(index, position)| index.members[position].schedule);
        let mut status = ReviewStatus {
            wave: upgrade.wave.clone(),
            group: format!("{schedule:?} {} {:?}", upgrade.stream(), upgrade.operation()),
            earlier_waves: self.earlier_waves(upgrade),
            hold: None,
            has_lost_member: false,
            schedule: member.map(|(index, position)| {
                let schedule = Schedule { sync_delay: Duration::ZERO, ..index.schedule_of(position).clone() };
                Box::new(schedule.check(upgrade.stream(), now))
            }),
        };
        for ReviewMember { cluster, attempt } in members.iter().filter(|member| member.cluster != upgrade.id.cluster) {
            let mut attempts =
                self.state.upgrades_in(&upgrade.id.rollout, cluster).filter_map(|other| other.active_attempt());
            let active = attempts.find(|active| active.attempt.id == *attempt);
            let Some(active) = active
                .filter(|active| matches!(active.attempt.stage, AttemptStage::Forward | AttemptStage::RollingBack))
            else {
                status.has_lost_member = true;
                continue;
            };
            let is_free = |wait: &&Wait| {
                matches!(
                    wait.reason,
                    Reason::WaitingForReview | Reason::InProgress | Reason::CheckRunning | Reason::Stabilizing
                )
            };
            if let Some(wait) = active.wait.as_ref().filter(|wait| !is_free(wait)) {
                let message = format!("cluster {cluster}, which has a change in it too, waits as {}", wait.reason);
                status.hold.get_or_insert(Wait::new(Reason::WaitingForReview, message));
            }
        }
        status
    }

    fn earlier_waves(&self, upgrade: &Upgrade) -> Vec<String> {
        let id = &upgrade.id;
        let (Some((index, position)), Some(run)) =
            (self.find_member(id, upgrade.run), self.state.runs.get(&id.rollout))
        else {
            return Vec::new();
        };
        let mut lines = Vec::new();
        for (wave, members) in run.waves.iter().zip(&index.waves).take(index.wave_of(position)) {
            let mut line =
                format!("Wave {}: {} of {} on {}", wave.name, members.on_version.len(), members.size, run.version);
            if wave.passed && !wave.soak.is_zero() {
                line += &format!(", healthy through a soak of {}", humantime::format_duration(wave.soak));
            }
            if !members.failed.is_empty() {
                line += &format!("; failed: {}", short_list(members.failed.iter().map(|failed| &failed.cluster)));
            }
            if !members.deferred.is_empty() {
                line += &format!("; deferred: {}", members.deferred.len());
            }
            lines.push(line);
        }
        lines
    }
}
