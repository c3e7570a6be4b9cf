# prometheus --config.file=prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  # The rules and the dashboard look for this job's name. /metrics needs no key.
  - job_name: kiln
    static_configs:
      - targets: ["127.0.0.1:8000"]
