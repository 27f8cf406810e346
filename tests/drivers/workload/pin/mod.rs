//! `pin: true`, with a real registry.

mod registries;
mod runs;
mod targets;

use fleetup::sim::{
    remote::{items, text},
    workload,
};
use serde_json::{Value, json};

use crate::support::{
    member::{Backend, Member, STATEFUL_SET_PATH},
    test_env::rollout,
};

const CART: &str = "shop/cart";

/// A simulated cluster whose StatefulSet `cart` runs 1.0.0 from this registry, without a digest.
async fn member_on(name: &str, host: &str) -> Member {
    let member = Member::empty(Backend::Simulated, name).await;
    member.deploy(workload::stateful_set("cart", &format!("{host}/{CART}:1.0.0"), 2)).await;
    member
}

async fn image_in(member: &Member) -> String {
    text(&member.get(STATEFUL_SET_PATH).await["spec"]["template"]["spec"]["containers"][0]["image"]).to_owned()
}

fn pinned_rollout(version: &str, extra: Value) -> Value {
    let mut rollout = rollout(version, extra);
    rollout["driver"]["statefulSet"]["pin"] = json!(true);
    rollout
}

fn pinned_images(status: &Value) -> Vec<&str> {
    items(&status["rollouts"][0]["pinnedImages"]).map(text).collect()
}
