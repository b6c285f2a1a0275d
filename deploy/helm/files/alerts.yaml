# Every router repeats the nodes' series and the fleet's, so those take a max; requests are summed over routers.
# Grouping by namespace keeps clusters apart, and changes nothing where that label is absent.
# The job matcher on vllm: series keeps vLLM's own servers out.
groups:
  - name: pdserve
    rules:
      - alert: PdserveNoRouter
        # Not up == 0, since a router whose pod is gone is no longer a target.
        expr: count by (namespace) (up{job=~"pdserve.*"}) unless count by (namespace) (pdserve:leader)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No router answers Prometheus.
          runbook_url: docs/reference/runbook.md#pdservenorouter

      - alert: PdserveNoReadyNode
        expr: max by (namespace) (pdserve:nodes{state="ready"}) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No router has a ready node.
          runbook_url: docs/reference/runbook.md#pdservenoreadynode

      - alert: PdserveRequestsFailing
        # `or` and not `+`, since there is no series of successes until the first one.
        expr: |
          sum by (namespace) (rate(pdserve:request_failures_total[5m]))
          / sum by (namespace) (
            rate(pdserve:request_failures_total[5m]) or rate(vllm:request_success_total{job=~"pdserve.*"}[5m])
          ) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
          runbook_url: docs/reference/runbook.md#pdserverequestsfailing

      - alert: PdserveNodesMissing
        expr: |
          max by (namespace, role) (pdserve:wanted_nodes)
          - max by (namespace, role) (pdserve:nodes{state="ready"}) > 0
        # Long enough for a new pod to load its model.
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "Ready {{ $labels.role }} nodes are {{ $value }} short of the wanted count."
          runbook_url: docs/reference/runbook.md#pdservenodesmissing

      - alert: PdserveNodesDying
        # Three or more. increase() extrapolates, so two losses come to a little over 2.
        expr: max by (namespace) (increase(pdserve:node_losses_total[30m])) > 2.5
        labels:
          severity: warning
        annotations:
          summary: 'Nodes were lost {{ $value | printf "%.0f" }} times in 30 minutes.'
          runbook_url: docs/reference/runbook.md#pdservenodesdying

      - alert: PdserveSlowFirstToken
        expr: |
          histogram_quantile(
            0.95, sum by (namespace, le) (rate(vllm:time_to_first_token_seconds_bucket{job=~"pdserve.*"}[5m]))
          ) > 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: One request in 20 waits over {{ $value | humanizeDuration }} for its first token.
          runbook_url: docs/reference/runbook.md#pdserveslowfirsttoken

      - alert: PdserveKvPoolFull
        expr: max by (namespace, node) (avg_over_time(vllm:kv_cache_usage_perc{job=~"pdserve.*"}[5m])) > 0.95
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} uses {{ $value | humanizePercentage }} of its KV pool."
          runbook_url: docs/reference/runbook.md#pdservekvpoolfull

      - alert: PdserveLoansFailing
        expr: max by (namespace, node) (rate(pdserve:loan_failures_total[5m])) > 0
        # Longer than the window, so that the loans lost with one node do not set it off.
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} keeps failing to read KV from other nodes, and computes it instead."
          runbook_url: docs/reference/runbook.md#pdserveloansfailing
