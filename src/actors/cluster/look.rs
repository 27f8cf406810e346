//! One look at a cluster: probe it, have it inspected, ask the time, and act on what that shows.

use std::{sync::Arc, time::Duration};

use actix::{ActorContext, ActorFutureExt, AsyncContext, Context, MailboxError, WrapFuture};
use jiff::Timestamp;

use super::Cluster;
use crate::{
    actors::{
        admission::{Admit, Verdict},
        orders::Orders,
        scheduler::{Consider, Start},
        supervisor::Looked,
        upgrader::Follow,
        validator::Inspect,
    },
    domain::{
        change::{Change, upgrade_changes},
        docket::{Case, Clearance},
        finding::Inquiry,
        ledger::Soak,
        names::UpgradeId,
        run::Course,
        settle::Next,
        upgrade::Upgrade,
        wait::{Reason, Wait},
    },
    k8s::{connection::Connection, lease::TargetLease, reader::Reader},
    preflight::{Brief, Inspection},
    turnstile::{Lane, Ticket},
};

/// Between two that read everything.
const ROUTINE_LOOKS: u8 = 9;
const LOCKED_POLL: Duration = Duration::from_secs(5);

/// A connection is kept for a look that is due sooner than this.
const SOON: Duration = Duration::from_secs(15);

/// What the Upgrader gets of the look that began an attempt.
type Handover = (Option<Connection>, Option<TargetLease>, Option<Reader>);

struct Sight {
    connection: Connection,
    /// The server's version.
    probe: Result<String, Wait>,
    inspection: Inspection,
    /// One for each entry.
    clearances: Vec<Clearance>,
}

impl Cluster {
    pub(super) fn cancel_look(&mut self, ctx: &mut Context<Self>) {
        for pending in [self.queued.take().map(|(handle, _)| handle), self.looking.take(), self.next_look.take()]
            .into_iter()
            .flatten()
        {
            ctx.cancel_future(pending);
        }
        self.look_again = None;
        self.epoch += 1;
    }

    /// What a look under way would find is out of date.
    pub(super) fn look_afresh(&mut self, lane: Lane, ctx: &mut Context<Self>) {
        self.cancel_look(ctx);
        self.look(lane, ctx);
    }

    pub(super) fn look_in(&mut self, pause: Duration, ctx: &mut Context<Self>) {
        let is_soon = pause < SOON || self.docket.in_flight().next().is_some();
        let place = self.kept.take().or_else(|| self.services.kept_connections.clone().try_acquire_owned().ok());
        self.kept = place.filter(|_| is_soon);
        if self.kept.is_none() {
            self.connection.iter_mut().for_each(Connection::rest);
        }
        if let Some(earlier) = self.next_look.replace(ctx.run_later(pause, |this, ctx| this.look(Lane::Usual, ctx))) {
            ctx.cancel_future(earlier);
        }
    }

    pub(super) fn look(&mut self, lane: Lane, ctx: &mut Context<Self>) {
        if self.looking.is_some() {
            self.look_again = self.look_again.filter(|asked| *asked == Lane::Urgent).or(Some(lane));
            return;
        }
        let is_suspect = lane == Lane::Usual && self.docket.cluster().reachable == Some(false);
        let lane = if is_suspect { Lane::Suspect } else { lane };
        if self.queued.is_some_and(|(_, queued)| queued == Lane::Urgent || lane != Lane::Urgent) {
            return;
        }
        self.cancel_look(ctx);
        let epoch = self.epoch;
        let queued = self.services.looks.enter(lane).into_actor(self).map(move |ticket, this, ctx| {
            if this.epoch == epoch {
                this.queued = None;
                this.take_look(ticket, lane, ctx);
            }
        });
        self.queued = Some((ctx.spawn(queued), lane));
        if self.kept.is_none() && lane != Lane::Urgent {
            self.connection.iter_mut().for_each(Connection::rest);
        }
    }

