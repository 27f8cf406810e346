# In the fleet file.
notifications:
  - name: on-call
    slack: {urlEnv: SLACK_WEBHOOK_URL}
    events: [halted, failed, rolledBack, approvalNeeded, completed]
  - name: change-log
    webhook: {url: "https://changes.example.com/fleetup", secretFile: secrets/change-log}
    rollouts: [bookies]
rollouts:
  - {name: bookies, version: 4.17.2, driver: {statefulSet: {namespace: shop, name: cart}}}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
