//! Live progress on stderr: bars on a terminal, and a plain line for each event elsewhere.

use std::collections::HashMap;

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message, Recipient};
use indicatif::{ProgressBar, ProgressStyle};

use super::{
    output::{self, BARS},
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

/// More would scroll the rollouts' own bars off the screen.
const MAX_UPGRADE_BARS: usize = 12;

pub struct ProgressDisplay(Addr<Display>);

impl ProgressDisplay {
    pub fn start() -> Self {
        Self(Display::default().start())
    }

    pub fn audience(&self) -> Recipient<Committed> {
        self.0.clone().recipient()
    }

    /// Shows what is still queued, and takes the bars away.
    pub async fn finish(self) {
        self.0.send(Finish).await.ok();
    }
}

#[derive(Default)]
struct Display {
    state: State,
    rollouts: HashMap<RolloutName, ProgressBar>,
    upgrades: HashMap<UpgradeId, ProgressBar>,
}

#[derive(Message)]
#[rtype("()")]
struct Finish;

fn bar(prefix: String) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:24!} {bar:20.green/dim} {pos:>3}/{len:3} {wide_msg}");
    ProgressBar::new(0).with_prefix(prefix).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

fn show(bar: &ProgressBar, done: u64, total: u64, message: &str) {
    bar.set_length(total);
    bar.set_position(done);
    bar.set_message(one_line(message));
}

/// What the bars do not already say.
fn is_news(event: &Event) -> bool {
    let routine =
        ["InProgress", "Stabilizing", "WaitingForSlot", "WaitingForWave", "ClusterBusy", "CheckRunning", "Available"];
    let on_a_bar = ["Write", "Reachable", "Progressing"].contains(&event.kind.as_str()) || event.kind == "Upgrading";
    let is_the_runs = event.cluster.is_some()
        && ["WaitingForApproval", "Halted", "Paused", "GuardRemoved", "UpgradedUnhealthy"]
            .contains(&event.reason.as_str());
    !routine.contains(&event.reason.as_str()) && !on_a_bar && !is_the_runs
}

impl Display {
    fn draw(&mut self) {
        for run in self.state.runs.values().filter(|run| run.listed) {
            let all = || self.state.upgrades_of(&run.rollout).filter(|upgrade| upgrade.is_shown());
            let ended = all().filter(|upgrade| !upgrade.is_waiting() && upgrade.in_flight().is_none()).count();
            let bar =
                self.rollouts.entry(run.rollout.clone()).or_insert_with(|| BARS.add(bar(run.rollout.to_string())));
            show(
                bar,
                ended as u64,
                all().count() as u64,
                &format!(
                    "{} to {}{}",
                    run.phase(),
                    run.version,
                    run.wait().map(|wait| format!(": {}", wait.message)).unwrap_or_default()
                ),
            );
        }
        let flying = |upgrade: &Upgrade| upgrade.in_flight().map(|attempt| attempt.progress);
        // A bar that is dropped unfinished clears itself.
        self.upgrades.retain(|id, _| self.state.upgrades.get(id).is_some_and(|upgrade| flying(upgrade).is_some()));
        for (id, upgrade) in &self.state.upgrades {
            let (Some(progress), Some(parent)) = (flying(upgrade), self.rollouts.get(&id.rollout)) else { continue };
            if self.upgrades.len() < MAX_UPGRADE_BARS || self.upgrades.contains_key(id) {
                let add = || BARS.insert_after(parent, bar(format!("  {}", id.cluster)));
                let detail = upgrade.waits().last().map(|wait| wait.message.as_str()).unwrap_or_default();
                let bar = self.upgrades.entry(id.clone()).or_insert_with(add);
                show(bar, progress.done.into(), progress.total.into(), &format!("{}: {detail}", upgrade.phase()));
            }
        }
    }
}

impl Actor for Display {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if !BARS.is_hidden() {
            ctx.run_interval(std::time::Duration::from_millis(100), |this, _| this.draw());
        }
    }
}

impl Handler<Committed> for Display {
    type Result = ();

    fn handle(&mut self, Committed(changes): Committed, _: &mut Context<Self>) {
        for change in changes.iter() {
            match change {
                Change::Event(event) if BARS.is_hidden() || is_news(event) => output::note(render::event(event)),
                other => self.state.apply(other),
            }
        }
    }
}

impl Handler<Finish> for Display {
    type Result = ();

    fn handle(&mut self, _: Finish, ctx: &mut Context<Self>) {
        self.rollouts.values().chain(self.upgrades.values()).for_each(ProgressBar::finish_and_clear);
        ctx.stop();
    }
}
