//! Live progress on stderr: bars on a terminal, and a plain line for each event elsewhere.

use std::collections::HashMap;

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message, Recipient};
use indicatif::{ProgressBar, ProgressStyle};

use super::{
    output::{self, PROGRESS_BARS},
    render,
};
use crate::{
    domain::{
        events::{
            change::{Change, Event},
            state::State,
        },
        types::{
            names::{RolloutName, UpgradeId},
            wait::one_line,
        },
        upgrade::Upgrade,
    },
    store::writer::Committed,
};

/// More bars would scroll the rollouts' own bars off the screen.
const MAX_UPGRADE_BARS: usize = 12;

/// Shows the daemon's progress from the commits that it receives.
pub struct ProgressDisplay(Addr<ProgressActor>);

impl ProgressDisplay {
    pub fn start() -> Self {
        Self(ProgressActor::default().start())
    }

    /// The address to subscribe to the store's commits.
    pub fn subscriber(&self) -> Recipient<Committed> {
        self.0.clone().recipient()
    }

    /// Prints the events that are still queued, and removes the bars.
    pub async fn finish(self) {
        self.0.send(Finish).await.ok();
    }
}

#[derive(Default)]
struct ProgressActor {
    state: State,
    rollouts: HashMap<RolloutName, ProgressBar>,
    upgrades: HashMap<UpgradeId, ProgressBar>,
}

#[derive(Message)]
#[rtype("()")]
struct Finish;

fn new_bar(prefix: String) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:24!} {bar:20.green/dim} {pos:>3}/{len:3} {wide_msg}");
    ProgressBar::new(0).with_prefix(prefix).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

fn update_bar(bar: &ProgressBar, done: u64, total: u64, message: &str) {
    bar.set_length(total);
    bar.set_position(done);
    bar.set_message(one_line(message));
}

/// Whether the event adds something to what the bars and the run's own events already show.
fn is_worth_printing(event: &Event) -> bool {
    let routine_reasons =
        ["InProgress", "Stabilizing", "WaitingForSlot", "WaitingForWave", "ClusterBusy", "CheckRunning", "Available"];
    let is_shown_on_bar = ["Write", "Reachable", "Progressing", "Upgrading"].contains(&event.kind.as_str());
    let repeats_run_event = event.cluster.is_some()
        && ["WaitingForApproval", "Halted", "Paused", "GuardRemoved", "UpgradedUnhealthy"]
            .contains(&event.reason.as_str());
    !routine_reasons.contains(&event.reason.as_str()) && !is_shown_on_bar && !repeats_run_event
}

impl ProgressActor {
    fn draw(&mut self) {
        for run in self.state.runs.values().filter(|run| run.listed) {
            let shown_upgrades = || self.state.upgrades_of(&run.rollout).filter(|upgrade| upgrade.is_shown());
            let ended =
                shown_upgrades().filter(|upgrade| !upgrade.is_waiting() && upgrade.in_flight().is_none()).count();
            let bar = self
                .rollouts
                .entry(run.rollout.clone())
                .or_insert_with(|| PROGRESS_BARS.add(new_bar(run.rollout.to_string())));
            let wait = run.wait().map(|wait| format!(": {}", wait.message)).unwrap_or_default();
            let message = format!("{} to {}{wait}", run.phase(), run.version);
            update_bar(bar, ended as u64, shown_upgrades().count() as u64, &message);
        }
        let progress_in_flight = |upgrade: &Upgrade| upgrade.in_flight().map(|attempt| attempt.progress);
        // A bar that is dropped unfinished clears itself.
        self.upgrades
            .retain(|id, _| self.state.upgrades.get(id).is_some_and(|upgrade| progress_in_flight(upgrade).is_some()));
        for (id, upgrade) in &self.state.upgrades {
            let Some(progress) = progress_in_flight(upgrade) else { continue };
            let Some(parent) = self.rollouts.get(&id.rollout) else { continue };
            if self.upgrades.len() < MAX_UPGRADE_BARS || self.upgrades.contains_key(id) {
                let add = || PROGRESS_BARS.insert_after(parent, new_bar(format!("  {}", id.cluster)));
                let detail = upgrade.waits().last().map(|wait| wait.message.as_str()).unwrap_or_default();
                let bar = self.upgrades.entry(id.clone()).or_insert_with(add);
                update_bar(bar, progress.done.into(), progress.total.into(), &format!("{}: {detail}", upgrade.phase()));
            }
        }
    }
}

impl Actor for ProgressActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if !PROGRESS_BARS.is_hidden() {
            ctx.run_interval(std::time::Duration::from_millis(100), |this, _| this.draw());
        }
    }
}

impl Handler<Committed> for ProgressActor {
    type Result = ();

    fn handle(&mut self, Committed(changes): Committed, _: &mut Context<Self>) {
        for change in changes.iter() {
            match change {
                Change::Event(event) if PROGRESS_BARS.is_hidden() || is_worth_printing(event) => {
                    output::note(render::event(event))
                }
                other => self.state.apply(other),
            }
        }
    }
}

impl Handler<Finish> for ProgressActor {
    type Result = ();

    fn handle(&mut self, _: Finish, ctx: &mut Context<Self>) {
        for bar in self.rollouts.values().chain(self.upgrades.values()) {
            bar.finish_and_clear();
        }
        ctx.stop();
    }
}
