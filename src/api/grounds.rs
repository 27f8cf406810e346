//! The JSON of what allowed an attempt to start. Fields may be added, but never renamed or removed.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::{
    steering::Note,
    types::names::WaveName,
    upgrade::grounds::{StartGrounds, StartTiming},
};

/// What allowed an attempt to start, as recorded at that moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttemptGrounds {
    pub wave: Option<WaveName>,
    pub timing: StartTiming,
    pub window: Option<AttemptWindow>,
    /// The approvals of the attempt's wave, and of the waves before it.
    pub approvals: Vec<WaveApproval>,
    /// Who asked for the rollback.
    pub request: Option<Note>,
    pub exemption: Option<String>,
    /// The findings that a waiver let pass.
    pub waivers: Vec<String>,
    /// The commit of the fleet file, if it was known.
    pub commit: Option<String>,
}

/// The window that was open when an attempt started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttemptWindow {
    pub name: String,
    /// Both times are null for a window that is always open.
    pub opened_at: Option<Timestamp>,
    pub closes_at: Option<Timestamp>,
}

/// One approval of a wave.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct WaveApproval {
    pub wave: WaveName,
    #[serde(flatten)]
    pub note: Note,
}

impl AttemptGrounds {
    pub fn of(grounds: &StartGrounds) -> Self {
        let StartGrounds { wave, timing, window, approvals, request, exemption, waivers, commit } = grounds.clone();
        let window = window.map(|(name, opening)| AttemptWindow {
            name,
            opened_at: opening.map(|span| span.start),
            closes_at: opening.map(|span| span.end),
        });
        let approvals = approvals.into_iter().map(|(wave, note)| WaveApproval { wave, note }).collect();
        Self { wave, timing, window, approvals, request, exemption, waivers, commit }
    }
}