    fn take_look(&mut self, ticket: Ticket, lane: Lane, ctx: &mut Context<Self>) {
        let Some(orders) = self.orders.clone() else { return };
        let Some(cluster) = orders.cluster.clone() else { return self.report_look(orders, Vec::new(), ctx) };
        let upgrades = self.entries.iter().map(|entry| self.docket.get(&entry.id).cloned());
        let Some(upgrades) = upgrades.collect::<Option<Vec<_>>>() else { return };
        let kept = self.connection.clone().filter(|connection| *connection.endpoint() == cluster.endpoint);
        // An Upgrader that has the cluster in sight renews its Lease, which is as good as a probe.
        let in_sight = |it: &Arc<Upgrade>| {
            it.in_flight().is_some() && it.waits.iter().all(|wait| wait.reason != Reason::Unreachable)
        };
        let state = self.docket.cluster();
        // So are the reads of a look that comes before a start, where the server's version does not matter.
        let is_called = lane == Lane::Urgent
            && upgrades.iter().any(|it| it.is_ready())
            && self.entries.iter().all(|entry| !entry.rules.terms.nature.whole_cluster);
        let is_followed = kept.is_some()
            && state.reachable == Some(true)
            && (is_called || (!upgrades.is_empty() && upgrades.iter().all(in_sight)));
        let known = state.kubernetes_version.clone().filter(|_| is_followed);
        let mut connection =
            kept.unwrap_or_else(|| Connection::new(cluster.endpoint.clone(), self.services.metrics.clone()));
        let (validator, scheduler) = (self.validator.link.clone(), self.scheduler.link.clone());
        let (rollouts, entries) = (orders.rollouts.clone(), self.entries.clone());

        let routine_looks = std::mem::take(&mut self.routine_looks).checked_sub(1).filter(|_| lane == Lane::Usual);
        let occasion = self.take_occasion(ctx);
        let sight = async move {
            let (client, probe) = connection.probe(known).await;
            let is_routine = routine_looks.is_some();
            let brief = Brief { cluster, client, rollouts, upgrades: upgrades.clone(), is_routine, occasion };
            let inspection = validator.ask(Inspect(brief)).await?;
            let inquiry = |(entry, upgrade): (_, &Arc<Upgrade>)| {
                Inquiry::new(entry, upgrade, inspection.findings.get(&upgrade.id))
            };
            let clearances = scheduler.ask(Consider(entries.iter().zip(&upgrades).map(inquiry).collect())).await??;
            Ok::<_, MailboxError>(Sight { connection, probe, inspection, clearances })
        };
        let epoch = self.epoch;
        self.looking = Some(ctx.spawn(ticket.carry(Box::pin(sight)).into_actor(self).map(move |sight, this, ctx| {
            if this.epoch != epoch {
                return;
            }
            this.looking = None;
            // A soak needs to see the pods, and so does whatever follows a failed read.
            let is_calm = |sight: &Sight| {
                sight.clearances.iter().all(|it| it.answer.soak == Soak::Off)
                    && sight.inspection.findings.values().all(|it| it.survey.is_some() || it.is_unchanged)
            };
            this.routine_looks =
                if sight.as_ref().is_ok_and(is_calm) { routine_looks.unwrap_or(ROUTINE_LOOKS) } else { 0 };
            let seen = sight.map(|sight| this.conclude(orders, sight, ctx));
            match this.look_again.take() {
                Some(lane) => this.look(lane, ctx),
                None => {
                    let pause = this.pause_after_look(seen.is_ok());
                    this.look_in(pause, ctx);
                }
            }
        })));
    }

    fn pause_after_look(&mut self, seen: bool) -> Duration {
        let is_blocked = |it: &Arc<Upgrade>| {
            it.owed.is_some() || (it.is_waiting() && it.waits.iter().any(|wait| wait.reason.ends_unannounced()))
        };
        let blocked = self.entries.iter().filter_map(|entry| self.docket.get(&entry.id)).any(is_blocked);
        if !seen || blocked || self.docket.cluster().reachable != Some(true) {
            // A Lease is taken only after it has been seen to stand still.
            let mut waits = self.entries.iter().filter_map(|entry| self.docket.get(&entry.id)).flat_map(|it| &it.waits);
            let is_locked = waits.any(|wait| wait.reason == Reason::Locked);
            self.retry.next(fastrand::f64()).min(if is_locked { LOCKED_POLL } else { Duration::MAX })
        } else {
            self.probe_pause()
        }
    }

    pub(super) fn probe_pause(&self) -> Duration {
        self.services.probe_interval.mul_f64(0.95 + fastrand::f64() / 10.0)
    }

