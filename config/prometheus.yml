# For docker-compose.yml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alert rules expect this job name.
  - job_name: fleetup
    static_configs:
      - targets: ["fleetup:9480"]
