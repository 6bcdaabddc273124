# Without the Prometheus Operator, use what is under `spec` as a rule file.
# Put the address of your copy of the docs in front of each runbook_url.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kproxy
  namespace: kube-system
spec:
  groups:
    - name: kproxy
      rules:
        - alert: KproxyDown
          expr: up{job="kproxy"} == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: kproxy on {{ $labels.instance }} cannot be scraped.
            runbook_url: docs/troubleshooting.md#kproxydown

        - alert: KproxyAbsent
          expr: absent(up{job="kproxy"})
          for: 15m
          labels: {severity: critical}
          annotations:
            summary: Prometheus finds no kproxy to scrape.
            runbook_url: docs/troubleshooting.md#kproxyabsent

        # An old sync alone is no fault: a quiet cluster needs none.
        # The last line finds a node that has never synced.
        - alert: KproxySyncStale
          expr: |
            time() - kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="kproxy"} > 120
            and kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds
              > kubeproxy_sync_proxy_rules_last_timestamp_seconds
            or kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="kproxy"}
              unless kubeproxy_sync_proxy_rules_last_timestamp_seconds
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Changes are not reaching the {{ $labels.ip_family }} rules on {{ $labels.instance }}.
            runbook_url: docs/troubleshooting.md#kproxysyncstale

        - alert: KproxySyncsFailing
          expr: |
            rate(kubeproxy_sync_proxy_rules_nftables_sync_failures_total{job="kproxy"}[5m]) > 0
            or rate(kubeproxy_sync_proxy_rules_iptables_restore_failures_total{job="kproxy"}[5m]) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.ip_family }} syncs keep failing on {{ $labels.instance }}."
            runbook_url: docs/troubleshooting.md#kproxysyncsfailing

        - alert: KproxyServicesSetAside
          expr: kproxy_services_set_aside{job="kproxy"} > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The kernel on {{ $labels.instance }} refuses the rules of some Services.
            runbook_url: docs/troubleshooting.md#kproxyservicessetaside

        # Every node serves the same part of such a Service, so one alert stands for all of them.
        - alert: KproxyServicesOverLimit
          expr: max by (ip_family) (kproxy_services_over_limit{job="kproxy"}) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Some {{ $labels.ip_family }} Services are past a size limit, and served only in part.
            runbook_url: docs/troubleshooting.md#kproxyservicesoverlimit

        # On a quiet cluster this metric rises to about 50 between the renewals of a watch.
        - alert: KproxyApiServerLost
          expr: max by (instance) (kproxy_api_staleness_seconds{job="kproxy"}) > 180
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: kproxy on {{ $labels.instance }} hears nothing from the API server.
            runbook_url: docs/troubleshooting.md#kproxyapiserverlost

        # Only the internal policy: load balancers avoid a node that has no endpoint for them.
        - alert: KproxyNoLocalEndpoints
          expr: |
            kubeproxy_sync_proxy_rules_no_local_endpoints_total{job="kproxy", traffic_policy="internal"} > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} drops traffic to a Service with internalTrafficPolicy: Local."
            runbook_url: docs/troubleshooting.md#kproxynolocalendpoints

        - alert: KproxyConntrackFilling
          expr: kproxy_conntrack_entries{job="kproxy"} / (kproxy_conntrack_entries_limit > 0) > 0.75
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The conntrack table on {{ $labels.instance }} is over 75% full.
            runbook_url: docs/troubleshooting.md#kproxyconntrackfilling

        - alert: KproxyConntrackFull
          expr: kproxy_conntrack_entries{job="kproxy"} / (kproxy_conntrack_entries_limit > 0) > 0.95
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: The conntrack table on {{ $labels.instance }} is about to drop new connections.
            runbook_url: docs/troubleshooting.md#kproxyconntrackfull

        # Two datagrams of one new flow can race, so a few drops are normal.
        - alert: KproxyConntrackDropping
          expr: rate(kproxy_conntrack_drops_total{job="kproxy"}[5m]) > 1
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: conntrack on {{ $labels.instance }} drops new connections.
            runbook_url: docs/troubleshooting.md#kproxyconntrackdropping

        # One reload of a firewall is a few repairs within seconds, and is over before `for` is.
        - alert: KproxyRulesKeepChanging
          expr: sum by (instance) (increase(kproxy_rule_repairs_total{job="kproxy"}[10m])) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Another program keeps changing kproxy's rules on {{ $labels.instance }}.
            runbook_url: docs/troubleshooting.md#kproxyruleskeepchanging

        # A dead node's pods leave their Services within a minute. What lasts is a network fault.
        - alert: KproxyEndpointsEjected
          expr: kproxy_endpoints_ejected{job="kproxy"} > 0
          for: 3m
          labels: {severity: warning}
          annotations:
            summary: Endpoints that are ready fail the clients of {{ $labels.instance }}.
            runbook_url: docs/troubleshooting.md#kproxyendpointsejected

        # The rest need --service-metrics.
        - alert: KproxyServiceFailing
          expr: |
            sum by (namespace, service, port) (rate(kproxy_service_failed_connections_total{job="kproxy"}[5m]))
            > 0.1 + 0.05 * sum by (namespace, service, port) (rate(kproxy_service_connections_total{job="kproxy"}[5m]))
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Connections to {{ $labels.namespace }}/{{ $labels.service }}:{{ $labels.port }} fail.
            runbook_url: docs/troubleshooting.md#kproxyservicefailing

        - alert: KproxyServiceRetrying
          expr: |
            sum by (namespace, service, port) (rate(kproxy_service_saved_connections_total{job="kproxy"}[5m])) > 0
          for: 30m
          labels: {severity: info}
          annotations:
            summary: Retries hide a failing endpoint of {{ $labels.namespace }}/{{ $labels.service }}:{{ $labels.port }}.
            runbook_url: docs/troubleshooting.md#kproxyserviceretrying

        - alert: KproxyServiceSlowHandshakes
          expr: |
            sum by (namespace, service, port) (rate(kproxy_service_handshake_seconds_bucket{job="kproxy", le="0.5"}[5m]))
            < 0.9 * sum by (namespace, service, port) (rate(kproxy_service_handshake_seconds_count{job="kproxy"}[5m]))
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Connections to {{ $labels.namespace }}/{{ $labels.service }}:{{ $labels.port }} are slow to open.
            runbook_url: docs/troubleshooting.md#kproxyserviceslowhandshakes
