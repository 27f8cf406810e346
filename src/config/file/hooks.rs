//! `hooks` of a rollout in the fleet file.

use std::{path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    domain::hooks::HookMoment,
    schema::scalars::{Parsed, not_blank},
};

/// Programs and Jobs that run once for each attempt, in order.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Hooks")]
pub struct HookLists {
    /// These hooks run before the first write to the target. If one fails, the attempt fails and writes nothing.
    pub before: Option<Vec<HookEntry>>,
    /// These hooks run once the target has been healthy on the version for `stableFor`. If one fails, the upgrade fails.
    pub after: Option<Vec<HookEntry>>,
    /// These hooks run at the end of the attempt, whatever its `{{ result }}`.
    pub finally: Option<Vec<HookEntry>>,
}

/// A program or a Job. Its texts may also use `{{ hooks.NAME.output }}` of an earlier hook.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HookEntry {
    /// The hook's name, which must be unique among the rollout's hooks.
    pub name: String,
    /// The program and its arguments. There is no shell. It runs in the fleet file's folder, with KUBECONFIG set.
    #[serde(default, deserialize_with = "not_blank")]
    pub run: Option<Vec<String>>,
    /// The path of a file with one Job, which runs in the cluster.
    #[serde(default, deserialize_with = "not_blank")]
    pub job: Option<PathBuf>,
    /// How long the hook may run before it is stopped, and fails. Default: 10m.
    pub timeout: Option<Parsed<Duration>>,
}

impl HookLists {
    /// The lists in the order in which they run. A list that is left out or blank is `None`.
    pub fn by_moment(&self) -> [(HookMoment, Option<&[HookEntry]>); 3] {
        [
            (HookMoment::Before, self.before.as_deref()),
            (HookMoment::After, self.after.as_deref()),
            (HookMoment::Finally, self.finally.as_deref()),
        ]
    }
}
