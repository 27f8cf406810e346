# Prometheus alert rules for daemons scraped as the job `fleetup`. Each has an entry in docs/runbook.md.
# `critical` means that a target may be broken or unmonitored right now. A `warning` can wait until working hours.
# The fleet's series come from the current leader, so rules about the fleet drop the `instance` label.
groups:
  - name: fleetup-upgrades
    rules:
      - alert: FleetupUpgradeFailed
        expr: |
          max by (cluster, rollout, target, reason) (
            fleetup_upgrade_phase{phase="Failed", reason!~"WindowBreached|OutcomeUnknown"}
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.rollout }} failed on {{ $labels.cluster }}: {{ $labels.reason }}"
          description: "{{ $labels.target }} was not rolled back, and is not retried automatically. Run `fleetup why {{ $labels.cluster }}`."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}&var-cluster={{ $labels.cluster | urlquery }}"
          runbook: "docs/runbook.md#fleetupupgradefailed"

      - alert: FleetupOutcomeUnknown
        expr: max by (cluster, rollout, target) (fleetup_upgrade_phase{phase=~"Failed|RollbackFailed", reason="OutcomeUnknown"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The outcome of {{ $labels.rollout }} on {{ $labels.cluster }} is unknown"
          description: "The exit code of the upgrade program was lost, so {{ $labels.target }} may be partly upgraded. Run `fleetup why {{ $labels.cluster }}`."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}&var-cluster={{ $labels.cluster | urlquery }}"
          runbook: "docs/runbook.md#fleetupoutcomeunknown"

      # Fires in any phase of the run. After a harmless pod restart, the incident ends once stableFor has passed.
      - alert: FleetupUpgradedTargetUnhealthy
        expr: count by (cluster, rollout, target) (fleetup_upgrade_incident_start_timestamp_seconds{excused="false"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.rollout }} is unhealthy on {{ $labels.cluster }} after its upgrade"
          description: "{{ $labels.target }} has been in an incident for 5 minutes. Run `fleetup why {{ $labels.cluster }}`."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}&var-cluster={{ $labels.cluster | urlquery }}"
          runbook: "docs/runbook.md#fleetupupgradedtargetunhealthy"

      - alert: FleetupRollbackFailed
        expr: max by (cluster, rollout, target) (fleetup_upgrade_phase{phase="RollbackFailed"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.rollout }} could not be rolled back on {{ $labels.cluster }}"
          description: "{{ $labels.target }} may be down, and needs manual repair. Run `fleetup why {{ $labels.cluster }}`."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}&var-cluster={{ $labels.cluster | urlquery }}"
          runbook: "docs/runbook.md#fleetuprollbackfailed"

      # A target that waits for its rollback is neither Failed nor in flight, so no other rule covers it.
      - alert: FleetupRollbackWaiting
        expr: |
          count by (rollout) (
            fleetup_upgrade_phase{phase="RollingBack", reason="SoakFailed"}
            unless on (cluster, rollout, target) fleetup_upgrade_start_timestamp_seconds
          )
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} failed target(s) of {{ $labels.rollout }} wait for their rollback"
          description: "The targets are still on the version that failed. Run `fleetup status`."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}"
          runbook: "docs/runbook.md#fleetuprollbackwaiting"

      # The alert has no `reason` label, because a changing reason would restart it. Time spent waiting on purpose is not
      # a stall. `changes` would miss progress that was made during a failover.
      - alert: FleetupUpgradeStalled
        expr: |
          max by (cluster, rollout, target) (max_over_time(fleetup_upgrade_progress_ratio[1h]))
            == min by (cluster, rollout, target) (min_over_time(fleetup_upgrade_progress_ratio[1h]))
          and on (cluster, rollout, target) time() - fleetup_upgrade_start_timestamp_seconds > 3600
          and on (cluster, rollout, target) fleetup_upgrade_phase{phase=~"Upgrading|RollingBack"}
          unless on (cluster, rollout, target) max_over_time(fleetup_upgrade_phase{
            reason=~"Paused|GuardRemoved|Halted|Blocked|OutsideWindow|Frozen|WaitingFor.*|ClusterBusy|Stabilizing|UpgradedUnhealthy"
          }[1h])
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.rollout }} has made no progress on {{ $labels.cluster }} for over an hour"
          description: "{{ $labels.target }} is partly upgraded. Run `fleetup why {{ $labels.cluster }}`."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}&var-cluster={{ $labels.cluster | urlquery }}"
          runbook: "docs/runbook.md#fleetupupgradestalled"

      - alert: FleetupNodeDrainStalled
        expr: count by (cluster, rollout) (fleetup_node_drain_stalled == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} node(s) of {{ $labels.cluster }} will not drain"
          description: "The drain has taken longer than drainStalledAfter, and blocks {{ $labels.rollout }}."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}&var-cluster={{ $labels.cluster | urlquery }}"
          runbook: "docs/runbook.md#fleetupnodedrainstalled"

      - alert: FleetupUpgradeRolledBack
        expr: count by (rollout, reason) (fleetup_upgrade_phase{phase="RolledBack", reason!="Recalled"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rollout }} was rolled back on {{ $value }} target(s): {{ $labels.reason }}"
          description: "The targets run their previous version again, and are not retried automatically."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}"
          runbook: "docs/runbook.md#fleetupupgraderolledback"

      - alert: FleetupRolloutHalted
        expr: |
          max by (rollout) (fleetup_rollout_phase{phase="Halted"})
          unless on (rollout) fleetup_rollout_reason{reason=~"FailedBefore|Blocked"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rollout }} has halted"
          description: "A wave has exceeded maxFailures, or a rollback has failed. Nothing more starts until a person lifts the halt."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}"
          runbook: "docs/runbook.md#fleetuprollouthalted"

      - alert: FleetupVersionFailedBefore
        expr: max by (rollout) (fleetup_rollout_reason{reason="FailedBefore"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rollout }} asks for a version that has failed before"
          description: "An earlier run of this version was halted or rolled back. Nothing starts until `fleetup retry`."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}"
          runbook: "docs/runbook.md#fleetupversionfailedbefore"

      - alert: FleetupRolloutHeldByIncidents
        expr: max by (rollout) (fleetup_rollout_reason{reason="UpgradedUnhealthy"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rollout }} is held by unhealthy targets"
          description: "Too many upgraded targets have an open incident. Nothing more starts until they recover or are skipped."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}"
          runbook: "docs/runbook.md#fleetuprolloutheldbyincidents"

      - alert: FleetupGuardRemoved
        expr: max by (rollout) (fleetup_rollout_reason{reason="GuardRemoved"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rollout }} is paused, because a guard was removed from the fleet file"
          description: "`fleetup status` names the guard. Restore the guard, or accept the edit with `fleetup resume`."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}"
          runbook: "docs/runbook.md#fleetupguardremoved"

      - alert: FleetupWrongTarget
        expr: count by (cluster, reason) (fleetup_upgrade_phase{reason=~"IdentityChanged|Conflict"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster }} is held as {{ $labels.reason }}"
          description: "The context points at a different cluster than before, or two upgrades share a target. Run `fleetup why {{ $labels.cluster }}`."
          dashboard: "/d/fleetup-fleet?var-cluster={{ $labels.cluster | urlquery }}"
          runbook: "docs/runbook.md#fleetupwrongtarget"

      - alert: FleetupWindowBreached
        expr: count by (rollout) (fleetup_upgrade_phase{reason="WindowBreached"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} upgrade(s) of {{ $labels.rollout }} did not start in time"
          description: "The upgrades did not start within startWithin, and are not retried automatically."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}"
          runbook: "docs/runbook.md#fleetupwindowbreached"

      - alert: FleetupUpgradesBlocked
        expr: |
          count by (rollout, reason) (fleetup_upgrade_phase{
            phase=~"Pending|Deferred",
            reason=~"Invalid|Forbidden|DisruptionBudget|NoWindow|NoWave|NoCanary|Locked|RollbackFailed|Unhealthy|CheckUnknown|DigestUnknown"
          })
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} upgrade(s) of {{ $labels.rollout }} cannot start: {{ $labels.reason }}"
          description: "The upgrades have been blocked for over an hour. Run `fleetup plan`."
          dashboard: "/d/fleetup-rollout?var-rollout={{ $labels.rollout | urlquery }}"
          runbook: "docs/runbook.md#fleetupupgradesblocked"

  - name: fleetup-clusters
    rules:
      # Above 10 clusters, FleetupManyClustersUnreachable fires instead of this alert.
      - alert: FleetupClusterUnreachable
        expr: |
          max by (cluster) (fleetup_cluster_up) == 0
          unless on () count(max by (cluster) (fleetup_cluster_up) == 0) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "fleetup cannot reach {{ $labels.cluster }}"
          description: "The cluster does not respond, or rejects the credentials. Run `fleetup why {{ $labels.cluster }}`."
          dashboard: "/d/fleetup-fleet?var-cluster={{ $labels.cluster | urlquery }}"
          runbook: "docs/runbook.md#fleetupclusterunreachable"

      - alert: FleetupManyClustersUnreachable
        expr: count(max by (cluster) (fleetup_cluster_up) == 0) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "fleetup cannot reach {{ $value }} clusters"
          description: "Look for a common cause first, such as the network or the credentials of the daemon."
          dashboard: "/d/fleetup-fleet"
          runbook: "docs/runbook.md#fleetupmanyclustersunreachable"

  - name: fleetup-daemon
    rules:
      - alert: FleetupDown
        expr: max by (job) (up{job="fleetup"}) == 0 or absent(up{job="fleetup"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "fleetup is down, or cannot be scraped"
          description: "Upgrades in flight may be unmonitored, and no other fleetup alert can fire."
          dashboard: "/d/fleetup-daemon"
          runbook: "docs/runbook.md#fleetupdown"

      - alert: FleetupReplicaDown
        expr: up{job="fleetup"} == 0 and on (job) up{job="fleetup"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The replica {{ $labels.instance }} of fleetup is down, or cannot be scraped"
          description: "Another replica is up, but there may be no standby left."
          dashboard: "/d/fleetup-daemon"
          runbook: "docs/runbook.md#fleetupreplicadown"

      - alert: FleetupNoLeader
        expr: max by (job) (fleetup_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No fleetup daemon is the leader"
          description: "Upgrades in flight are unmonitored, and no alert about the fleet can fire. Check the store."
          dashboard: "/d/fleetup-daemon"
          runbook: "docs/runbook.md#fleetupnoleader"

      # FleetupNoLeader pages if no daemon can become the leader as a result.
      - alert: FleetupStoreDown
        expr: fleetup_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "fleetup cannot use its store on {{ $labels.instance }}"
          description: "The daemon cannot be the leader until it can reach and write to the store. Its log has the error."
          dashboard: "/d/fleetup-daemon"
          runbook: "docs/runbook.md#fleetupstoredown"

      - alert: FleetupFleetFileBehind
        expr: fleetup_fleet_file_behind == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "fleetup on {{ $labels.instance }} has an outdated fleet file"
          description: "While this daemon is the leader, nothing new starts. Give it the latest fleet file, or edit its copy."
          dashboard: "/d/fleetup-daemon"
          runbook: "docs/runbook.md#fleetupfleetfilebehind"

      - alert: FleetupReloadFailed
        expr: fleetup_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "fleetup has rejected its fleet file"
          description: "Nothing new starts until the fleet file is fixed. Run `fleetup check`."
          dashboard: "/d/fleetup-daemon"
          runbook: "docs/runbook.md#fleetupreloadfailed"

      - alert: FleetupActorRestarting
        expr: sum by (actor) (increase(fleetup_actor_restarts_total[15m])) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.actor }} actor of fleetup keeps restarting"
          description: "The actor panics, or cannot commit to the store. Check the log, and the disk of the state directory."
          dashboard: "/d/fleetup-daemon"
          runbook: "docs/runbook.md#fleetupactorrestarting"

      - alert: FleetupNotificationsFailing
        expr: sum by (receiver) (increase(fleetup_notifications_total{outcome!="delivered"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "fleetup cannot notify {{ $labels.receiver }}"
          description: "Deliveries have been failing for 15 minutes. Undelivered notifications are dropped after three days."
          dashboard: "/d/fleetup-daemon"
          runbook: "docs/runbook.md#fleetupnotificationsfailing"

      - alert: FleetupVersionBlocked
        expr: max by (rollout) (fleetup_rollout_reason{reason="Blocked"})
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rollout }} is halted on a blocked version"
          description: "No later version has replaced it. `fleetup status` names the clusters that have it."
          dashboard: "/d/fleetup-fleet"
          runbook: "docs/runbook.md#fleetupversionblocked"

      - alert: FleetupSourceStale
        expr: |
          max by (rollout, source) (
            time() - fleetup_source_last_success_timestamp_seconds > 3 * fleetup_source_interval_seconds
          )
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rollout }} cannot read {{ $labels.source }}"
          description: "No new version is taken until the source can be read. `fleetup status` has the error."
          dashboard: "/d/fleetup-inventory"
          runbook: "docs/runbook.md#fleetupsourcestale"

      - alert: FleetupEndOfLife
        expr: count(max by (cluster) (fleetup_cluster_end_of_life_timestamp_seconds) - time() < 60 * 86400)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} cluster(s) are out of support, or will be within 60 days"
          description: "The vendor stops patching their Kubernetes. `fleetup inventory` lists the dates."
          dashboard: "/d/fleetup-inventory"
          runbook: "docs/runbook.md#fleetupendoflife"
