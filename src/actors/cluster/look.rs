//! One look at a cluster: probe it, have it inspected, ask the time, and act on what that shows.

use std::{collections::HashMap, sync::Arc, time::Duration};

use actix::{ActorContext, ActorFutureExt, AsyncContext, Context, MailboxError, WrapFuture};
use jiff::Timestamp;

use super::Cluster;
use crate::{
    actors::{
        admission::{Admit, Verdict},
        orders::{Orders, Task},
        scheduler::{Clearance, Consider, Start},
        supervisor::Looked,
        upgrader::Follow,
        validator::{Inspect, Inspection},
    },
    domain::{
        change::{Change, upgrade_changes},
        names::UpgradeId,
        settle::{Finding, Next, Situation, settle},
        upgrade::{Phase, Upgrade},
        wait::{Reason, Wait},
    },
    k8s::{connection::Connection, error::ApiError},
};

struct Sight {
    connection: Connection,
    /// The server's version.
    probe: Result<String, Wait>,
    inspection: Inspection,
    clearances: HashMap<UpgradeId, Clearance>,
}

impl Cluster {
    pub(super) fn cancel_look(&mut self, ctx: &mut Context<Self>) {
        for pending in [self.looking.take(), self.next_look.take()].into_iter().flatten() {
            ctx.cancel_future(pending);
        }
        self.look_again = false;
    }

    /// What a look under way would find is out of date.
    pub(super) fn look_afresh(&mut self, ctx: &mut Context<Self>) {
        self.cancel_look(ctx);
        self.look(ctx);
    }

    pub(super) fn look_in(&mut self, pause: Duration, ctx: &mut Context<Self>) {
        if let Some(earlier) = self.next_look.replace(ctx.run_later(pause, Self::look)) {
            ctx.cancel_future(earlier);
        }
    }

    pub(super) fn look(&mut self, ctx: &mut Context<Self>) {
        let Some(orders) = self.orders.clone() else { return };
        if self.looking.is_some() {
            self.look_again = true;
            return;
        }
        let Some(cluster) = orders.cluster.clone() else { return self.report_look(orders, Vec::new(), ctx) };
        let kept = self.connection.clone().filter(|connection| *connection.endpoint() == cluster.endpoint);
        let mut connection =
            kept.unwrap_or_else(|| Connection::new(cluster.endpoint.clone(), self.services.metrics.clone()));
        let tasks = || orders.tasks.iter().filter_map(|task| Some((task, self.docket.get(&task.entry.id)?)));
        let upgrades = tasks().map(|(task, upgrade)| (task.rollout.clone(), upgrade.clone())).collect();
        let may_start = |upgrade: &Upgrade| upgrade.attempt.is_none() && !upgrade.is_proven();
        let waiting = tasks().filter(|(_, upgrade)| may_start(upgrade)).map(|(task, _)| task.clone()).collect();
        let (validator, scheduler) = (self.validator.link.clone(), self.scheduler.link.clone());

        let sight = async move {
            let probe = async {
                let client = connection.client().await?;
                Ok::<_, ApiError>((client.server_version().await?, client))
            };
            let probe = probe.await.map_err(|error| error.wait());
            let client = probe.clone().map(|(_, client)| client);
            let inspection = validator.ask(Inspect { cluster, client, upgrades }).await?;
            let clearances = scheduler.ask(Consider(waiting)).await??;
            Ok::<_, MailboxError>(Sight {
                connection,
                probe: probe.map(|(version, _)| version),
                inspection,
                clearances,
            })
        };
        self.looking = Some(ctx.spawn(sight.into_actor(self).map(|sight, this, ctx| {
            this.looking = None;
            let seen = sight.map(|sight| this.conclude(orders, sight, ctx));
            let pause = this.pause_after_look(seen.is_ok());
            this.look_in(pause, ctx);
        })));
    }

    fn pause_after_look(&mut self, seen: bool) -> Duration {
        let tasks = self.orders.iter().flat_map(|orders| &orders.tasks);
        let mut upgrades = tasks.filter_map(|task| self.docket.get(&task.entry.id));
        let blocked = upgrades.any(|it| it.is_waiting() && it.waits.iter().any(|wait| wait.reason.ends_unannounced()));
        if std::mem::take(&mut self.look_again) {
            Duration::ZERO
        } else if !seen || blocked || self.docket.cluster().reachable != Some(true) {
            self.retry.next(fastrand::f64())
        } else {
            self.services.probe_interval.mul_f64(1.0 - fastrand::f64() / 5.0)
        }
    }

