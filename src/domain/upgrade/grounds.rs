//! What allowed an attempt to start. It is recorded at the start, because the fleet file changes later.

use serde::{Deserialize, Serialize};

use crate::domain::{
    schedule::{ScheduleStatus, window::Span},
    steering::Note,
    types::names::WaveName,
};

/// The facts about an attempt's start that an auditor asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StartGrounds {
    pub wave: Option<WaveName>,
    pub timing: StartTiming,
    /// The name of the open window, and that opening.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<(String, Option<Span>)>,
    /// The approvals of the attempt's wave, and of the waves before it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub approvals: Vec<(WaveName, Note)>,
    /// Who asked for the rollback.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Note>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exemption: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waivers: Vec<String>,
    /// The commit of the fleet file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
}

/// How an attempt's start relates to the windows and freezes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum StartTiming {
    InWindow,
    /// The fleet has no windows.
    #[default]
    NoWindows,
    /// The rollout has an exemption, and no window with opening hours was needed.
    Exempt,
    /// An urgent rollback, to which windows and freezes do not apply.
    Urgent,
    /// Someone else began the change while a window was closed or a freeze applied, and the attempt follows it.
    Outside,
}

impl StartGrounds {
    pub fn record_schedule(&mut self, schedule: &ScheduleStatus) {
        let has_hours = schedule.open_window.as_ref().is_some_and(|(_, opening)| opening.is_some());
        self.timing = if !schedule.waits.is_empty() {
            StartTiming::Outside
        } else if self.exemption.is_some() && !has_hours {
            StartTiming::Exempt
        } else if schedule.open_window.is_some() {
            StartTiming::InWindow
        } else {
            StartTiming::NoWindows
        };
        self.window.clone_from(&schedule.open_window);
    }
}
