# For docker-compose.yml: scrapes a daemon on this machine.
scrape_configs:
  - job_name: fleetup
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9480"]
