//! What the server keeps: records, the journal, backups and the audit trail.

use std::time::Duration;

use bonafide_ca::SigningKey;
use bonafide_core::{Bounds, sha256};
use bonafide_proto::v1;
use bonafide_server::{
    checkpoint::{AuditRow, Chain, Point},
    fuzzing::{Record, Replica, State, audit_detail},
};
use bonafide_store::{Mirror, Position, Present, Summary, check_backup};
use prost::{Message, encoding};
use serde_json::{Value, json};

use crate::{
    Parser,
    kit::{NOW, OWN, PARTNER, START, TRUST, file},
    messages::entry,
    private::audit_export::Reader,
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "record", check: record, seeds: records },
    Parser {
        name: "frames",
        check: frames,
        seeds: || vec![framed("journal", &[&step()]), framed("backup", &[&part()])],
    },
    Parser { name: "frame-contents", check: frame_contents, seeds: || vec![step(), part()] },
    Parser { name: "replica-report", check: replica, seeds: || vec![replica_report()] },
    Parser { name: "audit-export", check: export, seeds: || vec![exported()] },
];

fn field(tag: u32, bytes: impl Into<Vec<u8>>) -> Vec<u8> {
    let mut encoded = Vec::new();
    encoding::bytes::encode(tag, &bytes.into(), &mut encoded);
    encoded
}

/// The first byte is the kind.
fn records() -> Vec<Vec<u8>> {
    let (id, hash) = ("spiffe://a.test/web", "ab".repeat(32));
    let svid = json!({ "serial": "0a", "expires_at": 1, "key": hash });
    let own = json!({
        "subject": "s", "reason": "r", "actor": "a", "created_at": 1, "blocking": true, "carried_until": 2, "carried": true,
    });
    let as_json: [(u8, Value); _] = [
        (
            1,
            json!({ "domain": "a.test", "last_node_number": 1, "trust_version": 2, "last_removal": 3, "longest_ttl": 4 }),
        ),
        (
            5,
            json!({
                "id": id, "number": 1, "standing": { "evicted": { "at": 1 } }, "attestation_type": "t", "selectors": ["a:b"],
                "reattestable": true, "key": hash, "svid": svid, "next_svid": svid, "agent_version": "1",
            }),
        ),
        (6, json!({ "hash": hash, "node_id": id, "expires_at": 1 })),
        (9, json!({ "domain": "a.test", "revocation": { "target": { "id": id }, "revision": 3 }, "own": own })),
        (10, json!({ "audience": "reports", "active": 1, "shadow": 2, "previous": 3, "kept": [1, 2, 3] })),
        (11, json!({ "audience": "reports", "version": 1, "created_at": 2, "actor": "a", "text": "permit" })),
        (35, json!({ "node": id })),
        (
            46,
            json!({
                "name": "n", "ids": [id], "id_prefixes": [id], "cloud": "aws", "role": "r", "audience": "a", "scope": "s",
                "purpose": "p", "ttl": 60,
            }),
        ),
        (51, json!({ "since": 1, "proposal_ttl": 2 })),
    ];
    let profile = Some(v1::edge_source::Profile::HttpsSpiffe("spiffe://b.test/spire/server".into()));
    let edge = v1::Edge {
        trust_domain: "b.test".into(),
        source: Some(v1::EdgeSource { url: "https://b.test:8443/a".into(), profile, pin: hash.clone() }),
        limits: TRUST.foreign[&PARTNER.domain].edge.as_deref().map(Into::into),
        max_stale_ms: Some(1000),
        ..Default::default()
    };
    let bundle = v1::Bundle::from(&OWN.bundle()).encode_to_vec();
    let partner = [field(1, "b.test"), field(2, &*bundle), field(8, &*hash)].concat();
    let holders = Some(v1::KsaHolders { named: vec![v1::KsaHolder::new("pod", "a/b", "why", 5)], unnamed: 1 });
    let survey = v1::KsaSurvey { number: 1, unrenewed: holders.clone(), extended: holders, ..Default::default() };
    let shown = v1::Proposal { id: "1".into(), proposer: id.into(), expires_at: START + 9, ..Default::default() };
    let step = [vec![0x08, 35], field(2, id), field(3, json!({ "node": id }).to_string()), field(4, &*hash)].concat();
    let as_protobuf = [
        (2, bundle),
        (4, v1::Entry::from(&entry()).encode_to_vec()),
        (7, edge.encode_to_vec()),
        (8, partner),
        (21, [field(1, "prod/a"), field(2, survey.encode_to_vec())].concat()),
        (
            52,
            [field(1, shown.encode_to_vec()), field(2, step), field(3, field(1, id)), field(6, field(1, id))].concat(),
        ),
    ];
    let as_json = as_json.into_iter().chain(key_records(&hash)).chain(other_records(id, &hash));
    let all = as_json.map(|(kind, value)| (kind, value.to_string().into())).chain(as_protobuf);
    let seeds: Vec<_> = all.map(|(kind, bytes)| [vec![kind], bytes].concat()).collect();
    for kind in (0..=u8::MAX).filter(|kind| seeds.iter().all(|seed| seed[0] != *kind)) {
        let why = format!("{:#}", Record::decode(kind, "", b"\xff").unwrap_err());
        assert!(why.contains("its kind is not one"), "records of kind {kind} have no seed");
    }
    seeds
}

