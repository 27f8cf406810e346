//! The rules that every driver must follow, on real API servers and on the simulator.
//!
//! To add a driver, implement `Fixture` in `support::targets`, and add one `conformance!` line.

pub mod scenarios;

macro_rules! conformance {
    ($name:ident, $fixture:ty, only on $backend:ident) => {
        mod $name {
            conformance!(@on real, $fixture, $backend, $backend, needs_only_the_permissions_that_rbac_prints);
        }
    };
    ($name:ident, $fixture:ty, $usual:ident, $stallable:ident) => {
        mod $name {
            conformance!(@on real, $fixture, $usual, $stallable, needs_only_the_permissions_that_rbac_prints);
            conformance!(@on simulated, $fixture, Simulated, Simulated, a_retry_on_the_version_only_verifies);
        }
    };
    (@on $name:ident, $fixture:ty, $usual:ident, $stallable:ident $(, $extra:ident)*) => {
        mod $name {
            conformance!(@each $fixture, $stallable, stale_status_is_neither_success_nor_failure);
            conformance!(@each $fixture, $usual,
                upgrades_once_and_then_writes_nothing, plan_writes_nothing, writes_nothing_to_an_up_to_date_target, fails_on_a_faulty_version_and_does_not_retry, fails_at_the_deadline,
                resumes_after_a_kill_before_the_write, resumes_after_a_kill_after_the_write,
                an_outage_does_not_count_against_the_deadline, rolls_back_or_rejects_the_rollback_setting $(, $extra)*);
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

conformance!(driver_stateful_set, crate::support::targets::stateful_set::StatefulSet, RealA, StandIn);
conformance!(driver_openshift, crate::support::targets::openshift::ClusterVersion, Dedicated, Dedicated);
conformance!(driver_deployment, crate::support::targets::rolling::Deployment, RealA, StandIn);
conformance!(driver_daemon_set, crate::support::targets::rolling::DaemonSet, RealB, StandIn);
conformance!(driver_images, crate::support::targets::images::App, RealA, StandIn);
conformance!(driver_bookkeeper, crate::support::targets::operator::BookkeeperFixture, Operators, Operators);
conformance!(driver_embedded_cluster, crate::support::targets::operator::Installations, Dedicated, Dedicated);
conformance!(driver_resource, crate::support::targets::operator::HelmRelease, Operators, Operators);
conformance!(driver_resource_management, crate::support::targets::operator::ManagedHelmRelease, only on Operators);
conformance!(driver_kubeblocks_1, crate::support::targets::operator::KubeBlocksFixture, Operators, Operators);
conformance!(driver_kubeblocks_0_9, crate::support::targets::operator::KubeBlocksFixture, only on KubeBlocks09AndCapiV1Beta1);
conformance!(driver_kubeblocks_0_7, crate::support::targets::operator::KubeBlocksFixture, only on KubeBlocks07AndEarlyEmbeddedCluster);
conformance!(driver_system_upgrade, crate::support::targets::cluster::K3s, Dedicated, Dedicated);
conformance!(driver_cluster_api, crate::support::targets::cluster::ClusterApiFixture<false>, Dedicated, Dedicated);
conformance!(driver_cluster_api_topology, crate::support::targets::cluster::ClusterApiFixture<true>, only on Dedicated);
// Helm needs a real API server.
mod driver_helm {
    conformance!(@on helm_3, crate::support::targets::helm::Release<3>, RealB, StandIn, needs_only_the_permissions_that_rbac_prints);
    conformance!(@on helm_4, crate::support::targets::helm::Release<4>, RealA, StandIn, needs_only_the_permissions_that_rbac_prints, a_retry_on_the_version_only_verifies);
}
// The permissions of the driver `command` are tested in `drivers::cluster::control_planes`, where the version really
// changes.
mod driver_command {
    conformance!(@on real, crate::support::targets::cluster::CommandFixture, Dedicated, Dedicated);
    conformance!(@on simulated, crate::support::targets::cluster::CommandFixture, Simulated, Simulated, a_retry_on_the_version_only_verifies);
}
// The permissions with `running` are tested in `drivers::cluster::running`, whose programs need none of their own.
mod driver_command_running {
    conformance!(@on real, crate::support::targets::cluster::RunningFixture, Dedicated, Dedicated);
    conformance!(@on simulated, crate::support::targets::cluster::RunningFixture, Simulated, Simulated, a_retry_on_the_version_only_verifies);
}
