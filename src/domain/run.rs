//! A run: one version of a rollout, across the fleet.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    names::{RolloutName, RunNumber, WaveName},
    rollout::{Nature, Rules},
    steering::Note,
    upgrade::{Recall, Upgrade},
    version::Version,
    wait::{Reason, Wait},
};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter, utoipa::ToSchema,
)]
pub enum RunPhase {
    Progressing,
    Paused,
    Halted,
    RollingBack,
    RolledBack,
    Aborted,
    Superseded,
    Completed,
    Incomplete,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub rollout: RolloutName,
    pub number: RunNumber,
    pub version: Version,
    pub driver: String,
    /// Those of its overrides, beside that.
    #[serde(default)]
    pub other_drivers: Vec<String>,
    #[serde(default)]
    pub nature: Nature,
    /// See [`Rules::settings`].
    pub settings: String,
    /// See [`Rules::edition`].
    #[serde(default)]
    pub edition: String,
    pub created_at: Timestamp,
    /// Whether the fleet file has this rollout.
    pub listed: bool,
    /// Since when the file has `paused: true`. Taking a paused rollout out of the file does not resume it.
    pub paused_in_file: Option<Timestamp>,
    /// By a command. It passes on to the next run.
    pub paused: Option<Note>,
    pub course: Course,
    /// What the file exempts it from, and why.
    pub exempt: Option<String>,
    pub phase: RunPhase,
    pub wait: Option<Wait>,
    pub waves: Vec<WaveState>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Course {
    #[default]
    Forward,
    Aborted(Note),
    /// Every cluster that took the version goes back, the last wave first.
    Back(Note),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, utoipa::ToSchema)]
pub enum WavePhase {
    Pending,
    WaitingForApproval,
    Progressing,
    Soaking,
    Halted,
    Completed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaveState {
    pub name: WaveName,
    pub phase: WavePhase,
    pub wait: Option<Wait>,
    pub needs_approval: bool,
    pub approved: bool,
    /// A person has let it pass with no cluster proven on the version.
    pub waived: bool,
    pub opened_at: Option<Timestamp>,
    /// For good: a cluster that joins later holds no other wave back.
    pub passed: bool,
    pub soak: Duration,
    /// The checkpoint: the least that any of its clusters has soaked.
    pub soaked: Duration,
    #[serde(default)]
    pub stops: WaveStops,
}

/// A wave's way through `via`. It goes all of it before the next wave opens.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WaveStops {
    /// The one that it is at, or on its way to.
    pub at: Option<Version>,
    /// Those that it has soaked at.
    pub passed: Vec<Version>,
    /// Those that a person has let it enter untried.
    pub waived: Vec<Version>,
    /// The one that it needs, and that no earlier wave has tried.
    pub untried: Option<Version>,
    /// When it last went on from a stop that fleetup had moved it to.
    pub left_at: Option<Timestamp>,
}

impl Run {
    pub fn new(rules: &Rules, earlier: Option<&Self>, now: Timestamp) -> Self {
        Self {
            rollout: rules.name.clone(),
            number: RunNumber(earlier.map_or(1, |run| run.number.0 + 1)),
            version: rules.version.clone(),
            driver: rules.terms.driver.clone(),
            other_drivers: Vec::new(),
            nature: rules.terms.nature,
            settings: rules.settings.clone(),
            edition: rules.edition.clone(),
            created_at: now,
            listed: true,
            paused_in_file: None,
            paused: earlier.and_then(|run| run.paused.clone()),
            course: Course::Forward,
            exempt: None,
            phase: RunPhase::Progressing,
            wait: None,
            waves: Vec::new(),
        }
    }

    /// Takes the file's present rules, and keeps what each wave has been through.
    pub fn follow(&mut self, rules: &Rules, now: Timestamp) {
        (self.listed, self.driver, self.exempt) = (true, rules.terms.driver.clone(), rules.exempt.clone());
        self.nature = rules.terms.nature;
        let drivers: BTreeSet<_> = rules.variants.iter().map(|variant| &variant.terms.driver).collect();
        self.other_drivers = drivers.into_iter().filter(|driver| **driver != self.driver).cloned().collect();
        self.paused_in_file = rules.paused.then(|| self.paused_in_file.unwrap_or(now));
        // Other settings may mean another target, which no canary has tried and nobody has approved.
        if std::mem::replace(&mut self.settings, rules.settings.clone()) != rules.settings {
            self.waves.clear();
        }
        let waves = rules.waves.iter().map(|wave| {
            let known = self.waves.iter().find(|known| known.name == wave.name).cloned();
            let fresh = || WaveState {
                name: wave.name.clone(),
                phase: WavePhase::Pending,
                wait: None,
                needs_approval: false,
                approved: false,
                waived: false,
                opened_at: None,
                passed: false,
                soak: Duration::ZERO,
                soaked: Duration::ZERO,
                stops: WaveStops::default(),
            };
            WaveState { needs_approval: wave.approval, soak: wave.soak, ..known.unwrap_or_else(fresh) }
        });
        self.waves = waves.collect();
    }

    pub fn drivers(&self) -> Vec<&str> {
        [&self.driver].into_iter().chain(&self.other_drivers).map(String::as_str).collect()
    }

    pub fn is_live(&self) -> bool {
        matches!(self.phase, RunPhase::Progressing | RunPhase::Paused | RunPhase::Halted)
    }

    /// The dates of its pauses, and of its abort or rollback.
    pub fn steered_at(&self) -> impl Iterator<Item = Timestamp> {
        let turned = match &self.course {
            Course::Forward => None,
            Course::Aborted(note) | Course::Back(note) => Some(note.at),
        };
        [turned, self.paused.as_ref().map(|note| note.at), self.paused_in_file].into_iter().flatten()
    }

    /// The pause that took effect after `since`, if there is one.
    pub fn pause(&self, since: Timestamp) -> Option<Wait> {
        let message = match (&self.paused, self.paused_in_file) {
            (Some(note), _) if note.at >= since => {
                format!("paused {note}; go on with `fleetup resume {}`", self.rollout)
            }
            (_, Some(at)) if at >= since && self.listed => "the fleet file has `paused: true`".into(),
            (_, Some(at)) if at >= since => {
                "its rollout was paused when it left the fleet file; put it back to resume".into()
            }
            _ => return None,
        };
        Some(Wait::new(Reason::Paused, message))
    }
}

impl Course {
    /// Why this upgrade may not start or go on. Only a later abort stops a way back that was asked for.
    pub fn stop_for(&self, upgrade: &Upgrade) -> Option<Wait> {
        let is_later = |recall: &Recall| matches!(self, Self::Aborted(note) if note.at > recall.note.at);
        self.stop().filter(|_| upgrade.recalled.as_ref().is_none_or(is_later))
    }

    /// Why nothing more moves forward.
    pub fn stop(&self) -> Option<Wait> {
        match self {
            Self::Forward => None,
            Self::Aborted(note) => Some(Wait::new(Reason::Aborted, format!("the run was aborted {note}"))),
            Self::Back(note) => Some(Wait::new(Reason::Aborted, format!("the run was rolled back {note}"))),
        }
    }
}

impl WaveState {
    pub fn soak_remaining(&self) -> Duration {
        if self.passed { Duration::ZERO } else { self.soak.saturating_sub(self.soaked) }
    }
}
