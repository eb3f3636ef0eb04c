# Scrapes `sayso serve --metrics-port 8080` on this machine. Paths are relative to this file.
global:
  scrape_interval: 15s
rule_files:
  - ../helm/sayso/alerts.yaml
scrape_configs:
  - job_name: sayso
    static_configs:
      - targets: [127.0.0.1:8080]
    authorization:
      credentials_file: ray-token
    # Ray puts ray_ before every name, and vLLM calls the model's label model_name.
    metric_relabel_configs:
      - {source_labels: [__name__], regex: "ray_((?:sayso|vllm)_.+)", target_label: __name__, action: replace}
      - {source_labels: [model_name], regex: "(.+)", target_label: model, action: replace}
