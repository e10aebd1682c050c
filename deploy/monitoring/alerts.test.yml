# For `promtool test rules`. Each alert fires for the job `bonafide-bad`, and stays quiet for `bonafide-good`.
rule_files: [alerts.yml]
evaluation_interval: 30s
tests:
  - name: BonafideDown
    interval: 1m
    input_series:
      - series: 'up{job="bonafide-bad"}'
        values: 0x30
      - series: 'up{job="bonafide-good"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideDown",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideNotReady
    interval: 1m
    input_series:
      - series: 'bonafide_ready{job="bonafide-bad"}'
        values: 0x30
      - series: 'bonafide_ready{job="bonafide-good"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideNotReady",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideClockSkew
    interval: 1m
    input_series:
      - series: 'bonafide_server_node_skew_seconds{job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_server_node_skew_seconds{job="bonafide-good"}'
        values: 1x30
      - series: 'bonafide_server_edge_skew_seconds{trust_domain="b.example",job="bonafide-bad"}'
        values: -30x30
      - series: 'bonafide_server_edge_skew_seconds{trust_domain="b.example",job="bonafide-good"}'
        values: -1x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideClockSkew",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideStoreFailing
    interval: 1m
    input_series:
      - series: 'bonafide_server_store_failing{job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_server_store_failing{job="bonafide-good"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideStoreFailing",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideHeartbeatLate
    interval: 1m
    input_series:
      - series: 'bonafide_server_store_age_seconds{job="bonafide-bad"}'
        values: 160x30
      - series: 'bonafide_server_store_age_seconds{job="bonafide-good"}'
        values: 30x30
      - series: 'bonafide_server_revocation_bound_seconds{job="bonafide-bad"}'
        values: 300x30
      - series: 'bonafide_server_revocation_bound_seconds{job="bonafide-good"}'
        values: 300x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideHeartbeatLate",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideCannotSign
    interval: 1m
    input_series:
      - series: 'bonafide_server_can_sign{job="bonafide-bad"}'
        values: 0x30
      - series: 'bonafide_server_can_sign{job="bonafide-good"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideCannotSign",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideJournalFailing
    interval: 1m
    input_series:
      - series: 'bonafide_server_journal_failing{job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_server_journal_failing{job="bonafide-good"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideJournalFailing",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideBackupFailing
    interval: 1m
    input_series:
      - series: 'bonafide_server_backup_failing{job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_server_backup_failing{job="bonafide-good"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideBackupFailing",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideAuditTrailBroken
    interval: 1m
    input_series:
      - series: 'bonafide_server_audit_break_timestamp_seconds{job="bonafide-bad"}'
        values: 60x30
      - series: 'bonafide_server_audit_break_timestamp_seconds{job="bonafide-good"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideAuditTrailBroken",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideReplicaCloned
    interval: 1m
    input_series:
      - series: 'bonafide_server_twin{job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_server_twin{job="bonafide-good"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideReplicaCloned",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideStoreWentBack
    interval: 1m
    input_series:
      - series: 'bonafide_server_agents_ahead_total{job="bonafide-bad"}'
        values: 0+5x30
      - series: 'bonafide_server_agents_ahead_total{job="bonafide-good"}'
        values: 5x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideStoreWentBack",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideOverloaded
    interval: 1m
    input_series:
      - series: 'bonafide_server_turned_away_total{job="bonafide-bad"}'
        values: 0+5x30
      - series: 'bonafide_server_turned_away_total{job="bonafide-good"}'
        values: 0 50 100x28
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideOverloaded",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideIssuanceSlow
    interval: 1m
    input_series:
      - series: 'bonafide_server_issuance_seconds_bucket{profile="x509",le="1.0",job="bonafide-bad"}'
        values: 0+90x30
      - series: 'bonafide_server_issuance_seconds_bucket{profile="x509",le="1.0",job="bonafide-good"}'
        values: 0+100x30
      - series: 'bonafide_server_issuance_seconds_bucket{profile="x509",le="2.5",job="bonafide-bad"}'
        values: 0+100x30
      - series: 'bonafide_server_issuance_seconds_bucket{profile="x509",le="2.5",job="bonafide-good"}'
        values: 0+100x30
      - series: 'bonafide_server_issuance_seconds_bucket{profile="x509",le="+Inf",job="bonafide-bad"}'
        values: 0+100x30
      - series: 'bonafide_server_issuance_seconds_bucket{profile="x509",le="+Inf",job="bonafide-good"}'
        values: 0+100x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideIssuanceSlow",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideAttestationsFailing
    interval: 1m
    input_series:
      - series: 'bonafide_server_failed_attestations_total{job="bonafide-bad"}'
        values: 0+5x30
      - series: 'bonafide_server_failed_attestations_total{job="bonafide-good"}'
        values: 0 1x29
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideAttestationsFailing",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideNodesLagging
    interval: 1m
    input_series:
      - series: 'bonafide_server_lagging_nodes{job="bonafide-bad"}'
        values: 3x30
      - series: 'bonafide_server_lagging_nodes{job="bonafide-good"}'
        values: 0x18 3 3 3 0x9
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideNodesLagging",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideClusterWatchLate
    interval: 1m
    input_series:
      - series: 'bonafide_server_cluster_age_seconds{cluster="c",job="bonafide-bad"}'
        values: 200x30
      - series: 'bonafide_server_cluster_age_seconds{cluster="c",job="bonafide-good"}'
        values: 20x30
      - series: 'bonafide_server_revocation_bound_seconds{job="bonafide-bad"}'
        values: 300x30
      - series: 'bonafide_server_revocation_bound_seconds{job="bonafide-good"}'
        values: 300x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideClusterWatchLate",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideRotationHeld
    interval: 1m
    input_series:
      - series: 'bonafide_server_rotation_overdue{purpose="x509",job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_server_rotation_overdue{purpose="x509",job="bonafide-good"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideRotationHeld",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideKeyExpiring
    interval: 1m
    input_series:
      - series: 'bonafide_server_key_expiry_timestamp_seconds{purpose="x509",job="bonafide-bad"}'
        values: 80000x30
      - series: 'bonafide_server_key_expiry_timestamp_seconds{purpose="x509",job="bonafide-good"}'
        values: 2000000x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideKeyExpiring",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideClusterRotationHeld
    interval: 1m
    input_series:
      - series: 'bonafide_server_ksa_step_seconds{cluster="c",job="bonafide-bad"}'
        values: 22000x30
      - series: 'bonafide_server_ksa_step_seconds{cluster="c",job="bonafide-good"}'
        values: 3600x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideClusterRotationHeld",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideClusterTargetFailing
    interval: 1m
    input_series:
      - series: 'bonafide_server_ksa_failing_targets{cluster="c",job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_server_ksa_failing_targets{cluster="c",job="bonafide-good"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideClusterTargetFailing",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideSignerLagging
    interval: 1m
    input_series:
      - series: 'bonafide_server_ksa_lagging_signers{cluster="c",job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_server_ksa_lagging_signers{cluster="c",job="bonafide-good"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideSignerLagging",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideSignerDisconnected
    interval: 1m
    input_series:
      - series: 'bonafide_ksa_connected{job="bonafide-bad"}'
        values: 0x30
      - series: 'bonafide_ksa_connected{job="bonafide-good"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideSignerDisconnected",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafidePartnerLate
    interval: 1m
    input_series:
      - series: 'bonafide_server_edge_age_seconds{trust_domain="b.example",job="bonafide-bad"}'
        values: 160x30
      - series: 'bonafide_server_edge_age_seconds{trust_domain="b.example",job="bonafide-good"}'
        values: 60x30
      - series: 'bonafide_server_edge_bound_seconds{trust_domain="b.example",job="bonafide-bad"}'
        values: 300x30
      - series: 'bonafide_server_edge_bound_seconds{trust_domain="b.example",job="bonafide-good"}'
        values: 300x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafidePartnerLate",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafidePartnerNotFresh
    interval: 1m
    input_series:
      - series: 'bonafide_server_edge_state{trust_domain="b.example",state="fresh",job="bonafide-bad"}'
        values: 0x30
      - series: 'bonafide_server_edge_state{trust_domain="b.example",state="fresh",job="bonafide-good"}'
        values: 1x30
      - series: 'bonafide_server_edge_state{trust_domain="b.example",state="stale",job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_server_edge_state{trust_domain="b.example",state="stale",job="bonafide-good"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafidePartnerNotFresh",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafidePartnerBundleExpiring
    interval: 1m
    input_series:
      - series: 'bonafide_server_edge_expiry_timestamp_seconds{trust_domain="b.example",job="bonafide-bad"}'
        values: 500000x30
      - series: 'bonafide_server_edge_expiry_timestamp_seconds{trust_domain="b.example",job="bonafide-good"}'
        values: 2000000x30
      - series: 'bonafide_server_edge_expiry_timestamp_seconds{trust_domain="polled.example",job="bonafide-bad"}'
        values: 3600x30
      - series: 'bonafide_server_edge_expiry_timestamp_seconds{trust_domain="polled.example",job="bonafide-good"}'
        values: 3600x30
      - series: 'bonafide_server_edge_age_seconds{trust_domain="polled.example",job="bonafide-bad"}'
        values: 5x30
      - series: 'bonafide_server_edge_age_seconds{trust_domain="polled.example",job="bonafide-good"}'
        values: 5x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafidePartnerBundleExpiring",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideAgentTrustLate
    interval: 1m
    input_series:
      - series: 'bonafide_agent_trust_age_seconds{trust_domain="b.example",job="bonafide-bad"}'
        values: 160x30
      - series: 'bonafide_agent_trust_age_seconds{trust_domain="b.example",job="bonafide-good"}'
        values: 60x30
      - series: 'bonafide_agent_trust_bound_seconds{trust_domain="b.example",job="bonafide-bad"}'
        values: 300x30
      - series: 'bonafide_agent_trust_bound_seconds{trust_domain="b.example",job="bonafide-good"}'
        values: 300x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideAgentTrustLate",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideReceiversNotFresh
    interval: 1m
    input_series:
      - series: 'bonafide_agent_trust_state{trust_domain="b.example",state="fresh",job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_agent_trust_state{trust_domain="b.example",state="fresh",job="bonafide-good"}'
        values: 1x30
      - series: 'bonafide_proxy_trust_state{trust_domain="b.example",state="fresh",job="bonafide-bad"}'
        values: 0x30
      - series: 'bonafide_proxy_trust_state{trust_domain="b.example",state="fresh",job="bonafide-good"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideReceiversNotFresh",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideRenewalsStuck
    interval: 1m
    input_series:
      - series: 'bonafide_agent_x509_svids_due{job="bonafide-bad"}'
        values: 40x30
      - series: 'bonafide_agent_x509_svids_due{job="bonafide-good"}'
        values: 0x19 40 0x10
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideRenewalsStuck",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideProxyCutOff
    interval: 1m
    input_series:
      - series: 'bonafide_proxy_connected{job="bonafide-bad"}'
        values: 0x30
      - series: 'bonafide_proxy_connected{job="bonafide-good"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideProxyCutOff",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideProxyReloadFailed
    interval: 1m
    input_series:
      - series: 'bonafide_proxy_reloads_total{outcome="failed",job="bonafide-bad"}'
        values: 0x15 1x14
      - series: 'bonafide_proxy_reloads_total{outcome="failed",job="bonafide-good"}'
        values: 0x30
      - series: 'bonafide_proxy_reloads_total{outcome="ok",job="bonafide-bad"}'
        values: 0x30
      - series: 'bonafide_proxy_reloads_total{outcome="ok",job="bonafide-good"}'
        values: 0+1x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideProxyReloadFailed",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideProxyAudienceUnserved
    interval: 1m
    input_series:
      - series: 'bonafide_proxy_unserved_audiences{job="bonafide-bad"}'
        values: 1x30
      - series: 'bonafide_proxy_unserved_audiences{job="bonafide-good"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideProxyAudienceUnserved",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideDecisionsDropped
    interval: 1m
    input_series:
      - series: 'bonafide_agent_dropped_records_total{job="bonafide-bad"}'
        values: 0x30
      - series: 'bonafide_agent_dropped_records_total{job="bonafide-good"}'
        values: 0x30
      - series: 'bonafide_proxy_dropped_records_total{job="bonafide-bad"}'
        values: 0+5x30
      - series: 'bonafide_proxy_dropped_records_total{job="bonafide-good"}'
        values: 5x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideDecisionsDropped",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
  - name: BonafideMostCallsDenied
    interval: 1m
    input_series:
      - series: 'bonafide_proxy_decisions_total{outcome="deny",reason="not_permitted",job="bonafide-bad"}'
        values: 0+600x30
      - series: 'bonafide_proxy_decisions_total{outcome="deny",reason="not_permitted",job="bonafide-good"}'
        values: 0+60x30
      - series: 'bonafide_proxy_decisions_total{outcome="allow",reason="permitted",job="bonafide-bad"}'
        values: 0+100x30
      - series: 'bonafide_proxy_decisions_total{outcome="allow",reason="permitted",job="bonafide-good"}'
        values: 0+600x30
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BonafideMostCallsDenied",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="bonafide-bad"}', value: 1}]
