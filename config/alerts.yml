# Example alerts for Prometheus. They expect the proxies' /metrics under job="shardgate".
groups:
  - name: shardgate
    rules:
      - alert: ShardgateProxyDown
        expr: up{job="shardgate"} == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} doesn't answer. Drivers use the other proxies in their URI."

      - alert: ShardgateShardOutOfReach
        expr: shardgate_lease_seconds == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} can't use {{ $labels.shard }}. `shardgate status` gives the cause."

      - alert: ShardgateRequestsFailing
        expr: >
          sum by (instance) (rate(shardgate_request_failures_total[5m]))
          / sum by (instance) (rate(shardgate_request_seconds_count[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of the requests on {{ $labels.instance }} fail."

      - alert: ShardgateShardSlow
        expr: histogram_quantile(0.99, sum by (shard, le) (rate(shardgate_shard_request_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.shard }} takes over 250 ms for one request in a hundred. Run `shardgate doctor`, and read the slow log."

      - alert: ShardgateMemberLagging
        expr: max by (shard) (shardgate_shard_lag_seconds) > 10
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A secondary of {{ $labels.shard }} lags by over 10 s. `shardgate doctor` names it."

      - alert: ShardgateClockOff
        expr: abs(shardgate_shard_clock_lead_seconds) > 5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The clocks of {{ $labels.instance }} and the primary of {{ $labels.shard }} differ by over 5 s. Run `shardgate doctor`."

      - alert: ShardgatePoolFull
        expr: shardgate_pool_connections_busy >= ignoring (shard) group_left shardgate_pool_connections_max
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Requests on {{ $labels.instance }} wait for a connection to {{ $labels.shard }}."

      - alert: ShardgateClientsNearLimit
        expr: shardgate_client_connections > 0.9 * shardgate_client_connections_max
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has 90% of max_connections."

      - alert: ShardgateHoldsAreLong
        expr: >
          (sum(shardgate_held_requests) > 0 or sum(rate(shardgate_hold_wait_seconds_count[5m])) > 0)
          and min(min_over_time(shardgate_holds[1m])) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A job keeps requests waiting. See `shardgate status`."

      - alert: ShardgateMovesFailing
        expr: sum(increase(shardgate_moves_total{outcome="failed"}[30m])) > 3
        labels: { severity: warning }
        annotations:
          summary: "Moves keep failing. Run `shardgate doctor`."

      - alert: ShardgateDeleteBlocked
        expr: max(shardgate_deletes_blocked) > 0
        labels: { severity: critical }
        annotations:
          summary: "A client may be writing to a shard around the proxies. See `shardgate moves`."

      - alert: ShardgateDirectClient
        expr: max by (shard, host, app_name) (shardgate_direct_clients) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app_name }} at {{ $labels.host }} uses a sharded collection on {{ $labels.shard }} itself, so its moves wait. See `shardgate status`."

      - alert: ShardgateTransactionPartial
        expr: sum(increase(shardgate_commit_recoveries_total{outcome="conflicted"}[1d])) > 0
        labels: { severity: critical }
        annotations:
          summary: "A committed transaction lacks some of its writes. `shardgate doctor` names the collections, and `shardgate saved` has the versions."

      - alert: ShardgateCommitInDoubt
        expr: max by (shard) (shardgate_commit_doubt_seconds) > 30
        labels: { severity: critical }
        annotations:
          summary: "A transaction has yet to finish on {{ $labels.shard }}, so writes to its collections wait. `shardgate status` names the shard that it waits for."

      - alert: ShardgateClockSkew
        expr: max by (shard) (shardgate_shard_clock_skewed) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The clock of {{ $labels.shard }} is too far ahead to share transactions, snapshots or change streams. Run `shardgate doctor`."
