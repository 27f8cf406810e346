//! Reads a cluster's Installations, and finds the current Installation and the Installation of an attempt.

use std::sync::Arc;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    API_VERSION, EmbeddedClusterDriver,
    installation::{Installation, name_after},
};
use crate::{
    domain::types::version::Version,
    drivers::{
        AttemptContext,
        common::error::{ObserveError, TargetError},
    },
    k8s::read::{Filter, Reader, if_served},
};

/// On an Installation that fleetup created: a hash of the setting `config`. The Installation's own config cannot show
/// which setting it was made from, because the API server may have added defaults.
pub const CONFIG_ANNOTATION: &str = "fleetup.io/config";

/// One read of a cluster's Installations.
pub struct EmbeddedClusterObservation {
    pub settings: EmbeddedClusterDriver,
    /// Sorted by name.
    pub installations: Vec<Arc<Installation>>,
}

/// The stored plan of an attempt, which determines the name of the attempt's Installation.
#[derive(Serialize, Deserialize)]
pub enum InstallationPlan {
    /// Follow the Installation with this name, which someone else created.
    Follow(String),
    /// Create an Installation whose name sorts after this name. The attempt's start time gives the new name.
    CreateAfter(String),
}

/// The name of the Installation that the attempt creates or follows.
pub fn planned_name(context: &AttemptContext<'_>) -> Option<String> {
    Some(match InstallationPlan::deserialize(context.saved_plan).ok()? {
        InstallationPlan::Follow(name) => name,
        InstallationPlan::CreateAfter(greatest) => name_after(&greatest, context.started_at),
    })
}

impl EmbeddedClusterObservation {
    pub async fn read(settings: &EmbeddedClusterDriver, reader: &mut Reader) -> Result<Self, ObserveError> {
        let installations = if_served(reader.list("", Filter::All).await)?
            .ok_or_else(|| TargetError::kind_not_served("Installation", API_VERSION))?;
        Ok(Self { settings: settings.clone(), installations })
    }

    /// The newest Installation that is not obsolete.
    pub fn current(&self) -> Option<&Installation> {
        self.installations.iter().rev().map(Arc::as_ref).find(|installation| !installation.is_obsolete())
    }

    /// The attempt's Installation. It is found by name, because someone else may have created a newer Installation.
    pub fn installation_of(&self, context: &AttemptContext<'_>) -> Option<&Installation> {
        let name = match InstallationPlan::deserialize(context.saved_plan).ok()? {
            // A retry that only verifies has the plan of the earlier attempt, but not the start time that gave the name.
            InstallationPlan::CreateAfter(_) if context.is_adopted => self.current()?.name_any(),
            _ => planned_name(context)?,
        };
        self.installations
            .iter()
            .map(Arc::as_ref)
            .find(|installation| installation.name_any() == name && context.to.is_same(installation.version().as_str()))
    }

    /// The current Installation's config, with the setting `config` and the version `to` merged over it.
    pub fn config_for(&self, current: &Installation, to: &Version) -> Value {
        let mut config = current.spec["config"].clone();
        json_patch::merge(&mut config, &json!(self.settings.config));
        if !to.is_same(current.version().as_str()) {
            json_patch::merge(&mut config, &json!({"version": to}));
        }
        config
    }
}
