# The demo's fleet. The daemon follows your edits: try another version, or `blocked: [1.4.2]` on cart.
windows:
  - {{name: any-time, selector: "region in (eu, us)", always: true}}
  - {{name: ap-night, selector: region=ap, from: "{opens}", to: "{closes}", timezone: UTC}}
limits:
  - {{per: region, maxConcurrent: {per_region}}}

rollouts:
  - name: cart
    # The demo publishes a release of cart by adding a line to this script.
    follow: {{command: {{run: [/bin/sh, cart-releases.sh]}}, range: "~1", every: 1s}}
    driver:
      statefulSet: {{namespace: shop, name: cart}}
    rollback: auto
    checks:
      - workloads: {{namespace: shop, statefulSets: [cart]}}
    # These times are short, so that the demo fits into a minute.
    stableFor: 2s
    faultyFor: 3s
    deferAfter: 5s
    waves:
      - {{name: canary, selector: env=canary, maxConcurrent: 100%, soak: 6s}}
      - {{name: prod, approval: true, maxConcurrent: {max_concurrent}, maxFailures: 1, maxDeferred: 1{allow_empty}}}

  # This version looks healthy at first, and crashes later. Only the soak keeps it out of production.
  - name: dns
    version: "{bad_dns}"
    selector: "name in ({dns_clusters})"
    driver:
      statefulSet: {{namespace: kube-system, name: dns}}
    rollback: auto
    stableFor: 2s
    failAfter: 6s
    waves:
      - {{name: canary, selector: env=canary, soak: 40s}}
      - {{name: prod{allow_empty}}}

  - name: kubernetes
    version: 1.34.3
    selector: distribution!=other
    driver:
      clusterApi: {{management: "{{{{ cluster.name }}}}", namespace: shop, name: main}}
    overrides:
      - {{selector: distribution=k3s, version: v1.34.3+k3s1, driver: {{systemUpgrade: {{}}}}}}
      - {{selector: distribution=openshift, version: 4.19.5, driver: {{openshift: {{channel: stable-4.19}}}}}}
    maxConcurrent: 2
    stableFor: 2s
clusters:
{clusters}
