//! The drivers that the campaign covers. Each upgrades the target of its conformance fixture.

use futures::FutureExt;
use serde_json::Value;
use strum::EnumIter;

use crate::support::{
    member::Member,
    targets::{Fixture, cluster, images, openshift, operator, rolling, stateful_set},
};

/// Declares [`Driver`], whose methods call the fixture of each variant.
macro_rules! drivers {
    ($($variant:ident => $fixture:ty),* $(,)?) => {
        /// A driver whose target can be simulated.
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
}
