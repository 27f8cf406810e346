# Prometheus and Grafana for a fleetup that runs on this machine. Open http://127.0.0.1:3000
# They share the host's network, because the daemon listens on loopback.
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    command: [--config.file=/etc/prometheus/prometheus.yml, "--web.listen-address=127.0.0.1:9090"]
    volumes:
      - ./config/prometheus.yml:/etc/prometheus/prometheus.yml:ro

  grafana:
    image: grafana/grafana:12.1.1
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/fleet.json
    volumes:
      - ./config/grafana:/etc/grafana/provisioning:ro
      - ./dashboards:/dashboards:ro
