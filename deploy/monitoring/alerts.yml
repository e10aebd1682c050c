# Alert rules for Prometheus. The scrape jobs' names begin with `bonafide`.
groups:
  - name: bonafide-daemons
    rules:
      - alert: BonafideDown
        expr: up{job=~"bonafide.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          action: "Run `bonafide doctor` for that daemon on its machine, and read its log."
      - alert: BonafideNotReady
        expr: bonafide_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready"
          action: "Its /ready gives the reason, and `bonafide doctor` what to do."
      - alert: BonafideClockSkew
        expr: bonafide_server_node_skew_seconds > 5 or abs(bonafide_server_edge_skew_seconds) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A node's or a partner's clock is off that of {{ $labels.instance }}"
          action: "`bonafide node list` and `bonafide federation list` show whose. Run NTP there and on the server."
  - name: bonafide-server
    rules:
      - alert: BonafideStoreFailing
        expr: bonafide_server_store_failing == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't write to its store"
          action: "`bonafide status` has the cause. Bring the database back, or free its disk, within the revocation bound."
      - alert: BonafideHeartbeatLate
        expr: bonafide_server_store_age_seconds > bonafide_server_revocation_bound_seconds / 2
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has vouched for nothing for half of the revocation bound"
          action: "Run `bonafide doctor server`, and mend the store or the key manager. At the bound, high-risk calls fail closed."
      - alert: BonafideCannotSign
        expr: bonafide_server_can_sign == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't sign"
          action: "Its /ready has the cause. Bring the key manager or the upstream CA back."
      - alert: BonafideJournalFailing
        expr: bonafide_server_journal_failing == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't write its journal"
          action: "Free or mend the journal's disk. Until then a restore would undo new revocations."
      - alert: BonafideBackupFailing
        expr: bonafide_server_backup_failing == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The scheduled backup of {{ $labels.instance }} failed"
          action: "`bonafide status` has the cause. Mend --backup-dir, and take one with `bonafide backup`."
      - alert: BonafideAuditTrailBroken
        expr: time() - (bonafide_server_audit_break_timestamp_seconds > 0) < 86400
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} found the audit trail cut or altered within the last day"
          action: "`bonafide audit verify` has the details. Unless the store was restored or failed over, somebody can write to it."
      - alert: BonafideReplicaCloned
        expr: bonafide_server_twin == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Another server has the replica ID of {{ $labels.instance }}"
          action: "Stop the one whose data directory is a copy, remove the file `replica` from it, and start it again."
      - alert: BonafideStoreWentBack
        expr: increase(bonafide_server_agents_ahead_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Agents have seen changes that the store of {{ $labels.instance }} lacks"
          action: "The database is an older copy. Follow \"A lost database\" in docs/runbooks.md."
      - alert: BonafideOverloaded
        expr: rate(bonafide_server_turned_away_total[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps turning calls away"
          action: "Add replicas or cores; see docs/capacity.md."
      - alert: BonafideIssuanceSlow
        expr: histogram_quantile(0.99, rate(bonafide_server_issuance_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over a second to issue {{ $labels.profile }} SVIDs"
          action: "Look at the latency of the store's disk and of the key manager, and at the server's CPU."
      - alert: BonafideAttestationsFailing
        expr: rate(bonafide_server_failed_attestations_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes keep failing to attest at {{ $labels.instance }}"
          action: "The server's log has each cause. Mend the node's invite or evidence, or find out who is trying."
      - alert: BonafideNodesLagging
        expr: bonafide_server_lagging_nodes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nodes on {{ $labels.instance }} have not confirmed the latest bundle and revocations"
          action: "`bonafide node list` shows each node's revision. Run `bonafide doctor agent` on those behind."
      - alert: BonafideClusterWatchLate
        expr: >-
          bonafide_server_cluster_age_seconds > ignoring (cluster) group_left ()
          bonafide_server_revocation_bound_seconds / 2
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost sight of the pods of {{ $labels.cluster }}"
          action: "Check the API server, and the server's credentials for it. At max_watch_age, pods get no new SVIDs."
  - name: bonafide-keys
    rules:
      - alert: BonafideRotationHeld
        expr: bonafide_server_rotation_overdue == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The rotation of the {{ $labels.purpose }} key fails or is held"
          action: "`bonafide rotate status` names the error, or the replica or lease that it waits for."
      - alert: BonafideKeyExpiring
        expr: bonafide_server_key_expiry_timestamp_seconds - time() < 24 * 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The signing key's certificate at {{ $labels.instance }} runs out within a day"
          action: "See `bonafide rotate status`. Renew the upstream CA if there is one, and run `bonafide rotate x509`."
      - alert: BonafideClusterRotationHeld
        expr: bonafide_server_ksa_step_seconds > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: "The rotation of the token keys of {{ $labels.cluster }} has been at one step for six hours"
          action: "`bonafide ksa status` names the pods, Secrets, signers and targets that hold it. Renew or remove them."
      - alert: BonafideClusterTargetFailing
        expr: bonafide_server_ksa_failing_targets > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The token keys of {{ $labels.cluster }} don't reach a target, which holds any rotation"
          action: "`bonafide ksa target list` has the error. Mend the target, or remove it."
      - alert: BonafideSignerLagging
        expr: bonafide_server_ksa_lagging_signers > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A signer of {{ $labels.cluster }} lacks the present keys, which holds any rotation"
          action: "`bonafide ksa signers` names it. Run `bonafide doctor signer` there, or remove it if its machine is gone."
      - alert: BonafideSignerDisconnected
        expr: bonafide_ksa_connected == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The token signer {{ $labels.instance }} follows no server"
          action: "It still signs, but can't rotate. Run `bonafide doctor signer` there."
  - name: bonafide-partners
    rules:
      - alert: BonafidePartnerLate
        expr: bonafide_server_edge_age_seconds > bonafide_server_edge_bound_seconds / 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.trust_domain }} has confirmed nothing for half of its bound"
          action: "`bonafide federation show` has the last poll's error. Check the way to its URL, and ask the partner."
      - alert: BonafidePartnerNotFresh
        expr: bonafide_server_edge_state{state="fresh"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "High-risk calls from {{ $labels.trust_domain }} are refused"
          action: "Run `bonafide doctor`. If the partner's key, URL or bundle has changed, use `bonafide federation repin`."
      - alert: BonafidePartnerBundleExpiring
        expr: >-
          bonafide_server_edge_expiry_timestamp_seconds - time() < 7 * 24 * 3600 unless
          bonafide_server_edge_age_seconds
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The bundle that was set by hand for {{ $labels.trust_domain }} runs out within a week"
          action: "Get the partner's present bundle, and set it with `bonafide federation repin`."
  - name: bonafide-receivers
    rules:
      - alert: BonafideAgentTrustLate
        expr: >-
          count by (job, trust_domain) (bonafide_agent_trust_age_seconds > bonafide_agent_trust_bound_seconds / 2)
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} agents have heard nothing of {{ $labels.trust_domain }} for half of its bound"
          action: "If it is all of them, look at the servers or the partner. If not, run `bonafide doctor agent` on one."
      - alert: BonafideReceiversNotFresh
        expr: >-
          count by (job, trust_domain) (bonafide_agent_trust_state{state="fresh"} == 0 or
          bonafide_proxy_trust_state{state="fresh"} == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} agents or proxies refuse high-risk calls from {{ $labels.trust_domain }}"
          action: "Run `bonafide doctor` on one of them, and then on the server. They recover once they hear from it."
      - alert: BonafideRenewalsStuck
        expr: bonafide_agent_x509_svids_due > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't renew its workloads' X.509-SVIDs"
          action: "Run `bonafide doctor agent` there, and read its log. They run out after two more thirds of their lifetime."
      - alert: BonafideProxyCutOff
        expr: bonafide_proxy_connected == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The proxy {{ $labels.instance }} gets no updates from its agent"
          action: "Run `bonafide doctor proxy` as its user. Start the agent, or bring the proxy's entry back."
      - alert: BonafideProxyReloadFailed
        expr: increase(bonafide_proxy_reloads_total{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The proxy {{ $labels.instance }} refused its new configuration, and runs on the old"
          action: "`bonafide proxy --check` and the proxy's log name the error. Correct it before the next restart."
      - alert: BonafideProxyAudienceUnserved
        expr: bonafide_proxy_unserved_audiences > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The proxy {{ $labels.instance }} denies every call to an audience of its routes"
          action: "Its log names the audience. Add it to the entry with `bonafide entry update --serves`, or correct the route."
      - alert: BonafideDecisionsDropped
        expr: >-
          rate(bonafide_agent_dropped_records_total[5m]) > 0 or rate(bonafide_proxy_dropped_records_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The decision log of {{ $labels.instance }} loses records"
          action: "Free its disk, or mend or speed up what reads it. High-risk calls are denied while it has no room."
      - alert: BonafideMostCallsDenied
        expr: >-
          sum by (job, instance) (rate(bonafide_proxy_decisions_total{outcome="deny"}[5m]) or
          rate(bonafide_agent_decisions_total{outcome="deny"}[5m]))
          > sum by (job, instance) (rate(bonafide_proxy_decisions_total{outcome="allow"}[5m]) or
          rate(bonafide_agent_decisions_total{outcome="allow"}[5m])) + 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} denies more calls than it allows"
          action: "The dashboard and the decision log have the reasons. After a change of policy, use `bonafide policy rollback`."
