# For prometheus-adapter's configuration: each pod's mean time in the queue, over the last minute.
rules:
  - seriesQuery: 'tindra_queue_duration_seconds_sum{namespace!="",pod!=""}'
    resources:
      overrides:
        namespace: { resource: namespace }
        pod: { resource: pod }
    name:
      as: tindra_mean_queue_seconds
    # A pod without requests has waited for no time, rather than for 0 / 0.
    metricsQuery: >-
      sum by (<<.GroupBy>>) (rate(tindra_queue_duration_seconds_sum{<<.LabelMatchers>>}[1m])) /
      clamp_min(sum by (<<.GroupBy>>) (rate(tindra_queue_duration_seconds_count{<<.LabelMatchers>>}[1m])), 0.001)
