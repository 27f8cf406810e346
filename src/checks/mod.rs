//! Checks: health from outside the target, which gates an upgrade's start, its evictions, its end and its soak.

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

macro_rules! checks {
    ($($(#[$doc:meta])* $variant:ident($check:ty)),* $(,)?) => {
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
    fn name_mut(&mut self) -> &mut Option<Text>;

    /// `None` means always.
    fn when(&self) -> Option<&[When]>;

    fn resolve_paths(&mut self, _: &PathResolver<'_>) {}

    /// How to fill in the templates in the text under this key, at any depth of the settings.
    fn template_mode(&self, _key: &str) -> TemplateMode {
        TemplateMode::Text
    }
}

#[async_trait(?Send)]
pub trait Check: CheckSettings {
    /// The component's name in `why` and in metrics.
    fn name(&self) -> &str;

    /// Finds what is wrong without a cluster. Templates may or may not have been filled in.
    fn validate(&self) -> Result<(), FieldError>;

    fn permissions(&self) -> Vec<Permission> {
        Vec::new()
    }

    /// Whether all that it reads are lists of the cluster, which watches can keep current.
    fn is_watchable(&self) -> bool {
        false
    }

    /// A failed read gives an unknown reading, never a healthy one.
    async fn read(&self, reader: &mut Reader) -> CheckReading;
}

impl CheckSpec {
    pub fn applies(&self, when: When) -> bool {
        self.check().when().is_none_or(|times| times.contains(&when))
    }
}

fn unknown(why: String) -> CheckReading {
    CheckReading::unknown(Wait::new(Reason::CheckUnknown, why))
}

/// They become a label, which has to stay short.
const MAX_ALERTS: usize = 20;

/// The alerts that these checks count and that fired in this time. `None` if one of them cannot tell.
pub async fn alerts_during(checks: &[CheckSpec], span: Span, reader: &mut Reader) -> Option<Vec<String>> {
    let mut names = BTreeSet::new();
    for spec in checks {
        let CheckSpec::Alerts(check) = spec else { continue };
        names.extend(
            check
                .fired_during(span, reader)
                .await
                .inspect_err(|why| tracing::debug!(why, "alerts cannot be read"))
                .ok()?,
        );
    }
    Some(names.iter().take(MAX_ALERTS).map(|name| one_line(name)).collect())
}
