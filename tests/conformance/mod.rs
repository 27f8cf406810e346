//! What every driver must do, on real API servers and on the simulator alike.
//!
//! A new driver joins with a [`Fixture`] and one `conformance!` line.

pub mod kubernetes;
mod openshift;
pub mod operators;
pub mod rolling;
pub mod scenarios;
mod stateful_set;

use serde_json::Value;

use crate::support::member::Member;

pub trait Fixture {
    const FROM: &str;
    const TO: &str;
    /// The method, and a part of the path, of the write that sets the target moving.
    const OPENING_WRITE: (&str, &str);
    /// If false, `rollback: auto` must be refused in the fleet file.
    const ROLLS_BACK: bool;
    /// How it stands while whatever should act on the request stands still.
    const STALLED: &str = "Upgrading StaleStatus";

    /// The rollout's `driver`.
    fn driver() -> Value;

    /// Creates the target, healthy on this version.
    async fn install(member: &Member, version: &str);

    /// The version that all of the target runs, read without fleetup.
    async fn running(member: &Member) -> Option<String>;

    /// For a driver that asks by creating an object, which a repeat would double.
    async fn assert_asked_once(_member: &Member) {}

    /// Makes `TO` fail in a way that shows.
    fn make_faulty(member: &Member) {
        member.inject(|faults| faults.crashing = [Self::TO.into()].into());
    }
}

macro_rules! conformance {
    ($name:ident, $fixture:ty, only on $backend:ident) => {
        mod $name {
            conformance!(@on real, $fixture, $backend, $backend, needs_only_what_rbac_prints);
        }
    };
    ($name:ident, $fixture:ty, $usual:ident, $stallable:ident) => {
        mod $name {
            conformance!(@on real, $fixture, $usual, $stallable, needs_only_what_rbac_prints);
            conformance!(@on simulated, $fixture, Simulated, Simulated);
        }
    };
    (@on $name:ident, $fixture:ty, $usual:ident, $stallable:ident $(, $more:ident)?) => {
        mod $name {
            conformance!(@each $fixture, $stallable, stale_status_is_neither_success_nor_failure);
            conformance!(@each $fixture, $usual,
                succeeds, plan_writes_nothing, leaves_what_is_already_there, fails_on_a_fault, fails_at_the_deadline,
                resumes_after_a_kill_before_the_write, resumes_after_a_kill_after_the_write,
                outlasts_an_outage, rolls_back_or_refuses_to $(, $more)?);
        }
    };
    (@each $fixture:ty, $backend:ident, $($scenario:ident),*) => {
        $(
            #[tokio::test]
            async fn $scenario() {
                $crate::conformance::scenarios::$scenario::<$fixture>($crate::support::member::Backend::$backend).await;
            }
        )*
    };
}

conformance!(driver_stateful_set, crate::conformance::stateful_set::StatefulSet, RealA, StandIn);
conformance!(driver_openshift, crate::conformance::openshift::ClusterVersion, Dedicated, Dedicated);
conformance!(driver_deployment, crate::conformance::rolling::Deployment, RealA, StandIn);
conformance!(driver_daemon_set, crate::conformance::rolling::DaemonSet, RealB, StandIn);
conformance!(driver_bookkeeper, crate::conformance::operators::Bookies, Operators, Operators);
conformance!(driver_embedded_cluster, crate::conformance::operators::Installations, Dedicated, Dedicated);
conformance!(driver_resource, crate::conformance::operators::HelmRelease, Operators, Operators);
conformance!(driver_kubeblocks_1, crate::conformance::operators::Database, Operators, Operators);
conformance!(driver_kubeblocks_0_9, crate::conformance::operators::Database, only on OlderCrds);
conformance!(driver_kubeblocks_0_7, crate::conformance::operators::Database, only on OldestCrds);
conformance!(driver_system_upgrade, crate::conformance::kubernetes::K3s, Dedicated, Dedicated);
conformance!(driver_cluster_api, crate::conformance::kubernetes::Managed<false>, Dedicated, Dedicated);
conformance!(driver_cluster_api_topology, crate::conformance::kubernetes::Managed<true>, only on Dedicated);
// Its permissions are tested on control planes that really change their version.
mod driver_command {
    conformance!(@on real, crate::conformance::kubernetes::Cloud, Dedicated, Dedicated);
    conformance!(@on simulated, crate::conformance::kubernetes::Cloud, Simulated, Simulated);
}
