//! Following a program that a driver has launched with [`Action::Launch`], across restarts and failovers.

use std::time::Duration;

use crate::{
    domain::{
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{
            attempt::{ProgramExit, ProgramLaunch},
            progress::TargetState,
        },
    },
    drivers::Action,
    exec::{Program, ProgramPresence},
};

/// The time that the shim gets, after a program's timeout, to kill the program and record that.
const KILL_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// The action for a launched program. `None` once the program has exited with 0 and the target is on the version.
///
/// `why_not_on_version` says why the target does not count as being on `to` yet, since an exit code alone proves
/// nothing.
pub fn follow(
    program: &Program,
    launch: &ProgramLaunch,
    presence: ProgramPresence,
    followed_for: Duration,
    to: &Version,
    why_not_on_version: Option<String>,
) -> Option<Action> {
    let name = program.name();
    match &launch.exit {
        Some(ProgramExit { failure: Some(failure), output, .. }) => {
            let last_line = output.trim().lines().last().unwrap_or("the program printed nothing");
            return Some(Action::faulty(Reason::CommandFailed, format!("{name}: {failure}: {last_line}")));
        }
        Some(ProgramExit { failure: None, .. }) => {
            return why_not_on_version.map(|reason| Action::working(format!("{name} has exited with 0, but {reason}")));
        }
        None => {}
    }
    let running = |message: String| Action::AwaitProgram(Wait::new(Reason::InProgress, message));
    let is_overdue = followed_for >= program.timeout + KILL_GRACE_PERIOD;
    Some(match presence {
        ProgramPresence::Supervised => running(format!("{name} is running")),
        ProgramPresence::Orphaned if !is_overdue => {
            let state = why_not_on_version.unwrap_or("is still running".into());
            running(format!("{name} was launched before a restart, and {state}"))
        }
        ProgramPresence::Unknown if !is_overdue => {
            running(format!("{name} was launched on another machine, and may run until its timeout"))
        }
        // The program may have stopped half-way, or may still be running, so no rollback is launched.
        ProgramPresence::Orphaned | ProgramPresence::Unknown | ProgramPresence::Absent => {
            let state = why_not_on_version.unwrap_or(format!("the cluster reports {to}"));
            let message = format!("the exit code of {name} is lost, and {state}; `fleetup retry` runs it again");
            Action::Report(TargetState::ChangedExternally(Wait::new(Reason::OutcomeUnknown, message)))
        }
    })
}