    fn conclude(&mut self, orders: Arc<Orders>, sight: Sight, ctx: &mut Context<Self>) {
        let Sight { connection, probe, mut inspection, mut clearances } = sight;
        let now = Timestamp::now();
        self.connection = Some(connection);
        self.components = inspection.components;
        if self.docket.cluster().reachable != Some(probe.is_ok()) {
            self.retry.reset();
        }
        let mut changes = self.docket.edit_cluster(now, |state| {
            state.reachable = Some(probe.is_ok());
            match probe {
                Ok(version) => (state.kubernetes_version, state.message) = (Some(version), String::new()),
                Err(wait) => state.message = wait.message,
            }
        });

        let mut tasks: Vec<_> = orders.tasks.iter().collect();
        tasks.sort_by_key(|task| Some(&task.entry.id) == self.last_followed.as_ref());
        let mut busy_with = self.docket.in_flight().map(|upgrade| upgrade.id.clone());
        let mut chosen = None;
        for task in tasks {
            let id = &task.entry.id;
            let Some(finding) = inspection.findings.get(id) else { continue };
            let clearance = clearances.remove(id).unwrap_or_default();
            let next = self.decide(task, finding, clearance, busy_with.as_ref(), &mut changes);
            if next != Next::Rest {
                busy_with = Some(id.clone());
                self.lease = inspection.leases.remove(id);
                chosen = Some((task.clone(), next));
            }
        }
        changes.extend(self.update_health(now));
        match chosen {
            Some((task, Next::Start(upgrade))) => {
                self.services.save_later(changes, ctx);
                self.start(orders, task, *upgrade, ctx);
            }
            Some((task, Next::Follow(upgrade))) => {
                changes.extend(self.docket.edit(&task.entry.id, now, |stored| *stored = *upgrade));
                self.follow(task.entry.id);
                self.report_look(orders, changes, ctx);
            }
            Some((_, Next::Rest)) | None => self.report_look(orders, changes, ctx),
        }
    }

    fn decide(
        &mut self,
        task: &Task,
        finding: &Finding,
        Clearance { timing, mut gates }: Clearance,
        busy_with: Option<&UpgradeId>,
        changes: &mut Vec<Change>,
    ) -> Next {
        let busy = busy_with.map(|other| {
            Wait::new(
                Reason::ClusterBusy,
                format!("rollout {} is moving {} in this cluster", other.rollout, other.target),
            )
        });
        // Ahead of the other gates, so that it is not called for a slot that it cannot use.
        gates.splice(..0, busy.clone());
        let (rules, store, now) = (&*task.rollout.rules, self.services.journal.id(), Timestamp::now());
        let situation = Situation { rules, finding, timing: &timing, gates: &gates, store, now };
        let mut next = Next::Rest;
        changes.extend(self.docket.edit(&task.entry.id, now, |upgrade| {
            let settled = settle(upgrade, situation, || uuid::Uuid::new_v4().to_string().as_str().into());
            match busy {
                None => next = settled,
                Some(busy) if settled != Next::Rest && upgrade.is_waiting() => upgrade.enter(Phase::Pending, [busy]),
                Some(_) => {}
            }
        }));
        next
    }

    /// No other message is taken until Admission has answered, so the upgrade cannot change meanwhile.
    fn start(&mut self, orders: Arc<Orders>, task: Task, mut upgrade: Upgrade, ctx: &mut Context<Self>) {
        let Some(before) = self.docket.get(&upgrade.id) else { return };
        let changes = upgrade_changes(before, &mut upgrade, Timestamp::now());
        let upgrade = Arc::new(upgrade);
        let verdict = self.scheduler.link.ask(Start(task, Admit { upgrade: upgrade.clone(), changes }));
        ctx.wait(verdict.into_actor(self).map(|verdict, this, ctx| match verdict.flatten() {
            Ok(Verdict::Admitted) => {
                this.follow(upgrade.id.clone());
                this.docket.accept(upgrade);
                this.report_look(orders, Vec::new(), ctx);
            }
            Ok(Verdict::Refused) => this.look_afresh(ctx),
            Ok(Verdict::Unknown) | Err(_) => ctx.stop(),
        }));
    }

    fn follow(&mut self, id: UpgradeId) {
        self.last_followed = Some(id);
        self.upgrader.link.tell(Follow);
    }

    /// Tells the Supervisor, once all that the look found is stored.
    fn report_look(&mut self, orders: Arc<Orders>, changes: Vec<Change>, ctx: &mut Context<Self>) {
        ctx.spawn(self.services.save(changes).map(|saved, this: &mut Self, _| {
            if saved.is_ok() {
                let (cluster, idle) = (this.docket.cluster().name.clone(), this.docket.in_flight().is_none());
                this.supervisor.do_send(Looked { cluster, orders, idle });
            }
        }));
    }
}
