version: 1
keys:
  - key: sk-sample-open
  - name: search-team
    key: sk-sample-limited
    requests_per_minute: 1
    tokens_per_minute: 200000
