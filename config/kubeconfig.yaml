# Placeholders, so that `fleetup check` accepts the examples beside this file. Use your own kubeconfig.
apiVersion: v1
kind: Config
clusters:
  - {name: placeholder, cluster: {server: "https://127.0.0.1:6443"}}
users:
  - {name: placeholder, user: {}}
contexts:
  - {name: dev-eu, context: {cluster: placeholder, user: placeholder}}
  - {name: prod-eu, context: {cluster: placeholder, user: placeholder}}
  - {name: prod-us, context: {cluster: placeholder, user: placeholder}}
