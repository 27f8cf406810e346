use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::domain::forecast::{Durations, forecast};

fn config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    }
}

#[test]
fn no_start_breaks_a_rule_and_every_run_ends_or_names_its_wait() {
    assert!(rehearse_faults(0..256).values().all(|count| *count > 0));
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn with_no_faults_the_forecast_is_the_run(seed: u64) {
        let world = World::new(seed, false);
        let mut first_look = Rehearsal::new(State::default(), &world.agenda, "ours".into(), None, beginning());
        first_look.ledger.is_closed = true;
        for cluster in world.clusters.keys() {
            first_look.look(cluster, beginning(), |upgrade| world.find(upgrade, beginning()));
        }
        let (seen, mut durations) = (first_look.ledger.into_state(), Durations::default());
        durations.assumed = Some(TAKES);
        let sorted = |spans: Forecast| spans.into_iter().collect::<BTreeMap<_, _>>();
        prop_assert_eq!(sorted(forecast(seen, &world.agenda, &durations, beginning()).0), sorted(play(&world, State::default(), &mut Fired::new()).1));
    }
}
