# For `promtool test rules`. Each alert has a node that must set it off and one that must not.
rule_files: [rules.yaml]
tests:
  - name: a target that stays down, but not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="kproxy", instance="bad"}', values: 0x20}
      - {series: 'up{job="kproxy", instance="good"}', values: 1x17 0 0 0}
    alert_rule_test:
      - {eval_time: 20m, alertname: KproxyAbsent}
      - eval_time: 20m
        alertname: KproxyDown
        exp_alerts:
          - exp_labels: {job: kproxy, instance: bad, severity: critical}
            exp_annotations: {summary: kproxy on bad cannot be scraped.}

  - name: no target at all
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: KproxyAbsent
        exp_alerts:
          - exp_labels: {job: kproxy, severity: critical}
            exp_annotations: {summary: Prometheus finds no kproxy to scrape.}

  - name: a change that waits, but neither a quiet node nor a busy one
    interval: 1m
    input_series:
      - series: kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="kproxy", instance="bad", ip_family="IPv4"}
        values: 1x20
      - series: kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="kproxy", instance="bad", ip_family="IPv4"}
        values: 2x20
      - series: kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="kproxy", instance="quiet", ip_family="IPv4"}
        values: 2x20
      - series: kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="kproxy", instance="quiet", ip_family="IPv4"}
        values: 1x20
      - series: kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="kproxy", instance="busy", ip_family="IPv4"}
        values: 0+60x20
      - series: kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="kproxy", instance="busy", ip_family="IPv4"}
        values: 1+60x20
    alert_rule_test:
      - eval_time: 20m
        alertname: KproxySyncStale
        exp_alerts:
          - exp_labels: {job: kproxy, instance: bad, ip_family: IPv4, severity: critical}
            exp_annotations: {summary: Changes are not reaching the IPv4 rules on bad.}

  - name: syncs that keep failing in either mode, but not one failure
    interval: 1m
    input_series:
      - series: kubeproxy_sync_proxy_rules_nftables_sync_failures_total{job="kproxy", instance="a", ip_family="IPv4"}
        values: 0+1x20
      - series: kubeproxy_sync_proxy_rules_iptables_restore_failures_total{job="kproxy", instance="b", ip_family="IPv6"}
        values: 0+1x20
      - series: kubeproxy_sync_proxy_rules_nftables_sync_failures_total{job="kproxy", instance="good", ip_family="IPv4"}
        values: 0x17 1 1 1
    alert_rule_test:
      - eval_time: 20m
        alertname: KproxySyncsFailing
        exp_alerts:
          - exp_labels: {job: kproxy, instance: a, ip_family: IPv4, severity: warning}
            exp_annotations: {summary: IPv4 syncs keep failing on a.}
          - exp_labels: {job: kproxy, instance: b, ip_family: IPv6, severity: warning}
            exp_annotations: {summary: IPv6 syncs keep failing on b.}

  - name: a node that has never synced
    interval: 1m
    input_series:
      - series: kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="kproxy", instance="new", ip_family="IPv4"}
        values: 0x10
    alert_rule_test:
      - eval_time: 10m
        alertname: KproxySyncStale
        exp_alerts:
          - exp_labels: {job: kproxy, instance: new, ip_family: IPv4, severity: critical}
            exp_annotations: {summary: Changes are not reaching the IPv4 rules on new.}

  - name: a Service whose rules stay refused
    interval: 1m
    input_series:
      - {series: 'kproxy_services_set_aside{job="kproxy", instance="bad"}', values: 1x20}
      - {series: 'kproxy_services_set_aside{job="kproxy", instance="good"}', values: 0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: KproxyServicesSetAside
        exp_alerts:
          - exp_labels: {job: kproxy, instance: bad, severity: warning}
            exp_annotations: {summary: The kernel on bad refuses the rules of some Services.}

  - name: a Service past a limit, on every node
    interval: 1m
    input_series:
      - {series: 'kproxy_services_over_limit{job="kproxy", instance="a", ip_family="IPv4"}', values: 1x20}
      - {series: 'kproxy_services_over_limit{job="kproxy", instance="b", ip_family="IPv4"}', values: 1x20}
      - {series: 'kproxy_services_over_limit{job="kproxy", instance="a", ip_family="IPv6"}', values: 0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: KproxyServicesOverLimit
        exp_alerts:
          - exp_labels: {ip_family: IPv4, severity: warning}
            exp_annotations: {summary: "Some IPv4 Services are past a size limit, and served only in part."}

  - name: a silent API server, but not an idle one
    interval: 1m
    input_series:
      - series: kproxy_api_staleness_seconds{job="kproxy", instance="bad", resource="services"}
        values: 0+60x20
      - series: kproxy_api_staleness_seconds{job="kproxy", instance="bad", resource="nodes"}
        values: 0+60x20
      - series: kproxy_api_staleness_seconds{job="kproxy", instance="good", resource="services"}
        values: 65x20
    alert_rule_test:
      - eval_time: 20m
        alertname: KproxyApiServerLost
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: kproxy on bad hears nothing from the API server.}

  - name: no local endpoint under the internal policy, but not under the external one
    interval: 1m
    input_series:
      - series: kubeproxy_sync_proxy_rules_no_local_endpoints_total{job="kproxy", instance="bad", traffic_policy="internal"}
        values: 1x20
      - series: kubeproxy_sync_proxy_rules_no_local_endpoints_total{job="kproxy", instance="good", traffic_policy="external"}
        values: 1x20
    alert_rule_test:
      - eval_time: 20m
        alertname: KproxyNoLocalEndpoints
        exp_alerts:
          - exp_labels: {job: kproxy, instance: bad, traffic_policy: internal, severity: warning}
            exp_annotations:
              summary: "bad drops traffic to a Service with internalTrafficPolicy: Local."

  - name: a conntrack table that fills, but not one with room or with no limit
    interval: 1m
    input_series:
      - {series: 'kproxy_conntrack_entries{job="kproxy", instance="bad"}', values: 80x15 99x5}
      - {series: 'kproxy_conntrack_entries_limit{job="kproxy", instance="bad"}', values: 100x21}
      - {series: 'kproxy_conntrack_entries{job="kproxy", instance="good"}', values: 70x21}
      - {series: 'kproxy_conntrack_entries_limit{job="kproxy", instance="good"}', values: 100x21}
      - {series: 'kproxy_conntrack_entries{job="kproxy", instance="unlimited"}', values: 70x21}
      - {series: 'kproxy_conntrack_entries_limit{job="kproxy", instance="unlimited"}', values: 0x21}
    alert_rule_test:
      - {eval_time: 15m, alertname: KproxyConntrackFull}
      - eval_time: 15m
        alertname: KproxyConntrackFilling
        exp_alerts:
          - exp_labels: {job: kproxy, instance: bad, severity: warning}
            exp_annotations: {summary: The conntrack table on bad is over 75% full.}
      - eval_time: 20m
        alertname: KproxyConntrackFull
        exp_alerts:
          - exp_labels: {job: kproxy, instance: bad, severity: critical}
            exp_annotations: {summary: The conntrack table on bad is about to drop new connections.}

  - name: repairs that go on, but not those of one reload
    interval: 1m
    input_series:
      - {series: 'kproxy_rule_repairs_total{job="kproxy", instance="bad", cause="edit"}', values: 0+1x40}
      - {series: 'kproxy_rule_repairs_total{job="kproxy", instance="good", cause="flush"}', values: 0x33 4x6}
    alert_rule_test:
      - eval_time: 40m
        alertname: KproxyRulesKeepChanging
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: Another program keeps changing kproxy's rules on bad.}

  - name: an ejection that lasts, but not one that ends with a dead node's pods
    interval: 1m
    input_series:
      - {series: 'kproxy_endpoints_ejected{job="kproxy", instance="bad"}', values: 2x10}
      - {series: 'kproxy_endpoints_ejected{job="kproxy", instance="good"}', values: 0x8 2x2}
    alert_rule_test:
      - eval_time: 10m
        alertname: KproxyEndpointsEjected
        exp_alerts:
          - exp_labels: {job: kproxy, instance: bad, severity: warning}
            exp_annotations: {summary: Endpoints that are ready fail the clients of bad.}

  - name: conntrack drops that go on, but not a few
    interval: 1m
    input_series:
      - {series: 'kproxy_conntrack_drops_total{job="kproxy", instance="bad"}', values: 0+600x15}
      - {series: 'kproxy_conntrack_drops_total{job="kproxy", instance="good"}', values: 0+5x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: KproxyConntrackDropping
        exp_alerts:
          - exp_labels: {job: kproxy, instance: bad, severity: critical}
            exp_annotations: {summary: conntrack on bad drops new connections.}

  - name: a Service that fails, is retried and is slow, but not one with a rollout's few of each
    interval: 1m
    input_series:
      - series: 'kproxy_service_connections_total{job="kproxy", namespace="n", service="bad", port="80"}'
        values: 0+600x40
      - series: 'kproxy_service_failed_connections_total{job="kproxy", namespace="n", service="bad", port="80", reason="refused"}'
        values: 0+200x40
      - series: 'kproxy_service_saved_connections_total{job="kproxy", namespace="n", service="bad", port="80"}'
        values: 0+1x40
      - series: 'kproxy_service_handshake_seconds_count{job="kproxy", namespace="n", service="bad", port="80"}'
        values: 0+100x40
      - series: 'kproxy_service_handshake_seconds_bucket{job="kproxy", namespace="n", service="bad", port="80", le="0.5"}'
        values: 0+70x40
      - series: 'kproxy_service_connections_total{job="kproxy", namespace="n", service="good", port="80"}'
        values: 0+600x40
      - series: 'kproxy_service_failed_connections_total{job="kproxy", namespace="n", service="good", port="80", reason="refused"}'
        values: 0+10x40
      - series: 'kproxy_service_saved_connections_total{job="kproxy", namespace="n", service="good", port="80"}'
        values: 0x36 9x3
      - series: 'kproxy_service_handshake_seconds_count{job="kproxy", namespace="n", service="good", port="80"}'
        values: 0+100x40
      - series: 'kproxy_service_handshake_seconds_bucket{job="kproxy", namespace="n", service="good", port="80", le="0.5"}'
        values: 0+99x40
    alert_rule_test:
      - eval_time: 40m
        alertname: KproxyServiceFailing
        exp_alerts:
          - exp_labels: {namespace: "n", service: bad, port: "80", severity: warning}
            exp_annotations: {summary: "Connections to n/bad:80 fail."}
      - eval_time: 40m
        alertname: KproxyServiceRetrying
        exp_alerts:
          - exp_labels: {namespace: "n", service: bad, port: "80", severity: info}
            exp_annotations: {summary: "Retries hide a failing endpoint of n/bad:80."}
      - eval_time: 40m
        alertname: KproxyServiceSlowHandshakes
        exp_alerts:
          - exp_labels: {namespace: "n", service: bad, port: "80", severity: warning}
            exp_annotations: {summary: "Connections to n/bad:80 are slow to open."}
