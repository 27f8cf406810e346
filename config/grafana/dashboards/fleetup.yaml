apiVersion: 1
providers:
  - {name: fleetup, type: file, options: {path: /dashboards}}