fn key_records(hash: &str) -> Vec<(u8, Value)> {
    let (spki, root) = (hex::encode(OWN.key.public_key().spki()), hex::encode(OWN.root()));
    let moment = json!({ "revision": 1, "unix": START });
    let rotation = json!({
        "kind": "planned", "from": 1, "to": 2, "step": "sign", "started": moment, "step_began": moment,
        "notice_until": START, "withdrawn": false,
    });
    let ring = json!({ "newest": 2, "signing_since": moment, "rotation": rotation });
    let sealed = json!({
        "purpose": "x509", "version": 1, "created_at": 1, "spki": spki, "sealed": hash, "token_id": "01",
        "certificate": root, "kek": { "wrapper": "vault:a/b", "wrapped": hash },
        "upstream": { "intermediates": "", "root": root },
    });
    let predecessor = json!({
        "version": 1, "created_at": 1, "spki": spki, "certificate": "", "endorsement": "", "replaced_at": 2,
        "longest_ttl": 3,
    });
    let signer = json!({
        "name": "a", "has_kubeconfig": true, "keys_revision": 1, "keys_listed_at": 2, "signing_version": 1,
        "signing_key": spki, "newest_key": "", "in_use_since": 3, "latest_expiry": 4,
    });
    let target = json!({
        "destination": "/a", "roots": "", "put": false, "added_at": 1, "keys_revision": 1, "keys_taken_at": 2, "error": "",
    });
    let cluster = json!({
        "name": "prod", "revision": 1, "issuer": "https://a.test", "algorithm": "ES256", "ring": ring,
        "terms": { "recreate_pods": true, "notice_seconds": 1, "quiet_seconds": 2, "switched_at": 3 },
        "keys": [{ "spki": spki, "version": 1, "origin": 1, "listed_at": 1, "cleared": true }], "keys_revision": 1,
        "signers": { "a": signer }, "targets": [target], "survey": 1, "survey_is_open": true,
        "may_have_secrets": true, "recorded_since": 1, "lost_until": 2,
    });
    vec![
        (3, sealed),
        (16, json!({ "purpose": "jwt", "ring": ring, "longest_ttl": 1, "predecessors": [predecessor] })),
        (17, json!({ "id": "1", "scope": { "cluster": "prod" }, "holder": "a", "expires_at": START + 1 })),
        (20, cluster),
        (22, json!({ "cluster": "prod", "revision": 1, "marks": [1, 2] })),
    ]
}

