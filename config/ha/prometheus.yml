# For docker-compose.ha.yml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alert rules expect this job name. Only the leader exports the fleet's series, so both daemons are scraped.
  - job_name: fleetup
    static_configs:
      - targets: ["fleetup:9480", "fleetup-2:9480"]
