# For docker-compose.ha.yml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alert rules know the daemons by this name. Only the leader has the fleet's series, so both are scraped.
  - job_name: fleetup
    static_configs:
      - targets: ["fleetup:9480", "fleetup-2:9480"]
