# A fleet file that shows most keys. Check it with: fleetup check -f config/fleet.yaml
apiVersion: fleetup/v1

clusters:
  - name: dev
    kubeconfig: kubeconfig.yaml   # relative to this file; default: the files that kubectl reads
    context: dev-eu               # default: the name
    labels: {env: dev, region: eu}
  - {name: prod-eu, kubeconfig: kubeconfig.yaml, labels: {env: prod, region: eu}}
  - {name: prod-us, kubeconfig: kubeconfig.yaml, labels: {env: prod, region: us}}

windows:                          # without windows, upgrades may start at any time
  - {name: dev, selector: env=dev, always: true}
  - {name: eu, selector: "env=prod, region=eu", days: [Mon, Tue, Wed, Thu], from: "22:00", to: "04:00", timezone: Europe/Berlin, minRemaining: 30m}
  - {name: us, selector: region=us, cron: "0 2 * * SAT#2", duration: 4h, timezone: America/New_York}

freezes:                          # a freeze overrides every window; `to` includes that whole day
  - {name: year-end, from: 2026-12-20, to: 2027-01-03, timezone: UTC, selector: env=prod, streams: [x, y]}

limits:                           # across all rollouts
  - {per: region, maxConcurrent: 2}

rollouts:
  - name: bookies
    version: 4.17.1               # the image tag; any change starts a new run
    selector: env in (dev, prod)  # default: every cluster. They start in the order listed above
    driver:
      statefulSet:
        namespace: pravega-{{ cluster.labels.env }}
        name: bookie
        container: bookie         # needed only if the pod has several containers
        repository: pravega/bookkeeper   # default: unchanged

    # When upgrades may start
    upgradeAt: 2027-01-12T22:00:00Z   # default: now
    startWithin: 60d              # an upgrade that has not started this long after its wave opened fails
    paused: false

    # The order of the clusters, and how many at once; a wave may override the three max values
    waves:
      - {name: canary, selector: env=dev, soak: 1h}
      - {name: prod, approval: true, maxConcurrent: 25%}
    maxConcurrent: 1              # a count, or a percentage such as 25%
    maxFailures: 0                # one failure more than this halts the run
    maxDeferred: 0                # unreachable or unhealthy clusters that may catch up later

    # What counts as success and as failure
    stableFor: 30s                # the upgraded target must stay healthy this long
    faultyFor: 20s                # a new pod that is broken this long fails the upgrade
    progressDeadline: 10m         # the longest time without another pod being upgraded
    rollback: auto                # default: manual, since an old version may not read the new version's data
    allowDowngrade: false
    deferAfter: 30m               # how long an unreachable or unhealthy cluster is waited for
    checks:
      - workloads:
          name: calico
          namespace: calico-system
          daemonSets: [calico-node]
          deployments: [calico-typha]
      - workloads:
          name: zookeeper
          namespace: pravega-{{ cluster.labels.env }}
          selector: app=zookeeper
          when: [before]          # default: before, during, after and soak
      - alerts: {url: "https://prometheus.{{ cluster.name }}.example.com", ignore: [Watchdog]}
