use serde_json::json;

use crate::support::{
    crds::{TIGERA_INSTALLATION, TIGERA_STATUS},
    lab::{TestEnv, rollout},
    member::{Backend, Member},
};

#[tokio::test]
async fn available_alone_is_no_gate_and_what_is_missing_or_behind_is_unknown() {
    let member = Member::running(Backend::Dedicated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [{"tigera": {}}]})));
    let says = async |expected: &str| {
        let verdict = lab.plan_blockers().await;
        assert!(verdict.starts_with(expected) && verdict.is_empty() == expected.is_empty(), "{expected}: {verdict}");
    };
    says("CheckUnknown").await;
    member.remote(TIGERA_STATUS).create("calico", json!({"spec": {}})).await.unwrap();
    says("CheckUnknown").await;
    for (holding, expected) in [("Degraded", "Unhealthy"), ("Progressing", "Unhealthy"), ("Other", "")] {
        let condition = |kind| json!({"type": kind, "status": "True", "lastTransitionTime": "2027-01-01T00:00:00Z", "observedGeneration": 1});
        member
            .remote(TIGERA_STATUS)
            .patch_status("calico", json!({"conditions": [condition("Available"), condition(holding)]}))
            .await
            .unwrap();
        says(expected).await;
    }
    member.remote(TIGERA_INSTALLATION).create("default", json!({"spec": {}})).await.unwrap();
    says("").await;
    member.remote(TIGERA_INSTALLATION).patch("default", json!({"spec": {"variant": "Calico"}})).await.unwrap();
    says("StaleStatus").await;
    lab.patch_rollout(json!({"checks": [{"tigera": {"components": ["apiserver"]}}]}));
    says("CheckUnknown: check tigera: there is no TigeraStatus apiserver; there are: calico").await;
}
