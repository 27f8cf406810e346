//! The recipes in config/recipes, each against a stand-in for its operator.

mod argo_cd;
mod cloudnative_pg;
mod flux;
mod strimzi;

use fleetup::sim::{
    kinds::ResourceKind,
    remote::{JsonApi, Reconcile},
};
use serde_json::{Value, json};

use crate::{
    conformance::operators::recipe,
    support::{
        lab::{TestEnv, rollout},
        member::{Backend, Member},
    },
};

/// The object `cart` as its operator has settled it, and a rollout to `version` by the recipe in `file`.
async fn by_recipe<O: Reconcile + Send + Sync + 'static>(
    file: &str,
    (kind, object): (&'static ResourceKind, Value),
    operator: impl FnOnce(&Member) -> O,
    version: &str,
) -> (Member, JsonApi, TestEnv) {
    let member = Member::empty(Backend::Operators, "one").await;
    let (remote, operator) = (member.remote(kind), operator(&member));
    remote.create("cart", object).await.unwrap();
    while operator.reconcile(&Default::default()).await.unwrap() {}
    member.spawn_reconciler(operator, &[kind]);
    let mut rollout = rollout(version, json!({}));
    rollout["driver"] = recipe(file);
    let lab = TestEnv::new(&[&member], rollout);
    (member, remote, lab)
}
