//! The Validator: whether. It runs preflight, and remembers for how long each Lease has stood unchanged.

use actix::{Actor, ActorFutureExt, Context, Handler, Message, ResponseActFuture, WrapFuture};

use crate::preflight::{self, Brief, Inspection, Leases};

#[derive(Default)]
pub struct Validator {
    leases: Leases,
}

#[derive(Message)]
#[rtype("Inspection")]
pub struct Inspect(pub Brief);

fn sightings(leases: &Leases) -> Leases {
    leases.iter().filter(|(_, lease)| lease.is_foreign()).map(|(id, lease)| (id.clone(), lease.sighting())).collect()
}

impl Actor for Validator {
    type Context = Context<Self>;
}

impl Handler<Inspect> for Validator {
    type Result = ResponseActFuture<Self, Inspection>;

    fn handle(&mut self, Inspect(brief): Inspect, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("validator");
        Box::pin(preflight::inspect(brief, sightings(&self.leases)).into_actor(self).map(|inspection, this, _| {
            this.leases = sightings(&inspection.leases);
            inspection
        }))
    }
}
