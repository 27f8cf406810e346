# The profile `ha`: two daemons on PostgreSQL and your own clusters, in place of the demo. See docs/how-to/deploy.md.
# It is a file of its own because Compose asks for required variables even in a profile that is off.
#
#   export COMPOSE_FILE=docker-compose.yml:docker-compose.ha.yml COMPOSE_PROFILES=ha
#   export FLEET_DIR=~/fleet FLEET_KUBECONFIG=~/.kube/config FLEET_UID=$(id -u)
#   export FLEET_TOKEN_FILE=~/.fleetup-token FLEET_DB_PASSWORD=$(cat ~/.fleetup-db-password)
#   docker compose up --detach

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-daemon: &daemon
  profiles: [ha]
  command: [run, --settings, /etc/fleetup-ha/settings.toml]
  restart: unless-stopped
  user: "${FLEET_UID:?set it to the user id that owns the kubeconfig}:65532"
  depends_on:
    postgres: {condition: service_healthy}
  environment:
    # The database is on this stack's network alone.
    FLEETUP_STATE: postgres://fleetup@postgres:5432/fleetup?sslmode=disable
    PGPASSWORD: &password ${FLEET_DB_PASSWORD:?set it to a password of your own for PostgreSQL}
    KUBECONFIG: /run/secrets/kubeconfig
    # For commands such as: docker compose exec fleetup fleetup status
    FLEETUP_SERVER: http://127.0.0.1:9480
    FLEETUP_TOKEN_FILE: /run/secrets/token
    # The port is published on loopback only, but requests come from Docker's own address.
    FLEETUP_BEHIND_TLS_PROXY: "true"
  volumes:
    - type: bind
      source: ${FLEET_DIR:?set it to the folder that holds fleet.yaml}
      target: /etc/fleetup
      read_only: true
    - type: bind
      source: ${FLEET_KUBECONFIG:?set it to a kubeconfig file}
      target: /run/secrets/kubeconfig
      read_only: true
    - type: bind
      source: ${FLEET_TOKEN_FILE:?set it to a file that holds a token of your own for the API}
      target: /run/secrets/token
      read_only: true
    - ./config/ha/settings.toml:/etc/fleetup-ha/settings.toml:ro

services:
  fleetup: *daemon

  fleetup-2:
    <<: [*daemon, *confined]
    # The service above builds it.
    image: ${FLEETUP_IMAGE:-fleetup:local}
    ports: ["127.0.0.1:${FLEETUP_2_PORT:-9481}:9480"]
    tmpfs:
      - /tmp
      - /home/fleetup:uid=65532,gid=65532,mode=0770

  postgres:
    <<: *confined
    profiles: [ha]
    image: ${POSTGRES_IMAGE:-postgres:17.6-bookworm}
    restart: unless-stopped
    user: postgres
    environment:
      POSTGRES_USER: fleetup
      POSTGRES_DB: fleetup
      POSTGRES_PASSWORD: *password
    healthcheck:
      # Over TCP, since the server that sets up a new database listens on a socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=fleetup]
      interval: 5s
      start_period: 60s
    volumes:
      - postgres:/var/lib/postgresql/data
    tmpfs:
      - /tmp
      - /var/run/postgresql:uid=999,gid=999

  prometheus:
    restart: unless-stopped
    volumes:
      - ./config/ha/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      # Keeps the demo's series out of your graphs.
      - metrics:/prometheus

  grafana:
    restart: unless-stopped

volumes:
  postgres:
  metrics:
