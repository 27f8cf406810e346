//! Serializes the status in chunks, as the client reads them. A large fleet's status is over 10 MB.

use std::{iter, sync::Arc};

use serde::Serialize;

use crate::{
    api::status::{ClusterStatus, StatusOutline, UpgradeStatus},
    domain::forecast::Forecast,
};

/// A chunk is small enough to stay in the processor's cache until it is sent.
const CHUNK_BYTES: usize = 48 << 10;

type JsonChunk = serde_json::Result<Vec<u8>>;

/// The chunks concatenate to exactly what serde would write for the whole status.
pub fn chunks(outline: StatusOutline, forecast: Arc<Forecast>) -> serde_json::Result<impl Iterator<Item = JsonChunk>> {
    // The skeleton has empty lists, and is split where their items belong. Quotes inside strings are escaped, so no
    // string value can match one of these keys.
    let skeleton = serde_json::to_string(&outline.status)?;
    let separators =
        skeleton.split_inclusive(r#""clusters":["#).flat_map(|text| text.split_inclusive(r#""upgrades":["#));
    let mut separators = separators.map(|text| Ok(Vec::from(text))).collect::<Vec<_>>().into_iter();
    let clusters = separators.next().into_iter().chain(list_items(outline.clusters, ClusterStatus::of));
    let mut upgrade_lists = outline.upgrades.into_iter();
    Ok(clusters.chain(separators.flat_map(move |text| {
        let upgrades = upgrade_lists.next().unwrap_or_default();
        let forecast = forecast.clone();
        iter::once(text).chain(list_items(upgrades, move |upgrade| UpgradeStatus::with_forecast(upgrade, &forecast)))
    })))
}

/// Serializes the items of a JSON list, without the brackets.
fn list_items<T, S: Serialize>(records: Vec<Arc<T>>, to_json: impl Fn(&T) -> S) -> impl Iterator<Item = JsonChunk> {
    let mut records = records.into_iter().enumerate();
    iter::from_fn(move || {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES + CHUNK_BYTES / 4);
        while chunk.len() < CHUNK_BYTES
            && let Some((index, record)) = records.next()
        {
            if index > 0 {
                chunk.push(b',');
            }
            if let Err(error) = serde_json::to_writer(&mut chunk, &to_json(&record)) {
                return Some(Err(error));
            }
        }
        if chunk.is_empty() { None } else { Some(Ok(chunk)) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        api::status::Status,
        domain::{
            events::{
                change::Change,
                state::{ClusterState, State},
            },
            run::Run,
            schedule::window::Span,
        },
        testing::fixtures::{at, new_upgrade, state_of, upgrade_id},
    };

    fn assert_chunks_match_whole(state: &State, forecast: Forecast) -> usize {
        let whole = serde_json::to_string(&Status::with_forecast(state, &forecast)).unwrap();
        let chunks: Vec<_> = chunks(StatusOutline::of(state), forecast.into()).unwrap().map(Result::unwrap).collect();
        assert_eq!(String::from_utf8(chunks.concat()).unwrap(), whole);
        chunks.len()
    }

    #[test]
    fn the_chunks_concatenate_to_the_whole_status() {
        assert_chunks_match_whole(&State::default(), Forecast::new());

        let names: Vec<_> = (0..500).map(|number| format!("c{number}")).collect();
        let mut state = state_of(names.iter().map(|name| new_upgrade(name)).collect());
        for name in &names {
            state.apply(&Change::Cluster(ClusterState::new(name.as_str().into()).into()));
        }
        let run = state.runs.values().next().unwrap().clone();
        for empty in ["a", "z"] {
            let mut other: Run = run.clone();
            other.rollout = empty.into();
            other.exempt = Some(r#""upgrades":[ "clusters":[ \"#.into());
            state.apply(&Change::Run(other.into()));
        }
        let count = assert_chunks_match_whole(&state, [(upgrade_id("c7"), Span { start: at(1), end: at(2) })].into());
        assert!(count > 10, "the lists should be long enough to need several chunks");
    }
}
