//! A target for each driver, which the conformance suite and the fault campaign upgrade.

pub mod cluster;
pub mod git;
pub mod helm;
pub mod images;
pub mod openshift;
pub mod operator;
pub mod rolling;
pub mod stateful_set;

use serde_json::Value;

use super::member::Member;

/// A driver together with a target to upgrade.
pub trait Fixture {
    const FROM: &str;
    const TO: &str;
    /// The method, and a part of the path, of the write that starts the upgrade.
    const OPENING_WRITE: (&str, &str);
    /// If false, `rollback: auto` must be refused in the fleet file.
    const ROLLS_BACK: bool;
    /// The phase and reason that the upgrade shows while the target's controller or operator is stalled.
    const STALLED: &str = "Upgrading StaleStatus";

    /// The rollout's `driver`.
    fn driver() -> Value;

    /// Creates the target, healthy on this version.
    async fn install(member: &Member, version: &str);

    /// The version of the target if all its instances run the same one. It is read without fleetup.
    async fn running(member: &Member) -> Option<String>;

    /// For a driver that requests an upgrade by creating an object: asserts that the object was created only once.
    async fn assert_requested_once(_member: &Member) {}

    /// Makes the version `TO` fail visibly.
    fn make_faulty(member: &Member) {
        member.inject(|faults| faults.crashing = [Self::TO.into()].into());
    }
}
