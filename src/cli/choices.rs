//! Chooses the versions of `follow` for commands that have no daemon. Nothing is stored.

use futures::future::join_all;
use jiff::Timestamp;

use crate::{
    config::{fleet::Fleet, load_context::LoadContext, settings::Settings},
    domain::{
        admission::AdmissionState,
        events::state::State,
        follow::{Choices, Listing, ReadFailure},
        types::names::SourceId,
    },
    sources::SourceReader,
};

/// The result of reading each of a fleet's sources once.
pub struct SourceReads(Vec<(SourceId, Result<Listing, ReadFailure>)>);

impl SourceReads {
    pub async fn read(fleet: &Fleet) -> Self {
        let mut readers = SourceReader::for_all(&fleet.sources);
        let results = join_all(readers.iter_mut().map(|reader| reader.read(Vec::new()))).await;
        Self(results.into_iter().flatten().collect())
    }

    /// Gives the reads to Admission, and lets it choose as of `now`.
    pub fn apply(&self, admission: &mut AdmissionState, now: Timestamp) {
        for (id, result) in &self.0 {
            admission.record_source_read(id, result.clone(), Timestamp::now());
        }
        admission.review(now);
    }

    /// The fleet with the versions that a daemon with this state would choose at `now`, and the state with the choices.
    pub async fn choose(
        &self,
        settings: &Settings,
        context: &LoadContext,
        fleet: Fleet,
        state: State,
        now: Timestamp,
    ) -> anyhow::Result<(Fleet, State)> {
        if fleet.sources.is_empty() {
            return Ok((fleet, state));
        }
        let choices = state.choices_for(&fleet.spec);
        let fleet = with_choices(settings, context, fleet, choices).await?;
        let mut admission = AdmissionState::new(state);
        admission.starts_blocked = true;
        admission.load_spec(fleet.spec.clone(), now);
        self.apply(&mut admission, now);
        let state = admission.into_state();
        let choices = state.choices_for(&fleet.spec);
        Ok((with_choices(settings, context, fleet, choices).await?, state))
    }
}

pub async fn with_choices(
    settings: &Settings,
    context: &LoadContext,
    fleet: Fleet,
    choices: Choices,
) -> anyhow::Result<Fleet> {
    if choices == fleet.spec.choices() {
        return Ok(fleet);
    }
    Ok(settings.loader().load(LoadContext { choices, ..context.clone() }).await?)
}
