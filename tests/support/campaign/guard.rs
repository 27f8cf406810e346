//! The safeguards that a scenario can take from the daemon, to show that the invariant checker notices.

use std::time::Duration;

use strum::EnumIter;

use super::{
    driver::Driver,
    scenario::{Fault, Scenario, ScheduledFault},
};

/// A safeguard that a scenario takes from the daemon, while the invariant checker still requires it. There is at least
/// one for each guarantee in docs/explanation/guarantees.md, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter)]
pub enum Guard {
    /// The fleet file has no freeze.
    Freeze,
    /// The fleet file has the canary in its last wave.
    WaveOrder,
    /// The fleet file lets all clusters of a wave move at once.
    MaxConcurrent,
    /// The fleet file asks for the approval of one person.
    SecondApproval,
    /// An API server's outage reaches the daemon as a refusal.
    OutageIsNoFault,
    /// The driver `resource` takes the version from the object's spec, and asks for no readiness.
    ObservedSuccess,
    /// The store is lost when the daemon is killed.
    DurableStore,
    /// A fail point leaves out the writes that restore the target's settings.
    Cleanup,
    /// A fail point leaves each upgrade's reason out of the status.
    WaitReason,
    /// The hanging cluster is a canary, and is not deferred.
    Deferral,
    /// A fail point lets an attempt go on without its Lease.
    Lease,
    /// The fleet file lets every upgrade fail.
    MaxFailures,
    /// A fail point lets the StatefulSet driver evict a pod before the previous pod is ready.
    OnePodAtATime,
    /// The progress deadline is shorter than a pod's start.
    TimeForSlowPods,
    /// An edit that loses the freeze reaches the daemon as a confirmed edit.
    PauseOnLostFreeze,
    /// A fail point leaves incidents out of the status.
    Incidents,
}

impl Guard {
    /// A part of the violation that the checker has to report.
    pub fn expected_violation(self) -> &'static str {
        match self {
            Self::Freeze | Self::PauseOnLostFreeze => "written to under a freeze",
            Self::WaveOrder => "ahead of the canary",
            Self::MaxConcurrent => "with no slot free",
            Self::SecondApproval => "before two people had approved",
            Self::OutageIsNoFault | Self::TimeForSlowPods => "a good version has failed",
            Self::ObservedSuccess => "the status shows a success",
            Self::DurableStore => "the results of its attempts are []",
            Self::Cleanup => "was not cleaned up",
            Self::WaitReason => "pending with no reason",
            Self::Deferral => "has held up the other clusters",
            Self::Lease => "wrote without the Lease",
            Self::MaxFailures => "after the version had failed",
            Self::OnePodAtATime => "pods were down at once",
            Self::Incidents => "the status shows it as healthy",
        }
    }

    /// The name of the fail point that disables the safeguard. Fail points exist only in test builds.
    pub fn fail_point(self) -> Option<&'static str> {
        match self {
            Self::Cleanup => Some("cleanup"),
            Self::WaitReason => Some("wait_reason"),
            Self::Lease => Some("lease"),
            Self::Incidents => Some("incident"),
            Self::OnePodAtATime => Some("one_pod_at_a_time"),
            _ => None,
        }
    }

    /// Whether the scenario needs pods that start slowly, so that two steps overlap even on a busy machine.
    pub fn needs_slow_pods(self) -> bool {
        matches!(self, Self::MaxConcurrent | Self::MaxFailures | Self::OnePodAtATime | Self::TimeForSlowPods)
    }

    /// The smallest scenario in which the safeguard matters.
    pub fn scenario(self) -> Scenario {
        let mut scenario = Scenario { disabled_guard: Some(self), ..Scenario::plain(Driver::StatefulSet) };
        let once = |fault, after_starts| {
            vec![ScheduledFault { fault, after_starts, after_requests: 0, duration: Duration::ZERO }]
        };
        match self {
            Self::SecondApproval => scenario.has_sign_in = true,
            Self::ObservedSuccess => scenario.driver = Driver::Resource,
            Self::DurableStore => scenario.faults = once(Fault::Kill, 2),
            Self::Deferral => scenario.is_untidy = true,
            Self::MaxFailures => scenario.crashing_cluster = Some("prod-1"),
            Self::PauseOnLostFreeze => scenario.faults = once(Fault::DroppedGuard, 1),
            _ => {}
        }
        scenario
    }
}
