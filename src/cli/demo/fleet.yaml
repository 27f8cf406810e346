# The demo's fleet. The daemon follows your edits: try another version.
rollouts:
  - name: cart
    version: {version}
    driver:
      statefulSet: {{namespace: shop, name: cart}}
    rollback: auto
    maxConcurrent: {max_concurrent}
    maxFailures: 1
    # Short, so that the story fits into a minute.
    stableFor: 2s
    faultyFor: 3s
    deferAfter: 5s

clusters:
{clusters}
