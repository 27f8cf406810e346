# Swaps the demo for your own clusters. See docs/how-to/deploy.md.
#
#   export COMPOSE_FILE=docker-compose.yml:docker-compose.fleet.yml
#   export FLEET_DIR=~/fleet FLEET_KUBECONFIG=~/.kube/config FLEET_UID=$(id -u)
#   docker compose up --detach
#   docker compose exec fleetup cat /var/lib/fleetup/state/token   # what the web page asks for

services:
  fleetup:
    command: [run]
    restart: unless-stopped
    # A kubeconfig is readable by its owner alone. The group is the image's, which may write to the volume.
    user: "${FLEET_UID:?set it to the user id that owns the kubeconfig}:65532"
    environment:
      KUBECONFIG: /run/secrets/kubeconfig
      # Commands find the daemon, and the token that it made, in the state folder.
      FLEETUP_SERVER: ""
      FLEETUP_TOKEN_FILE: ""
    volumes:
      # This takes the place of the demo's settings and token. It is a folder, so that an editor's rename is seen.
      - type: bind
        source: ${FLEET_DIR:?set it to the folder that holds fleet.yaml}
        target: /etc/fleetup
        read_only: true
      - type: bind
        source: ${FLEET_KUBECONFIG:?set it to a kubeconfig file}
        target: /run/secrets/kubeconfig
        read_only: true
      - state:/var/lib/fleetup

  prometheus:
    restart: unless-stopped
    volumes:
      # Keeps the demo's series out of your graphs.
      - metrics:/prometheus

  grafana:
    restart: unless-stopped

volumes:
  state:
  metrics:
