//! The drivers that the campaign covers. Each upgrades the target of its conformance fixture.

use futures::FutureExt;
use serde_json::Value;
use strum::{EnumIter, IntoEnumIterator};

use crate::support::{
    member::Member,
    targets::{Fixture, cluster, git, helm, images, openshift, operator, rolling, stateful_set},
};

/// Declares [`Driver`], whose methods call the fixture of each variant.
macro_rules! drivers {
    ($($variant:ident => $fixture:ty),* $(,)?) => {
        /// A driver, or one way to use a driver.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter)]
        pub enum Driver {
            $($variant),*
        }

        impl Driver {
            pub fn old_version(self) -> &'static str {
                match self { $(Self::$variant => <$fixture>::FROM),* }
            }

            pub fn new_version(self) -> &'static str {
                match self { $(Self::$variant => <$fixture>::TO),* }
            }

            pub fn rolls_back(self) -> bool {
                match self { $(Self::$variant => <$fixture>::ROLLS_BACK),* }
            }

            /// The rollout's `driver`.
            pub fn settings(self) -> Value {
                match self { $(Self::$variant => <$fixture>::driver()),* }
            }

            /// Whether the request is of the kind that starts an upgrade.
            pub fn is_start_write(self, method: &str, path: &str) -> bool {
                let (start_method, part) = match self { $(Self::$variant => <$fixture>::OPENING_WRITE),* };
                method == start_method && path.contains(part)
            }

            pub async fn install(self, member: &Member) {
                match self { $(Self::$variant => <$fixture>::install(member, <$fixture>::FROM).await),* }
            }

            pub fn make_faulty(self, member: &Member) {
                match self { $(Self::$variant => <$fixture>::make_faulty(member)),* }
            }

            /// Whether all of the target runs this version.
            pub async fn is_on(self, member: &Member, version: &str) -> bool {
                let running = match self { $(Self::$variant => <$fixture>::running(member).await),* };
                running.as_deref() == Some(version)
            }

            pub async fn was_requested_once(self, member: &Member) -> bool {
                let check = async {
                    match self { $(Self::$variant => <$fixture>::assert_requested_once(member).await),* }
                };
                std::panic::AssertUnwindSafe(check).catch_unwind().await.is_ok()
            }
        }
    };
}

drivers! {
    StatefulSet => stateful_set::StatefulSet,
    Deployment => rolling::Deployment,
    DaemonSet => rolling::DaemonSet,
    Images => images::App,
    Bookkeeper => operator::BookkeeperFixture,
    EmbeddedCluster => operator::Installations,
    Resource => operator::HelmRelease,
    KubeBlocks => operator::KubeBlocksFixture,
    SystemUpgrade => cluster::K3s,
    ClusterApi => cluster::ClusterApiFixture<false>,
    OpenShift => openshift::ClusterVersion,
    Command => cluster::CommandFixture,
    Helm3 => helm::Release<3>,
    Helm4 => helm::Release<4>,
    GitPush => git::GitFile,
    GitPullRequest => git::GitFile,
}

impl Driver {
    /// Consecutive seeds take turns through the drivers, and each round through the ways to use them.
    pub fn of_seed(seed: u64) -> Self {
        let drivers: Vec<_> = Self::iter().filter(|driver| ![Self::Helm3, Self::GitPush].contains(driver)).collect();
        let (round, index) = (seed as usize / drivers.len(), seed as usize % drivers.len());
        match drivers[index] {
            Self::Helm4 if round % 2 == 1 => Self::Helm3,
            Self::GitPullRequest if round % 2 == 1 => Self::GitPush,
            driver => driver,
        }
    }

    pub fn is_helm(self) -> bool {
        matches!(self, Self::Helm3 | Self::Helm4)
    }

    pub fn is_git(self) -> bool {
        matches!(self, Self::GitPush | Self::GitPullRequest)
    }

    /// Whether a program changes the target, in place of the daemon.
    pub fn runs_program(self) -> bool {
        self.is_helm() || self == Self::Command
    }

    /// Whether the target has pods, which the driver judges.
    pub fn has_pods(self) -> bool {
        self.is_helm()
            || self.is_git()
            || [Self::StatefulSet, Self::Deployment, Self::DaemonSet, Self::Images].contains(&self)
    }
}
