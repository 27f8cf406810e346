//! The flags of steering commands, and which verb takes which flags.

use serde::{Deserialize, Serialize};

use super::{Command, Refusal, Verb};

/// A command's flags, which are also the JSON body of its route.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Flags {
    pub reason: Option<String>,
    /// The command is refused unless the rollout is at this version.
    pub version: Option<String>,
    pub wave: Option<String>,
    pub cluster: Option<String>,
    pub target: Option<String>,
    pub all_clusters: bool,
    /// For `retry`: the attempt may start although the target is unhealthy.
    pub allow_unhealthy: bool,
    /// For `resume`: the run's failures so far no longer count against `maxFailures`.
    pub accept_failures: bool,
    /// For `approve`: lets a wave past `NoCanary`.
    pub without_canary: bool,
    /// For `rollback`: even healthy targets wait for no window or freeze.
    pub now: bool,
    /// For `rollback`: a version that the target ran before.
    pub to: Option<String>,
    /// The name that the person gives. Nothing verifies this name, so the token's name is recorded beside it.
    pub by: Option<String>,
}

/// A combination of flags that a command does not take.
#[derive(Debug, thiserror::Error)]
pub(super) enum FlagError {
    #[error("{0} needs a rollout")]
    NeedsRollout(&'static str),
    #[error("{flag} is only for {verb}")]
    WrongVerb { flag: &'static str, verb: &'static str },
    #[error("--now and --to are only for rollback")]
    RollbackOnly,
    #[error("--target needs --cluster")]
    TargetWithoutCluster,
    #[error("this command applies to a whole rollout, and takes none of --cluster, --wave and --all-clusters")]
    UnexpectedScope,
    #[error("`approve` needs the wave to approve (--wave), and takes no cluster")]
    NeedsWave,
    #[error("give one of --cluster, --wave and --all-clusters")]
    NeedsOneScope,
}

impl From<FlagError> for Refusal {
    fn from(error: FlagError) -> Self {
        Self::Usage(error.to_string())
    }
}

impl Flags {
    /// The given flags that widen the effect of a command, as they are typed. The history records them.
    pub(super) fn widening_flags(&self) -> Vec<String> {
        // No `..`, so that a new flag does not compile until it is listed here.
        let Self {
            allow_unhealthy,
            accept_failures,
            without_canary,
            now,
            to,
            version: _,
            wave: _,
            cluster: _,
            target: _,
            all_clusters: _,
            reason: _,
            by: _,
        } = self;
        let switches = [
            (*allow_unhealthy, "--allow-unhealthy"),
            (*accept_failures, "--accept-failures"),
            (*without_canary, "--without-canary"),
            (*now, "--now"),
        ];
        let mut given: Vec<_> =
            switches.into_iter().filter(|(is_given, _)| *is_given).map(|(_, flag)| flag.to_owned()).collect();
        if let Some(to) = to {
            given.push(format!("--to {to}"));
        }
        given
    }
}

impl Command {
    pub(super) fn check_flags(&self) -> Result<(), FlagError> {
        let flags = &self.flags;
        // No `..`, so that a new flag does not compile until it is listed here.
        let Flags {
            version,
            allow_unhealthy,
            accept_failures,
            without_canary,
            now,
            to,
            wave: _,
            cluster: _,
            target: _,
            all_clusters: _,
            reason: _,
            by: _,
        } = flags;
        if self.rollout.is_none() && version.is_some() {
            return Err(FlagError::NeedsRollout("--version"));
        }
        if self.rollout.is_none() && *accept_failures {
            return Err(FlagError::NeedsRollout("--accept-failures"));
        }
        if *allow_unhealthy && self.verb != Verb::Retry {
            return Err(FlagError::WrongVerb { flag: "--allow-unhealthy", verb: "retry" });
        }
        if *accept_failures && self.verb != Verb::Resume {
            return Err(FlagError::WrongVerb { flag: "--accept-failures", verb: "resume" });
        }
        if *without_canary && self.verb != Verb::Approve {
            return Err(FlagError::WrongVerb { flag: "--without-canary", verb: "approve" });
        }
        if (*now || to.is_some()) && self.verb != Verb::Rollback {
            return Err(FlagError::RollbackOnly);
        }
        if flags.target.is_some() && flags.cluster.is_none() {
            return Err(FlagError::TargetWithoutCluster);
        }
        self.check_scope()
    }

    /// Checks the flags that say which part of a rollout the command is for.
    fn check_scope(&self) -> Result<(), FlagError> {
        let flags = &self.flags;
        let scopes = [flags.wave.is_some(), flags.cluster.is_some(), flags.all_clusters];
        let scope_count = scopes.into_iter().filter(|is_given| *is_given).count();
        let (is_valid, error) = match self.verb {
            Verb::Pause | Verb::Resume | Verb::Abort => (scope_count == 0, FlagError::UnexpectedScope),
            Verb::Approve => (flags.wave.is_some() && scope_count == 1, FlagError::NeedsWave),
            Verb::Retry | Verb::Skip | Verb::Rollback => (scope_count == 1, FlagError::NeedsOneScope),
        };
        if is_valid { Ok(()) } else { Err(error) }
    }
}