fn other_records(id: &str, hash: &str) -> Vec<(u8, Value)> {
    let (span, secret_hash) =
        (json!({ "secs": 1, "nanos": 0 }), json!({ "salt": hash[..32], "rounds": 1, "digest": hash }));
    let secret =
        json!({ "hash": secret_hash, "audience": "reports", "principal": id, "attributes": {}, "revision": 1 });
    let migration = json!({
        "name": "key", "version": 1, "stage": "dual", "form": "header:key", "is_revoked": false, "report_every": span,
        "groups": [{ "name": "all", "members": [id], "percent": 5, "is_rolled_back": false }],
        "secret": secret, "probe": { "token": "t", "secret": secret },
    });
    let migration = json!({
        "migration": migration, "audience": "reports", "principal": id, "attributes": { "tenant": "acme" },
        "remnant": { "salt": vec![1; 16], "rounds": 1, "digest": [2] }, "created_revision": 1, "quiet_period": span,
        "stage_since_ms": 1, "drill": { "at": 1, "receivers": 2, "millis": 3 },
        "retirement": { "at": 1, "actor": "a", "quiet_since": 2, "accounted_for": 3, "written_off": 4 },
    });
    let counts = json!({
        "rows": [{ "group": "all", "path": "svid", "allowed": 1, "denied": 2, "revoked": 3 }],
        "users": { "a": { "calls": 1, "last_at_ms": 2 } },
    });
    let receiver = json!({
        "migration": "key", "name": "a", "node": id, "workload": id, "sequence": 1, "version": 1, "probe": ["a", "b"],
        "course": { "written_off": { "actor": "a", "reason": "b" } }, "reported_at_ms": 1, "counts": counts,
    });
    let scope = json!({
        "prefixes": [id], "parents": [id], "selectors": ["a:b"], "audiences": ["a"], "attributes": [["a", "b"]],
        "dns_names": ["a.test"], "federates_with": ["b.test"],
    });
    vec![
        (
            12,
            json!({ "id": "a", "is_unfinished": false, "jumps": [{ "over": { "start": 1, "end": 2 }, "is_recovery": true }] }),
        ),
        (40, migration),
        (41, json!({ "migration": "key", "hash": secret_hash })),
        (42, receiver),
        (44, json!({ "started_at": 1, "ended_at": 2, "external": [hash], "ours": [hash], "in_spire": { hash: 1 } })),
        (45, json!({ "name": "node/a", "digest": hash })),
        (47, json!({ "id": "a", "digest": hash })),
        (50, json!({ "holder": id, "role": "registrar", "scope": scope })),
    ]
}

fn record(data: &[u8]) -> Option<()> {
    let (&kind, bytes) = data.split_first()?;
    let action = match kind {
        2 => "bundle.update",
        4 => "entry.create",
        7 => "edge.set",
        _ => "federated_bundle.set",
    };
    assert!(!audit_detail(action, bytes).contains(['\n', '\x1b']));
    let saved = Record::decode(kind, "key", bytes).ok()?.encode();
    assert_eq!(Record::decode(kind, "key", &saved).unwrap().encode(), saved);
    let mut state = State::new(OWN.domain.clone(), Bounds::default());
    state.load(|each| each(kind, "key", bytes).map(|()| Position::default())).ok()?;
    state.settle(NOW);
    Some(())
}

fn replica_report() -> Vec<u8> {
    let poll = [field(1, "b.test"), vec![0x10, 1, 0x18, 2, 0x20, 3], field(6, "tls"), field(7, "why")].concat();
    [field(2, "a"), vec![0x20, 9, 0x30, 100, 0x38, 100], field(8, [0x08, 1, 0x10, 9]), field(9, poll)].concat()
}

/// No report makes a partner's word younger than the heartbeat that brought it.
fn replica(data: &[u8]) -> Option<()> {
    let present = |age| Present { replica: "a".into(), age, report: data.into(), leases: Vec::new() };
    let other = Replica::read(present(Duration::from_secs(1)), NOW.uptime, None)?;
    assert!(other.polls.values().all(|poll| poll.confirmed <= Some(other.beaten)));
    assert!(!other.is_up() || other.may_sign());
    assert_eq!(Replica::read(present(Duration::ZERO), NOW.uptime, Some(&other)).unwrap().beaten, other.beaten);
    Some(())
}

