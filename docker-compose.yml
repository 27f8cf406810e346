# fleetup on a simulated fleet, with Prometheus and Grafana: docker compose up
#
#   fleetup     http://127.0.0.1:9480   The token is: demo
#   Grafana     http://127.0.0.1:3000
#   Prometheus  http://127.0.0.1:9090
#
# For your own clusters, add docker-compose.fleet.yml, or docker-compose.ha.yml for two daemons. See docs/how-to/deploy.md.

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

services:
  fleetup:
    <<: *confined
    image: ${FLEETUP_IMAGE:-fleetup:local}
    build: .
    command: [demo, --keep-releasing, --settings, /etc/fleetup/settings.toml]
    environment:
      # For commands such as: docker compose exec fleetup fleetup status
      FLEETUP_SERVER: http://127.0.0.1:9480
      FLEETUP_TOKEN_FILE: /etc/fleetup/demo-token
      # The port is published on loopback only, but requests come from Docker's own address.
      FLEETUP_BEHIND_TLS_PROXY: "true"
    ports: ["127.0.0.1:${FLEETUP_PORT:-9480}:9480"]
    volumes:
      - ./config/compose:/etc/fleetup:ro
    tmpfs:
      - /tmp
      - /home/fleetup:uid=65532,gid=65532,mode=0770

  prometheus:
    <<: *confined
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./config/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./config/alerts.yml:/etc/prometheus/alerts.yml:ro
      - demo-metrics:/prometheus

  grafana:
    <<: *confined
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.1}
    depends_on: [prometheus]
    environment:
      # Everyone is a viewer, and nobody can sign in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./config/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./config/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]

volumes:
  demo-metrics:
  grafana:
