# promtool test rules config/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a failure fires until it is retried; a breached window is no such failure
    interval: 1m
    input_series:
      - series: 'fleetup_upgrade_phase{cluster="a", rollout="cart", target="db", phase="Failed", reason="PodFaulty"}'
        values: 1x5 stale
      - series: 'fleetup_upgrade_phase{cluster="b", rollout="cart", target="db", phase="Failed", reason="WindowBreached"}'
        values: 1x9
      - series: 'fleetup_upgrade_phase{cluster="c", rollout="cart", target="db", phase="Upgraded", reason=""}'
        values: 1x9
    alert_rule_test:
      - {eval_time: 1m, alertname: FleetupUpgradeFailed, exp_alerts: []}
      - eval_time: 3m
        alertname: FleetupUpgradeFailed
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a, rollout: cart, target: db, reason: PodFaulty}
            exp_annotations:
              summary: "cart failed on a: PodFaulty"
              description: "db was not rolled back, and is not retried automatically. Run `fleetup why a`."
              dashboard: "/d/fleetup-rollout?var-rollout=cart&var-cluster=a"
              runbook: "docs/runbook.md#fleetupupgradefailed"
      - {eval_time: 7m, alertname: FleetupUpgradeFailed, exp_alerts: []}

  - name: a lost exit code has its own alert, until it is retried
    interval: 1m
    input_series:
      - series: 'fleetup_upgrade_phase{cluster="a", rollout="cart", target="db", phase="Failed", reason="OutcomeUnknown"}'
        values: 1x5 stale
    alert_rule_test:
      - {eval_time: 1m, alertname: FleetupOutcomeUnknown, exp_alerts: []}
      - {eval_time: 3m, alertname: FleetupUpgradeFailed, exp_alerts: []}
      - eval_time: 3m
        alertname: FleetupOutcomeUnknown
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a, rollout: cart, target: db}
            exp_annotations:
              summary: "The outcome of cart on a is unknown"
              description: "The exit code of the upgrade program was lost, so db may be partly upgraded. Run `fleetup why a`."
              dashboard: "/d/fleetup-rollout?var-rollout=cart&var-cluster=a"
              runbook: "docs/runbook.md#fleetupoutcomeunknown"
      - {eval_time: 7m, alertname: FleetupOutcomeUnknown, exp_alerts: []}

  - name: a lasting incident fires in a completed run; a short or an excused one does not
    interval: 1m
    input_series:
      - series: 'fleetup_rollout_phase{rollout="cart", phase="Completed"}'
        values: 1x12
      - series: 'fleetup_upgrade_incident_start_timestamp_seconds{cluster="a", rollout="cart", target="db", excused="false"}'
        values: 30x8 stale
      - series: 'fleetup_upgrade_incident_start_timestamp_seconds{cluster="short", rollout="cart", target="db", excused="false"}'
        values: 30x2 stale
      - series: 'fleetup_upgrade_incident_start_timestamp_seconds{cluster="excused", rollout="cart", target="db", excused="true"}'
        values: 30x12
    alert_rule_test:
      - {eval_time: 4m, alertname: FleetupUpgradedTargetUnhealthy, exp_alerts: []}
      - eval_time: 6m
        alertname: FleetupUpgradedTargetUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a, rollout: cart, target: db}
            exp_annotations:
              summary: "cart is unhealthy on a after its upgrade"
              description: "db has been in an incident for 5 minutes. Run `fleetup why a`."
              dashboard: "/d/fleetup-rollout?var-rollout=cart&var-cluster=a"
              runbook: "docs/runbook.md#fleetupupgradedtargetunhealthy"
      - {eval_time: 10m, alertname: FleetupUpgradedTargetUnhealthy, exp_alerts: []}

  - name: only a rollback that fails fires
    interval: 1m
    input_series:
      - series: 'fleetup_upgrade_phase{cluster="a", rollout="cart", target="db", phase="RollbackFailed", reason="PodFaulty"}'
        values: 1x9
      - series: 'fleetup_upgrade_phase{cluster="b", rollout="cart", target="db", phase="RolledBack", reason="PodFaulty"}'
        values: 1x9
    alert_rule_test:
      - {eval_time: 0m, alertname: FleetupRollbackFailed, exp_alerts: []}
      - eval_time: 2m
        alertname: FleetupRollbackFailed
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a, rollout: cart, target: db}
            exp_annotations:
              summary: "cart could not be rolled back on a"
              description: "db may be down, and needs manual repair. Run `fleetup why a`."
              dashboard: "/d/fleetup-rollout?var-rollout=cart&var-cluster=a"
              runbook: "docs/runbook.md#fleetuprollbackfailed"

  - name: a failed target's rollback that waits fires; one in flight or one that a person asked for does not
    interval: 1m
    input_series:
      - series: 'fleetup_upgrade_phase{cluster="a", rollout="cart", target="db", phase="RollingBack", reason="SoakFailed"}'
        values: 1x20
      - series: 'fleetup_upgrade_start_timestamp_seconds{cluster="a", rollout="cart", target="db"}'
        values: _x18 0x2
      - series: 'fleetup_upgrade_phase{cluster="moving", rollout="cart", target="db", phase="RollingBack", reason="SoakFailed"}'
        values: 1x20
      - series: 'fleetup_upgrade_start_timestamp_seconds{cluster="moving", rollout="cart", target="db"}'
        values: 0x20
      - series: 'fleetup_upgrade_phase{cluster="asked", rollout="cart", target="db", phase="RollingBack", reason="Frozen"}'
        values: 1x20
    alert_rule_test:
      - {eval_time: 14m, alertname: FleetupRollbackWaiting, exp_alerts: []}
      - eval_time: 16m
        alertname: FleetupRollbackWaiting
        exp_alerts:
          - exp_labels: {severity: critical, rollout: cart}
            exp_annotations:
              summary: "1 failed target(s) of cart wait for their rollback"
              description: "The targets are still on the version that failed. Run `fleetup status`."
              dashboard: "/d/fleetup-rollout?var-rollout=cart"
              runbook: "docs/runbook.md#fleetuprollbackwaiting"
      - {eval_time: 19m, alertname: FleetupRollbackWaiting, exp_alerts: []}

  - name: a stall fires whatever its reasons, until it moves
    interval: 1m
    input_series:
      - {series: 'fleetup_upgrade_progress_ratio{cluster="a", rollout="cart", target="db"}', values: 0.5x79 0.6x10}
      - {series: 'fleetup_upgrade_start_timestamp_seconds{cluster="a", rollout="cart", target="db"}', values: 0x90}
      - series: 'fleetup_upgrade_phase{cluster="a", rollout="cart", target="db", phase="Upgrading", reason="DisruptionBudget"}'
        values: 1x65 stale
      - series: 'fleetup_upgrade_phase{cluster="a", rollout="cart", target="db", phase="Upgrading", reason="StaleStatus"}'
        values: _x66 1x24
    alert_rule_test:
      - {eval_time: 65m, alertname: FleetupUpgradeStalled, exp_alerts: []}
      - eval_time: 72m
        alertname: FleetupUpgradeStalled
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a, rollout: cart, target: db}
            exp_annotations:
              summary: "cart has made no progress on a for over an hour"
              description: "db is partly upgraded. Run `fleetup why a`."
              dashboard: "/d/fleetup-rollout?var-rollout=cart&var-cluster=a"
              runbook: "docs/runbook.md#fleetupupgradestalled"
      - {eval_time: 82m, alertname: FleetupUpgradeStalled, exp_alerts: []}

  - name: slow, young, lately paused and failed upgrades are not stalled
    interval: 1m
    input_series:
      - {series: 'fleetup_upgrade_progress_ratio{cluster="slow", rollout="cart", target="db"}', values: 0+0.01x90}
      - {series: 'fleetup_upgrade_start_timestamp_seconds{cluster="slow", rollout="cart", target="db"}', values: 0x90}
      - series: 'fleetup_upgrade_phase{cluster="slow", rollout="cart", target="db", phase="Upgrading", reason="InProgress"}'
        values: 1x90
      - {series: 'fleetup_upgrade_progress_ratio{cluster="young", rollout="cart", target="db"}', values: 0x90}
      - series: 'fleetup_upgrade_start_timestamp_seconds{cluster="young", rollout="cart", target="db"}'
        values: 1800x90
      - series: 'fleetup_upgrade_phase{cluster="young", rollout="cart", target="db", phase="Upgrading", reason="InProgress"}'
        values: 1x90
      - {series: 'fleetup_upgrade_progress_ratio{cluster="resumed", rollout="cart", target="db"}', values: 0.5x90}
      - series: 'fleetup_upgrade_start_timestamp_seconds{cluster="resumed", rollout="cart", target="db"}'
        values: 0x90
      - series: 'fleetup_upgrade_phase{cluster="resumed", rollout="cart", target="db", phase="Upgrading", reason="Paused"}'
        values: 1x60 stale
      - series: 'fleetup_upgrade_phase{cluster="resumed", rollout="cart", target="db", phase="Upgrading", reason="InProgress"}'
        values: _x61 1x29
      - {series: 'fleetup_upgrade_progress_ratio{cluster="failed", rollout="cart", target="db"}', values: 0.5x90}
      - series: 'fleetup_upgrade_start_timestamp_seconds{cluster="failed", rollout="cart", target="db"}'
        values: 0x90
      - series: 'fleetup_upgrade_phase{cluster="failed", rollout="cart", target="db", phase="Failed", reason="ProgressDeadlineExceeded"}'
        values: 1x90
    alert_rule_test:
      - {eval_time: 85m, alertname: FleetupUpgradeStalled, exp_alerts: []}

  - name: a stall is timed across a failover, and a step made during one is progress
    interval: 1m
    input_series:
      - {series: 'fleetup_upgrade_progress_ratio{instance="a", cluster="stuck", rollout="cart", target="db"}', values: 0.5x49 stale}
      - {series: 'fleetup_upgrade_progress_ratio{instance="b", cluster="stuck", rollout="cart", target="db"}', values: _x50 0.5x30}
      - {series: 'fleetup_upgrade_start_timestamp_seconds{instance="b", cluster="stuck", rollout="cart", target="db"}', values: _x50 0x30}
      - {series: 'fleetup_upgrade_phase{instance="b", cluster="stuck", rollout="cart", target="db", phase="Upgrading"}', values: _x50 1x30}
      - {series: 'fleetup_upgrade_progress_ratio{instance="a", cluster="moved", rollout="cart", target="db"}', values: 0.5x49 stale}
      - {series: 'fleetup_upgrade_progress_ratio{instance="b", cluster="moved", rollout="cart", target="db"}', values: _x50 0.6x30}
      - {series: 'fleetup_upgrade_start_timestamp_seconds{instance="b", cluster="moved", rollout="cart", target="db"}', values: _x50 0x30}
      - {series: 'fleetup_upgrade_phase{instance="b", cluster="moved", rollout="cart", target="db", phase="Upgrading"}', values: _x50 1x30}
    alert_rule_test:
      - eval_time: 72m
        alertname: FleetupUpgradeStalled
        exp_alerts:
          - exp_labels: {severity: critical, cluster: stuck, rollout: cart, target: db}
            exp_annotations:
              summary: "cart has made no progress on stuck for over an hour"
              description: "db is partly upgraded. Run `fleetup why stuck`."
              dashboard: "/d/fleetup-rollout?var-rollout=cart&var-cluster=stuck"
              runbook: "docs/runbook.md#fleetupupgradestalled"

  - name: stalled drains fire once for their cluster
    interval: 1m
    input_series:
      - {series: 'fleetup_node_drain_stalled{cluster="a", rollout="cart", target="db", node="n1"}', values: 1x7 stale}
      - {series: 'fleetup_node_drain_stalled{cluster="a", rollout="cart", target="db", node="n2"}', values: 1x7 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: FleetupNodeDrainStalled, exp_alerts: []}
      - eval_time: 6m
        alertname: FleetupNodeDrainStalled
        exp_alerts:
          - exp_labels: {severity: warning, cluster: a, rollout: cart}
            exp_annotations:
              summary: "2 node(s) of a will not drain"
              description: "The drain has taken longer than drainStalledAfter, and blocks cart."
              dashboard: "/d/fleetup-rollout?var-rollout=cart&var-cluster=a"
              runbook: "docs/runbook.md#fleetupnodedrainstalled"
      - {eval_time: 9m, alertname: FleetupNodeDrainStalled, exp_alerts: []}

  - name: a rollback fires unless a person asked for it
    interval: 1m
    input_series:
      - series: 'fleetup_upgrade_phase{cluster="a", rollout="cart", target="db", phase="RolledBack", reason="PodFaulty"}'
        values: 1x9
      - series: 'fleetup_upgrade_phase{cluster="b", rollout="cart", target="db", phase="RolledBack", reason="Recalled"}'
        values: 1x9
    alert_rule_test:
      - {eval_time: 1m, alertname: FleetupUpgradeRolledBack, exp_alerts: []}
      - eval_time: 3m
        alertname: FleetupUpgradeRolledBack
        exp_alerts:
          - exp_labels: {severity: warning, rollout: cart, reason: PodFaulty}
            exp_annotations:
              summary: "cart was rolled back on 1 target(s): PodFaulty"
              description: "The targets run their previous version again, and are not retried automatically."
              dashboard: "/d/fleetup-rollout?var-rollout=cart"
              runbook: "docs/runbook.md#fleetupupgraderolledback"

  - name: a halt fires, and a pause does not
    interval: 1m
    input_series:
      - {series: 'fleetup_rollout_phase{rollout="cart", phase="Halted"}', values: 1x9}
      - {series: 'fleetup_rollout_reason{rollout="cart", reason="Halted"}', values: 1x9}
      - {series: 'fleetup_rollout_phase{rollout="web", phase="Paused"}', values: 1x9}
    alert_rule_test:
      - {eval_time: 1m, alertname: FleetupRolloutHalted, exp_alerts: []}
      - eval_time: 3m
        alertname: FleetupRolloutHalted
        exp_alerts:
          - exp_labels: {severity: warning, rollout: cart}
            exp_annotations:
              summary: "cart has halted"
              description: "A wave has exceeded maxFailures, or a rollback has failed. Nothing more starts until a person lifts the halt."
              dashboard: "/d/fleetup-rollout?var-rollout=cart"
              runbook: "docs/runbook.md#fleetuprollouthalted"

  - name: a version that has failed before is no ordinary halt
    interval: 1m
    input_series:
      - series: 'fleetup_rollout_phase{rollout="cart", phase="Halted"}'
        values: 1x9
      - series: 'fleetup_rollout_reason{rollout="cart", reason="FailedBefore"}'
        values: 1x9
    alert_rule_test:
      - {eval_time: 1m, alertname: FleetupVersionFailedBefore, exp_alerts: []}
      - {eval_time: 3m, alertname: FleetupRolloutHalted, exp_alerts: []}
      - eval_time: 3m
        alertname: FleetupVersionFailedBefore
        exp_alerts:
          - exp_labels: {severity: warning, rollout: cart}
            exp_annotations:
              summary: "cart asks for a version that has failed before"
              description: "An earlier run of this version was halted or rolled back. Nothing starts until `fleetup retry`."
              dashboard: "/d/fleetup-rollout?var-rollout=cart"
              runbook: "docs/runbook.md#fleetupversionfailedbefore"

  - name: a run that incidents hold fires, and one that soaks does not
    interval: 1m
    input_series:
      - series: 'fleetup_rollout_reason{rollout="cart", reason="UpgradedUnhealthy"}'
        values: 1x17 stale
      - series: 'fleetup_rollout_reason{rollout="web", reason="Soaking"}'
        values: 1x20
    alert_rule_test:
      - {eval_time: 14m, alertname: FleetupRolloutHeldByIncidents, exp_alerts: []}
      - eval_time: 16m
        alertname: FleetupRolloutHeldByIncidents
        exp_alerts:
          - exp_labels: {severity: warning, rollout: cart}
            exp_annotations:
              summary: "cart is held by unhealthy targets"
              description: "Too many upgraded targets have an open incident. Nothing more starts until they recover or are skipped."
              dashboard: "/d/fleetup-rollout?var-rollout=cart"
              runbook: "docs/runbook.md#fleetuprolloutheldbyincidents"
      - {eval_time: 19m, alertname: FleetupRolloutHeldByIncidents, exp_alerts: []}

  - name: a removed guard and a changed identity fire, and a person's pause does not
    interval: 1m
    input_series:
      - series: 'fleetup_rollout_reason{rollout="cart", reason="GuardRemoved"}'
        values: 1x5
      - series: 'fleetup_rollout_reason{rollout="web", reason="Paused"}'
        values: 1x5
      - series: 'fleetup_upgrade_phase{cluster="a", rollout="web", target="db", phase="Pending", reason="IdentityChanged"}'
        values: 1x5
    alert_rule_test:
      - eval_time: 3m
        alertname: FleetupGuardRemoved
        exp_alerts:
          - exp_labels: {severity: warning, rollout: cart}
            exp_annotations:
              summary: "cart is paused, because a guard was removed from the fleet file"
              description: "`fleetup status` names the guard. Restore the guard, or accept the edit with `fleetup resume`."
              dashboard: "/d/fleetup-rollout?var-rollout=cart"
              runbook: "docs/runbook.md#fleetupguardremoved"
      - eval_time: 3m
        alertname: FleetupWrongTarget
        exp_alerts:
          - exp_labels: {severity: warning, cluster: a, reason: IdentityChanged}
            exp_annotations:
              summary: "a is held as IdentityChanged"
              description: "The context points at a different cluster than before, or two upgrades share a target. Run `fleetup why a`."
              dashboard: "/d/fleetup-fleet?var-cluster=a"
              runbook: "docs/runbook.md#fleetupwrongtarget"

  - name: breaches fire once for their rollout
    interval: 1m
    input_series:
      - series: 'fleetup_upgrade_phase{cluster="a", rollout="cart", target="db", phase="Failed", reason="WindowBreached"}'
        values: 1x9
      - series: 'fleetup_upgrade_phase{cluster="b", rollout="cart", target="db", phase="Failed", reason="WindowBreached"}'
        values: 1x9
      - series: 'fleetup_upgrade_phase{cluster="c", rollout="cart", target="db", phase="Pending", reason="OutsideWindow"}'
        values: 1x9
    alert_rule_test:
      - {eval_time: 1m, alertname: FleetupWindowBreached, exp_alerts: []}
      - eval_time: 3m
        alertname: FleetupWindowBreached
        exp_alerts:
          - exp_labels: {severity: warning, rollout: cart}
            exp_annotations:
              summary: "2 upgrade(s) of cart did not start in time"
              description: "The upgrades did not start within startWithin, and are not retried automatically."
              dashboard: "/d/fleetup-rollout?var-rollout=cart"
              runbook: "docs/runbook.md#fleetupwindowbreached"

  - name: a lasting blocker fires, and an ordinary wait does not
    interval: 1m
    input_series:
      - series: 'fleetup_upgrade_phase{cluster="a", rollout="cart", target="db", phase="Pending", reason="Forbidden"}'
        values: 1x70
      - series: 'fleetup_upgrade_phase{cluster="b", rollout="cart", target="db", phase="Pending", reason="OutsideWindow"}'
        values: 1x70
      - series: 'fleetup_upgrade_phase{cluster="c", rollout="cart", target="db", phase="Upgrading", reason="DisruptionBudget"}'
        values: 1x70
    alert_rule_test:
      - {eval_time: 59m, alertname: FleetupUpgradesBlocked, exp_alerts: []}
      - eval_time: 61m
        alertname: FleetupUpgradesBlocked
        exp_alerts:
          - exp_labels: {severity: warning, rollout: cart, reason: Forbidden}
            exp_annotations:
              summary: "1 upgrade(s) of cart cannot start: Forbidden"
              description: "The upgrades have been blocked for over an hour. Run `fleetup plan`."
              dashboard: "/d/fleetup-rollout?var-rollout=cart"
              runbook: "docs/runbook.md#fleetupupgradesblocked"

  - name: a lost cluster fires, and a short outage does not
    interval: 1m
    input_series:
      - {series: 'fleetup_cluster_up{cluster="c0"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="blip"}', values: 1x5 0x9 1x9}
    alert_rule_test:
      - {eval_time: 14m, alertname: FleetupClusterUnreachable, exp_alerts: []}
      - eval_time: 16m
        alertname: FleetupClusterUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, cluster: c0}
            exp_annotations:
              summary: "fleetup cannot reach c0"
              description: "The cluster does not respond, or rejects the credentials. Run `fleetup why c0`."
              dashboard: "/d/fleetup-fleet?var-cluster=c0"
              runbook: "docs/runbook.md#fleetupclusterunreachable"
      - {eval_time: 22m, alertname: FleetupClusterUnreachable, exp_alerts: []}
      - {eval_time: 16m, alertname: FleetupManyClustersUnreachable, exp_alerts: []}

  - name: many lost clusters are one alert
    interval: 1m
    input_series:
      - {series: 'fleetup_cluster_up{cluster="c0"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="c1"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="c2"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="c3"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="c4"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="c5"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="c6"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="c7"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="c8"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="c9"}', values: 0x20 1x5}
      - {series: 'fleetup_cluster_up{cluster="c10"}', values: 0x20 1x5}
    alert_rule_test:
      - {eval_time: 9m, alertname: FleetupManyClustersUnreachable, exp_alerts: []}
      - eval_time: 16m
        alertname: FleetupManyClustersUnreachable
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "fleetup cannot reach 11 clusters"
              description: "Look for a common cause first, such as the network or the credentials of the daemon."
              dashboard: "/d/fleetup-fleet"
              runbook: "docs/runbook.md#fleetupmanyclustersunreachable"
      - {eval_time: 22m, alertname: FleetupManyClustersUnreachable, exp_alerts: []}
      - {eval_time: 16m, alertname: FleetupClusterUnreachable, exp_alerts: []}

  - name: a daemon that stays down fires, and a restart does not
    interval: 1m
    input_series:
      - {series: 'up{job="fleetup", instance="a"}', values: 1 0 0 1 1 0x9}
    alert_rule_test:
      - {eval_time: 2m, alertname: FleetupDown, exp_alerts: []}
      - {eval_time: 9m, alertname: FleetupDown, exp_alerts: []}
      - eval_time: 11m
        alertname: FleetupDown
        exp_alerts:
          - exp_labels: {severity: critical, job: fleetup}
            exp_annotations:
              summary: "fleetup is down, or cannot be scraped"
              description: "Upgrades in flight may be unmonitored, and no other fleetup alert can fire."
              dashboard: "/d/fleetup-daemon"
              runbook: "docs/runbook.md#fleetupdown"

  - name: so does a target that is gone
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x9}
    alert_rule_test:
      - {eval_time: 4m, alertname: FleetupDown, exp_alerts: []}
      - eval_time: 6m
        alertname: FleetupDown
        exp_alerts:
          - exp_labels: {severity: critical, job: fleetup}
            exp_annotations:
              summary: "fleetup is down, or cannot be scraped"
              description: "Upgrades in flight may be unmonitored, and no other fleetup alert can fire."
              dashboard: "/d/fleetup-daemon"
              runbook: "docs/runbook.md#fleetupdown"

  - name: one replica that is down is a warning, until the other is down too
    interval: 1m
    input_series:
      - {series: 'up{job="fleetup", instance="a"}', values: 1x19 0x10}
      - {series: 'up{job="fleetup", instance="b"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: FleetupReplicaDown, exp_alerts: []}
      - eval_time: 16m
        alertname: FleetupReplicaDown
        exp_alerts:
          - exp_labels: {severity: warning, job: fleetup, instance: b}
            exp_annotations:
              summary: "The replica b of fleetup is down, or cannot be scraped"
              description: "Another replica is up, but there may be no standby left."
              dashboard: "/d/fleetup-daemon"
              runbook: "docs/runbook.md#fleetupreplicadown"
      - {eval_time: 16m, alertname: FleetupDown, exp_alerts: []}
      - {eval_time: 21m, alertname: FleetupReplicaDown, exp_alerts: []}

  - name: a lasting want of a leader fires, and a standby or a failover does not
    interval: 1m
    input_series:
      - {series: 'fleetup_leader{job="fleetup", instance="a"}', values: 1x4 0x15}
      - {series: 'fleetup_leader{job="fleetup", instance="b"}', values: 0x5 1x3 0x4 1x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: FleetupNoLeader, exp_alerts: []}
      - {eval_time: 5m, alertname: FleetupNoLeader, exp_alerts: []}
      - {eval_time: 11m, alertname: FleetupNoLeader, exp_alerts: []}
      - eval_time: 13m
        alertname: FleetupNoLeader
        exp_alerts:
          - exp_labels: {severity: critical, job: fleetup}
            exp_annotations:
              summary: "No fleetup daemon is the leader"
              description: "Upgrades in flight are unmonitored, and no alert about the fleet can fire. Check the store."
              dashboard: "/d/fleetup-daemon"
              runbook: "docs/runbook.md#fleetupnoleader"
      - {eval_time: 16m, alertname: FleetupNoLeader, exp_alerts: []}

  - name: a lost store fires for the daemon that lost it, and a blip does not
    interval: 1m
    input_series:
      - {series: 'fleetup_store_up{job="fleetup", instance="a"}', values: 1 0x4 1x3}
      - {series: 'fleetup_store_up{job="fleetup", instance="b"}', values: 1 1 1 0 0 1x4}
    alert_rule_test:
      - {eval_time: 2m, alertname: FleetupStoreDown, exp_alerts: []}
      - eval_time: 4m
        alertname: FleetupStoreDown
        exp_alerts:
          - exp_labels: {severity: warning, job: fleetup, instance: a}
            exp_annotations:
              summary: "fleetup cannot use its store on a"
              description: "The daemon cannot be the leader until it can reach and write to the store. Its log has the error."
              dashboard: "/d/fleetup-daemon"
              runbook: "docs/runbook.md#fleetupstoredown"
      - {eval_time: 7m, alertname: FleetupStoreDown, exp_alerts: []}

  - name: an old fleet file fires until the leader has a newer one
    interval: 1m
    input_series:
      - {series: 'fleetup_fleet_file_behind{job="fleetup", instance="a"}', values: 0 1x12 0x3}
      - {series: 'fleetup_fleet_file_behind{job="fleetup", instance="b"}', values: 0x17}
    alert_rule_test:
      - {eval_time: 10m, alertname: FleetupFleetFileBehind, exp_alerts: []}
      - eval_time: 12m
        alertname: FleetupFleetFileBehind
        exp_alerts:
          - exp_labels: {severity: warning, job: fleetup, instance: a}
            exp_annotations:
              summary: "fleetup on a has an outdated fleet file"
              description: "While this daemon is the leader, nothing new starts. Give it the latest fleet file, or edit its copy."
              dashboard: "/d/fleetup-daemon"
              runbook: "docs/runbook.md#fleetupfleetfilebehind"
      - {eval_time: 15m, alertname: FleetupFleetFileBehind, exp_alerts: []}

  - name: a bad fleet file fires until it is mended
    interval: 1m
    input_series:
      - {series: 'fleetup_last_reload_successful{job="fleetup"}', values: 1 0x7 1x3}
    alert_rule_test:
      - {eval_time: 4m, alertname: FleetupReloadFailed, exp_alerts: []}
      - eval_time: 7m
        alertname: FleetupReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, job: fleetup}
            exp_annotations:
              summary: "fleetup has rejected its fleet file"
              description: "Nothing new starts until the fleet file is fixed. Run `fleetup check`."
              dashboard: "/d/fleetup-daemon"
              runbook: "docs/runbook.md#fleetupreloadfailed"
      - {eval_time: 10m, alertname: FleetupReloadFailed, exp_alerts: []}

  - name: repeated restarts fire, and one does not
    interval: 1m
    input_series:
      - {series: 'fleetup_actor_restarts_total{actor="upgrader"}', values: 0+1x20}
      - {series: 'fleetup_actor_restarts_total{actor="cluster"}', values: 0x5 1x15}
    alert_rule_test:
      - {eval_time: 5m, alertname: FleetupActorRestarting, exp_alerts: []}
      - eval_time: 15m
        alertname: FleetupActorRestarting
        exp_alerts:
          - exp_labels: {severity: warning, actor: upgrader}
            exp_annotations:
              summary: "The upgrader actor of fleetup keeps restarting"
              description: "The actor panics, or cannot commit to the store. Check the log, and the disk of the state directory."
              dashboard: "/d/fleetup-daemon"
              runbook: "docs/runbook.md#fleetupactorrestarting"

  - name: a receiver that keeps failing fires, and one bad try does not
    interval: 1m
    input_series:
      - {series: 'fleetup_notifications_total{receiver="chat", outcome="failed"}', values: 0+1x20}
      - {series: 'fleetup_notifications_total{receiver="log", outcome="failed"}', values: 0 1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: FleetupNotificationsFailing, exp_alerts: []}
      - eval_time: 20m
        alertname: FleetupNotificationsFailing
        exp_alerts:
          - exp_labels: {severity: warning, receiver: chat}
            exp_annotations:
              summary: "fleetup cannot notify chat"
              description: "Deliveries have been failing for 15 minutes. Undelivered notifications are dropped after three days."
              dashboard: "/d/fleetup-daemon"
              runbook: "docs/runbook.md#fleetupnotificationsfailing"

  - name: a blocked version fires once no fix has replaced it for an hour
    interval: 1m
    input_series:
      - {series: 'fleetup_rollout_reason{rollout="cart", reason="Blocked"}', values: 1x70}
    alert_rule_test:
      - {eval_time: 50m, alertname: FleetupVersionBlocked, exp_alerts: []}
      - eval_time: 65m
        alertname: FleetupVersionBlocked
        exp_alerts:
          - exp_labels: {severity: warning, rollout: cart}
            exp_annotations:
              summary: "cart is halted on a blocked version"
              description: "No later version has replaced it. `fleetup status` names the clusters that have it."
              dashboard: "/d/fleetup-fleet"
              runbook: "docs/runbook.md#fleetupversionblocked"

  - name: a source that has missed three reads for an hour fires, and one that is read does not
    interval: 1m
    input_series:
      - {series: 'fleetup_source_last_success_timestamp_seconds{rollout="cart", source="image cart"}', values: 0x100}
      - {series: 'fleetup_source_interval_seconds{rollout="cart", source="image cart"}', values: 600x100}
      - {series: 'fleetup_source_last_success_timestamp_seconds{rollout="dns", source="image dns"}', values: 0+60x100}
      - {series: 'fleetup_source_interval_seconds{rollout="dns", source="image dns"}', values: 600x100}
    alert_rule_test:
      - {eval_time: 80m, alertname: FleetupSourceStale, exp_alerts: []}
      - eval_time: 95m
        alertname: FleetupSourceStale
        exp_alerts:
          - exp_labels: {severity: warning, rollout: cart, source: image cart}
            exp_annotations:
              summary: "cart cannot read image cart"
              description: "No new version is taken until the source can be read. `fleetup status` has the error."
              dashboard: "/d/fleetup-inventory"
              runbook: "docs/runbook.md#fleetupsourcestale"

  - name: only a cluster whose support ends within 60 days fires
    interval: 1m
    input_series:
      - {series: 'fleetup_cluster_end_of_life_timestamp_seconds{cluster="old"}', values: 2592000x70}
      - {series: 'fleetup_cluster_end_of_life_timestamp_seconds{cluster="new"}', values: 25920000x70}
    alert_rule_test:
      - {eval_time: 50m, alertname: FleetupEndOfLife, exp_alerts: []}
      - eval_time: 65m
        alertname: FleetupEndOfLife
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "1 cluster(s) are out of support, or will be within 60 days"
              description: "The vendor stops patching their Kubernetes. `fleetup inventory` lists the dates."
              dashboard: "/d/fleetup-inventory"
              runbook: "docs/runbook.md#fleetupendoflife"
