# A fleet file that shows every key. Check it with: fleetup check -f config/fleet.yaml
apiVersion: fleetup/v1

clusters:
  - name: dev
    kubeconfig: kubeconfig.yaml   # relative to this file; default: the files that kubectl reads
    context: dev-eu               # default: the name
    labels: {env: dev, region: eu}
  - {name: prod-eu, kubeconfig: kubeconfig.yaml, labels: {env: prod, region: eu}}
  - {name: prod-us, kubeconfig: kubeconfig.yaml, labels: {env: prod, region: us}}

rollouts:
  - name: bookies
    version: 4.17.1               # the image tag; any change starts a new run
    selector: env in (dev, prod)  # default: every cluster. They start in the order listed above
    driver:
      statefulSet:
        namespace: pravega-{{ cluster.labels.env }}
        name: bookie
        container: bookie         # needed only when there are several
        repository: pravega/bookkeeper   # default: as found

    # When
    upgradeAt: 2027-01-12T22:00:00Z   # default: now
    startWithin: 4h               # whatever has not started by then fails, untouched; default: no limit
    paused: false

    # How many
    maxConcurrent: 1              # a count, or a percentage such as 25%
    maxFailures: 0                # one more than this halts the run

    # What counts as success and as failure
    stableFor: 30s                # success must hold this long
    faultyFor: 20s                # a new pod must look broken this long
    progressDeadline: 10m         # the longest time without one more pod done
    rollback: auto                # default: manual, since an old version may not read the new one's data
    allowDowngrade: false
    deferAfter: 30m               # how long `run --once` waits for an unreachable or unhealthy cluster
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
          when: [before]          # default: before and after
