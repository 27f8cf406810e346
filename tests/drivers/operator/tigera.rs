//! The check `tigera`.

use serde_json::json;

use crate::support::{
    crds::{TIGERA_INSTALLATION, TIGERA_STATUS},
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
};

#[tokio::test]
async fn the_available_condition_alone_does_not_pass_and_a_missing_or_stale_status_is_unknown() {
    let member = Member::running(Backend::Dedicated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [{"tigera": {}}]})));
    let assert_blocker = async |expected: &str| {
        let blockers = env.plan_blockers().await;
        assert!(blockers.starts_with(expected) && blockers.is_empty() == expected.is_empty(), "{expected}: {blockers}");
    };
    assert_blocker("CheckUnknown").await;
    member.remote(TIGERA_STATUS).create("calico", json!({"spec": {}})).await.unwrap();
    assert_blocker("CheckUnknown").await;
    for (true_condition, expected) in [("Degraded", "Unhealthy"), ("Progressing", "Unhealthy"), ("Other", "")] {
        let condition = |kind| json!({"type": kind, "status": "True", "lastTransitionTime": "2027-01-01T00:00:00Z", "observedGeneration": 1});
        member
            .remote(TIGERA_STATUS)
            .patch_status("calico", json!({"conditions": [condition("Available"), condition(true_condition)]}))
            .await
            .unwrap();
        assert_blocker(expected).await;
    }
    member.remote(TIGERA_INSTALLATION).create("default", json!({"spec": {}})).await.unwrap();
    assert_blocker("").await;
    member.remote(TIGERA_INSTALLATION).patch("default", json!({"spec": {"variant": "Calico"}})).await.unwrap();
    assert_blocker("StaleStatus").await;
    env.patch_rollout(json!({"checks": [{"tigera": {"components": ["apiserver"]}}]}));
    assert_blocker("CheckUnknown: check tigera: there is no TigeraStatus apiserver; there are: calico").await;
}
