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

use crate::support::{
    member::{Backend, Member},
    targets::operator::recipe,
    test_env::{TestEnv, rollout},
};

/// Creates the object `cart`, lets its operator reconcile it, and writes a rollout to `version` from the recipe in
/// `file`.
async fn env_from_recipe<O: Reconcile + Send + Sync + 'static>(
    file: &str,
    (kind, object): (&'static ResourceKind, Value),
    operator: impl FnOnce(&Member) -> O,
    version: &str,
) -> (Member, JsonApi, TestEnv) {
    let member = Member::empty(Backend::Operators, "one").await;
    let remote = member.remote(kind);
    let operator = operator(&member);
    remote.create("cart", object).await.unwrap();
    while operator.reconcile(&Default::default()).await.unwrap() {}
    member.spawn_reconciler(operator, &[kind]);
    let mut rollout = rollout(version, json!({}));
    rollout["driver"] = recipe(file);
    let env = TestEnv::new(&[&member], rollout);
    (member, remote, env)
}
