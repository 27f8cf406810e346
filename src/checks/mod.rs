//! The checks, and their registry. A check reads health from outside the target, and gates an upgrade's start, its
//! evictions, its success and its soak.
//!
//! To add a check, implement [`Check`] in a file of its own, and add a line to `checks!` below.

mod alerts;
mod command;
mod http;
mod http_settings;
mod prometheus;
mod promql;
pub mod runner;
mod tigera;
mod workloads;

use std::collections::BTreeSet;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    domain::{
        health::CheckReading,
        schedule::window::Span,
        types::wait::{Reason, Wait, one_line},
    },
    k8s::{rbac::Permission, read::Reader},
    schema::{
        paths::PathResolver,
        scalars::{Parsed, choice},
        text::{FieldError, TemplateMode, Text},
    },
};

/// Declares [`CheckSpec`], with one variant for each check. A variant's name is the check's key in the fleet file.
macro_rules! checks {
    ($($(#[$doc:meta])* $variant:ident($check:ty)),* $(,)?) => {
        /// A health check that gates an upgrade.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
        #[serde(rename_all = "camelCase")]
        #[strum(serialize_all = "camelCase")]
        pub enum CheckSpec {
            $($(#[$doc])* $variant($check)),*
        }

        impl CheckSpec {
            pub fn check(&self) -> &dyn Check {
                match self {
                    $(Self::$variant(check) => check),*
                }
            }

            pub fn check_mut(&mut self) -> &mut dyn Check {
                match self {
                    $(Self::$variant(check) => check),*
                }
            }
        }
    };
}

checks! {
    /// DaemonSets, Deployments and StatefulSets that must be available.
    Workloads(workloads::WorkloadsCheck),
    /// Calico's components, by their TigeraStatus.
    Tigera(tigera::TigeraCheck),
    /// A Prometheus in which nothing may be firing.
    Alerts(alerts::AlertsCheck),
    /// A query whose values must be within bounds.
    Promql(promql::PromqlCheck),
    /// A URL that must answer as expected.
    Http(http::HttpCheck),
    /// A program that must exit with 0.
    Command(command::CommandCheck),
}

/// A moment at which a check gates an upgrade: its start, each eviction, its success, or its soak.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::EnumString, strum::VariantNames,
)]
#[serde(from = "Parsed<When>", rename_all = "camelCase")]
#[strum(serialize_all = "camelCase", ascii_case_insensitive)]
pub enum When {
    Before,
    During,
    After,
    Soak,
}
choice!(When, "moment");

/// The keys that all checks have.
pub trait CheckSettings {
    /// The key `name`.
    fn name_mut(&mut self) -> &mut Option<Text>;

    /// The key `when`. `None` means that the check applies at every moment.
    fn when(&self) -> Option<&[When]>;

    /// Makes the paths in the settings absolute.
    fn resolve_paths(&mut self, _: &PathResolver<'_>) {}

    /// How to fill in the templates in the text under this key, at any depth of the settings.
    fn template_mode(&self, _key: &str) -> TemplateMode {
        TemplateMode::Text
    }
}

/// One kind of health check. The type that implements this holds the check's settings from the fleet file.
#[async_trait(?Send)]
pub trait Check: CheckSettings {
    /// The component's name in `fleetup why` and in metrics.
    fn name(&self) -> &str;

    /// Finds the errors in the settings that show without a cluster. Templates may or may not have been filled in.
    fn validate(&self) -> Result<(), FieldError>;

    fn permissions(&self) -> Vec<Permission> {
        Vec::new()
    }

    /// Whether the check reads only lists of Kubernetes objects, which watches can keep current.
    fn is_watchable(&self) -> bool {
        false
    }

    /// Runs the check once. A failed read gives an unknown reading, never a healthy reading.
    async fn read(&self, reader: &mut Reader) -> CheckReading;
}

impl CheckSpec {
    pub fn applies_at(&self, when: When) -> bool {
        self.check().when().is_none_or(|moments| moments.contains(&when))
    }
}

/// The reading of a check that could not tell.
fn unknown(cause: impl ToString) -> CheckReading {
    CheckReading::unknown(Wait::new(Reason::CheckUnknown, cause.to_string()))
}

/// The alerts' names become a metric label, which has to stay short.
const MAX_ALERTS: usize = 20;

/// The names of the alerts that these checks count and that fired during `span`. `None` if any check cannot tell.
pub async fn alerts_during(checks: &[CheckSpec], span: Span, reader: &mut Reader) -> Option<Vec<String>> {
    let mut names = BTreeSet::new();
    for spec in checks {
        let CheckSpec::Alerts(check) = spec else { continue };
        match check.fired_during(span, reader).await {
            Ok(fired) => names.extend(fired),
            Err(error) => {
                tracing::debug!(%error, "alerts cannot be read");
                return None;
            }
        }
    }
    Some(names.iter().take(MAX_ALERTS).map(|name| one_line(name)).collect())
}
