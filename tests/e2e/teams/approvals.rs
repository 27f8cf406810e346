//! Approvals by several people.

use serde_json::json;

use super::{Credential, SharedFleet, token};
use crate::support::assert_contains_all;

#[tokio::test]
async fn two_different_people_of_the_group_approve_one_version_of_one_run() {
    let fleet = SharedFleet::new(json!({"count": 2, "groups": ["sre"]})).await;
    let daemon = fleet.start().await;
    let machine = Credential::Bearer(fleet.issuer.token(&json!({"repository_id": "7", "groups": ["sre"]})));
    for outsider in [token("admin"), machine, fleet.sign_in("cy", &["shop"]).await] {
        let (status, body) = fleet.approve(&outsider, "shop-cart").await;
        assert!(status == 403 && body.contains("2 signed-in people in the group sre"), "{body}");
    }
    for _ in 0..2 {
        let (_, body) = fleet.approve(&fleet.sign_in("ana", &["shop", "sre"]).await, "shop-cart").await;
        assert_contains_all(body, &["1 more signed-in person in the group sre; approved by user ana"]);
    }
    daemon.kill().await;
    let refused = fleet.env.run(&["approve", "shop-cart", "--wave", "prod"]).await;
    assert!(refused.code == 1 && refused.stderr.contains("signed-in people"), "{}", refused.stderr);
    assert_contains_all(fleet.env.run_ok("status").await, &["Needs a person", "Approvals of wave prod: by user ana"]);

    fleet.env.patch_rollout(json!({"version": "1.2.0"}));
    let _daemon = fleet.start().await;
    fleet.wait_for_status(|status| status.contains("1.2.0")).await;
    let (_, body) = fleet.approve(&fleet.sign_in("bo", &["shop", "sre"]).await, "shop-cart").await;
    assert_contains_all(body, &["for 1.2.0", "1 more"]);
    fleet.members[0].assert_untouched().await;
    let (_, body) = fleet.approve(&fleet.sign_in("ana", &["shop", "sre"]).await, "shop-cart").await;
    assert_contains_all(body, &["is approved for 1.2.0"]);
    fleet.wait_for_status(|status| status.contains(r#""phase":"Upgraded""#)).await;
}

#[tokio::test]
async fn a_stricter_rule_voids_a_tokens_approval_and_a_lost_group_is_a_removed_guard() {
    let fleet = SharedFleet::new(json!(true)).await;
    fleet.env.patch_rollout(json!({"paused": true}));
    let _daemon = fleet.start().await;
    assert_eq!(fleet.approve(&token("admin"), "shop-cart").await.0, 200);

    let waves = |approval| json!({"paused": false, "waves": [{"name": "prod", "approval": approval}]});
    fleet.env.patch_rollout(waves(json!({"count": 1, "groups": ["sre"]})));
    fleet.wait_for_status(|status| status.contains("from 1 signed-in person in the group sre")).await;
    fleet.env.patch_rollout(waves(json!({"count": 1})));
    fleet.wait_for_status(|status| status.contains("GuardRemoved") && status.contains("groups/prod")).await;
    fleet.members[0].assert_untouched().await;
}
