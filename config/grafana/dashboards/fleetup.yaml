apiVersion: 1
providers:
  - name: fleetup
    type: file
    folder: fleetup
    options:
      path: /etc/grafana/dashboards
