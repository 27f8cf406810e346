//! The status as JSON, made in pieces as the client takes them. A large fleet's is over 10 MB.

use std::{iter, sync::Arc};

use serde::Serialize;

use crate::{
    api::status::{ClusterStatus, StatusOutline, UpgradeStatus},
    domain::forecast::Forecast,
};

/// Small enough to stay in the processor's cache until it is sent.
const PIECE: usize = 48 << 10;

type Piece = serde_json::Result<Vec<u8>>;

/// Together they are what serde makes of the whole status.
pub fn pieces(outline: StatusOutline, forecast: Arc<Forecast>) -> serde_json::Result<impl Iterator<Item = Piece>> {
    // Quotes in a string are escaped, so no text can pass for one of these keys.
    let frame = serde_json::to_string(&outline.frame)?;
    let between = frame.split_inclusive(r#""clusters":["#).flat_map(|it| it.split_inclusive(r#""upgrades":["#));
    let mut between = between.map(|text| Ok(Vec::from(text))).collect::<Vec<_>>().into_iter();
    let clusters = between.next().into_iter().chain(list(outline.clusters, ClusterStatus::of));
    let mut lists = outline.upgrades.into_iter();
    Ok(clusters.chain(between.flat_map(move |text| {
        let (upgrades, forecast) = (lists.next().unwrap_or_default(), forecast.clone());
        iter::once(text).chain(list(upgrades, move |upgrade| UpgradeStatus::with_forecast(upgrade, &forecast)))
    })))
}

/// What stands between a list's brackets.
fn list<T, S: Serialize>(records: Vec<Arc<T>>, show: impl Fn(&T) -> S) -> impl Iterator<Item = Piece> {
    let mut records = records.into_iter().enumerate();
    iter::from_fn(move || {
        let mut piece = Vec::with_capacity(PIECE + PIECE / 4);
        while piece.len() < PIECE
            && let Some((place, record)) = records.next()
        {
            piece.extend((place > 0).then_some(b','));
            if let Err(error) = serde_json::to_writer(&mut piece, &show(&record)) {
                return Some(Err(error));
            }
        }
        (!piece.is_empty()).then_some(Ok(piece))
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

    fn assert_same(state: &State, forecast: Forecast) -> usize {
        let whole = serde_json::to_string(&Status::with_forecast(state, &forecast)).unwrap();
        let pieces: Vec<_> = pieces(StatusOutline::of(state), forecast.into()).unwrap().map(Result::unwrap).collect();
        assert_eq!(String::from_utf8(pieces.concat()).unwrap(), whole);
        pieces.len()
    }

    #[test]
    fn the_pieces_make_the_whole_status() {
        assert_same(&State::default(), Forecast::new());

        let names: Vec<_> = (0..500).map(|number| format!("c{number}")).collect();
        let mut state = state_of(names.iter().map(|name| new_upgrade(name)).collect());
        names.iter().for_each(|name| state.apply(&Change::Cluster(ClusterState::new(name.as_str().into()).into())));
        let run = state.runs.values().next().unwrap().clone();
        for empty in ["a", "z"] {
            let mut other: Run = run.clone();
            other.rollout = empty.into();
            other.exempt = Some(r#""upgrades":[ "clusters":[ \"#.into());
            state.apply(&Change::Run(other.into()));
        }
        let count = assert_same(&state, [(upgrade_id("c7"), Span { start: at(1), end: at(2) })].into());
        assert!(count > 10, "the lists should be long enough to be cut");
    }
}