    fn conclude(&mut self, orders: Arc<Orders>, sight: Sight, ctx: &mut Context<Self>) {
        let Sight {
            connection,
            probe,
            inspection: Inspection { findings, mut leases, components, matches, reader, signal },
            clearances,
        } = sight;
        let now = Timestamp::now();
        (self.connection, self.components) = (Some(connection), components.into_iter().collect());
        self.has_stopped_run = clearances.iter().any(|it| it.answer.course != Course::Forward);
        if self.docket.cluster().reachable != Some(probe.is_ok()) {
            self.retry.reset();
        }
        let mut changes = self.docket.edit_cluster(now, |state| state.probed(probe));
        let before: Vec<_> = self.entries.iter().map(|entry| entry.id.clone()).collect();
        let is_gone = |id: &UpgradeId| {
            findings
                .get(id)
                .is_some_and(|it| it.survey.is_none() && it.blockers.iter().any(|wait| wait.reason == Reason::Invalid))
        };
        changes.extend(self.docket.rematch(&self.entries, matches, is_gone, now));
        changes.extend(self.enrol(now));
        let entries = self.entries.clone();
        if !entries.iter().map(|entry| &entry.id).eq(&before) {
            self.look_again.get_or_insert(Lane::Usual);
            return self.services.save_later(changes, ctx);
        }
        let cases = entries.iter().zip(clearances);
        let mut cases: Vec<_> =
            cases.map(|(entry, clearance)| Case { entry, finding: findings.get(&entry.id), clearance }).collect();
        cases.sort_by_key(|case| Some(&case.entry.id) == self.last_followed.as_ref());
        let new_id = || uuid::Uuid::new_v4().to_string().as_str().into();
        let (decided, next) = self.docket.decide(cases, self.services.journal.id(), now, new_id);
        changes.extend(decided);
        changes.extend(self.update_health(now));
        self.watch_results(signal, &findings, ctx);
        match next {
            Next::Start(upgrade) => {
                self.services.save_later(changes, ctx);
                let handover = (self.connection.clone(), leases.remove(&upgrade.id), reader);
                self.start(orders, handover, *upgrade, ctx);
            }
            Next::Follow(upgrade) => {
                let id = upgrade.id.clone();
                changes.extend(self.docket.edit(&id, now, |stored| *stored = *upgrade));
                self.follow((self.connection.clone(), leases.remove(&id), reader), id);
                self.report_look(orders, changes, ctx);
            }
            Next::Rest => self.report_look(orders, changes, ctx),
        }
    }

    /// No other message is taken until Admission has answered, so the upgrade cannot change meanwhile.
    fn start(&mut self, orders: Arc<Orders>, handover: Handover, mut upgrade: Upgrade, ctx: &mut Context<Self>) {
        let entry = self.entries.iter().find(|entry| entry.id == upgrade.id);
        let Some((entry, before)) = entry.zip(self.docket.get(&upgrade.id)) else { return };
        let changes = upgrade_changes(before, &mut upgrade, Timestamp::now());
        let upgrade = Arc::new(upgrade);
        let verdict = self.scheduler.link.ask(Start(entry.clone(), Admit { upgrade: upgrade.clone(), changes }));
        ctx.wait(verdict.into_actor(self).map(move |verdict, this, ctx| match verdict.flatten() {
            Ok(Verdict::Admitted) => {
                this.docket.accept(upgrade.clone());
                this.follow(handover, upgrade.id.clone());
                this.report_look(orders, Vec::new(), ctx);
            }
            Ok(Verdict::Refused) => this.look_afresh(Lane::Urgent, ctx),
            Ok(Verdict::Unknown) | Err(_) => ctx.stop(),
        }));
    }

    fn follow(&mut self, (connection, lease, reader): Handover, id: UpgradeId) {
        if let Some(upgrade) = self.docket.get(&id).cloned() {
            self.upgrader.link.tell(Follow { upgrade, connection, lease, reader });
        }
        self.last_followed = Some(id);
    }

    /// Tells the Supervisor, once all that the look found is stored.
    fn report_look(&mut self, orders: Arc<Orders>, changes: Vec<Change>, ctx: &mut Context<Self>) {
        ctx.spawn(self.services.save(changes).map(|saved, this: &mut Self, _| {
            if saved.is_ok() {
                let (cluster, idle) = (this.docket.cluster().name.clone(), this.docket.in_flight().next().is_none());
                this.supervisor.do_send(Looked { cluster, orders, idle });
            }
        }));
    }
}