fn framed(what: &str, payloads: &[&[u8]]) -> Vec<u8> {
    let (mut file, mut hash) = (format!("bonafide-{what}-1\n").into_bytes(), [0; 32]);
    for payload in payloads {
        let length = payload.len() as u32;
        let frame = [&length.to_be_bytes(), &(!length).to_be_bytes(), *payload].concat();
        hash = sha256(&[&hash, &*frame].concat());
        file.extend(frame.into_iter().chain(hash));
    }
    file
}

fn change() -> Vec<u8> {
    [vec![0x08, 5], field(2, "key"), field(3, "value")].concat()
}

/// Format 1, revision 9.
fn step() -> Vec<u8> {
    [vec![0x08, 1, 0x10, 9], field(4, change())].concat()
}

fn part() -> Vec<u8> {
    let summary = Summary { format: 1, records: 1, ..Summary::default() };
    [field(1, change()), field(3, row().encode_to_vec()), field(4, summary.encode_to_vec())].concat()
}

/// No damage passes for another content.
fn frames(data: &[u8]) -> Option<()> {
    let mut values = Vec::new();
    match (Mirror::read(data), check_backup(data, |change| values.extend(change.value))) {
        (Ok(mirror), _) if mirror.records.is_empty() => return None,
        (Ok(mirror), _) => values.extend(mirror.records.into_values()),
        (_, outcome) => drop(outcome.ok()?),
    }
    assert!(values.iter().all(|value| value == b"value"));
    Some(())
}

/// With right checksums. A journal that is cut inside a frame reads as it did before that frame.
fn frame_contents(payload: &[u8]) -> Option<()> {
    let (before, whole) = (framed("journal", &[&step()]), framed("journal", &[&step(), payload]));
    let cut = before.len() + usize::from(sha256(payload)[0]) % (whole.len() - before.len());
    assert_eq!(Mirror::read(&whole[..cut]).unwrap(), Mirror::read(&*before).unwrap());
    let backup = framed("backup", &[payload]);
    assert!(check_backup(&backup[..backup.len() - 1], drop).is_err());
    (check_backup(&*backup, drop).is_ok() | Mirror::read(&*whole).is_ok()).then_some(())
}

fn row() -> AuditRow {
    let (actor, action, subject, detail) = ("root".into(), "node.ban".into(), "web".into(), b"{}".into());
    let row =
        AuditRow { sequence: 1, revision: 2, unix_millis: 1500, actor, action, subject, detail, ..AuditRow::default() };
    AuditRow { hash: row.hash_after(&[]), ..row }
}

fn exported() -> Vec<u8> {
    let claims = json!({ "domain": "a.test", "iat": START, "pruned": Point::default(), "last": Point::of(&row()) });
    let token = OWN.sign_as("bonafide-checkpoint+jwt", claims.to_string().as_bytes());
    let line = json!({
        "sequence": 1, "revision": 2, "time": "1970-01-01T00:00:01.500Z", "actor": "root", "action": "node.ban",
        "subject": "web", "detail": "{}", "hash": hex::encode(row().hash),
    });
    format!("{}\r\n\n{line}\n", json!({ "format": 1, "key": OWN.encoded_key(), "token": token })).into()
}

fn export(data: &[u8]) -> Option<()> {
    let (checkpoint, mut reader) = Reader::open(file(data).path()).ok()?;
    checkpoint.descends_from(OWN.key.public_key().fingerprint()).then_some(())?;
    let mut chain = Chain::new(checkpoint.claims.pruned, [checkpoint.claims.last]).ok()?;
    let mut rows = Vec::new();
    while let Some(row) = reader.next().ok()? {
        chain.take(&row).ok()?;
        rows.push(row);
    }
    chain.finish().ok()?;
    assert_eq!(rows, [row()], "nobody signed this");
    Some(())
}
