groups:
  - name: kiln
    rules:
      - alert: KilnDown
        expr: up{job="kiln"} == 0 or absent(up{job="kiln"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.instance `The server` }} does not answer. See `kiln status --live` and `kiln logs`."

      # The gauges come from the engine, so they freeze with it. One that stopped while it was idle shows only in
      # the requests that are given up. A long prompt makes no token for a while, but it does fill the KV cache.
      - alert: KilnWedged
        expr: |
          sum by (instance) (increase(vllm:generation_tokens_total{job="kiln"}[1m])) == 0
          and sum by (instance) (changes(vllm:kv_cache_usage_perc{job="kiln"}[1m])) == 0
          and on (instance) up{job="kiln"} == 1
          and on (instance) (
            vllm:num_requests_running{job="kiln"} + vllm:num_requests_waiting{job="kiln"} > 0
            or increase(http_requests_total{
              job="kiln", status!="4xx", handler=~"/v1/(completions|chat/completions|responses|messages)"
            }[1m]) > 0
          )
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is wedged: it has requests, and makes no token."

      - alert: KilnFeatureInactive
        expr: kiln_feature_active{job="kiln"} == 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs without {{ $labels.feature }}: {{ $labels.reason }}"

      - alert: KilnPreemptions
        expr: sum by (instance) (increase(vllm:num_preemptions_total{job="kiln"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has preempted requests, as its KV cache is full."

      # Each share is held against that of the whole job over the day before, so a new release or pod is compared
      # with the ones before it. Too little traffic says nothing.
      - alert: KilnPrefixCacheHitsFell
        expr: |
          sum by (instance) (increase(vllm:prefix_cache_hits_total{job="kiln"}[30m]))
            / (sum by (instance) (increase(vllm:prefix_cache_queries_total{job="kiln"}[30m])) > 1e6)
          < 0.8 * scalar(
            sum(increase(vllm:prefix_cache_hits_total{job="kiln"}[1d] offset 30m))
              / sum(increase(vllm:prefix_cache_queries_total{job="kiln"}[1d] offset 30m))
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} finds a fifth less of its prompts in the prefix cache than is usual."

      - alert: KilnDraftAcceptanceFell
        expr: |
          sum by (instance) (increase(vllm:spec_decode_num_accepted_tokens_total{job="kiln"}[30m]))
            / (sum by (instance) (increase(vllm:spec_decode_num_draft_tokens_total{job="kiln"}[30m])) > 1e4)
          < 0.8 * scalar(
            sum(increase(vllm:spec_decode_num_accepted_tokens_total{job="kiln"}[1d] offset 30m))
              / sum(increase(vllm:spec_decode_num_draft_tokens_total{job="kiln"}[1d] offset 30m))
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} accepts a fifth less of its draft tokens than is usual."
