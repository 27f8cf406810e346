  - name: example
    paused: true               # nothing is written to any cluster until you set this to false
    version: 1.1.0             # the image tag to move to
    # selector: env=dev        # which clusters; default: all
    driver:
      statefulSet:
        namespace: shop
        name: cart
        # container: cart      # needed only if the pod has several containers
    maxConcurrent: 1           # clusters at once; a count or a percentage
    maxFailures: 0             # one failure more than this halts the rollout
    rollback: manual           # `auto` if the old version can read the new one's data
    # failAfter: 10m           # a target that is unhealthy for this long soon after its upgrade counts as failed
    # waves:                   # a cluster joins the first wave that selects it
    #   - {name: canary, selector: env=dev, soak: 1h}
    #   - {name: prod, approval: true, maxConcurrent: 25%}
