//! What the server keeps: records, the journal, backups and the audit trail.

use bonafide_ca::SigningKey;
use bonafide_core::{Bounds, sha256};
use bonafide_proto::v1;
use bonafide_server::{
    checkpoint::{AuditRow, Chain, Point},
    fuzzing::{Record, State, audit_detail},
};
use bonafide_store::{Mirror, Position, Summary, check_backup};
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
    let as_protobuf =
        [(2, bundle), (4, v1::Entry::from(&entry()).encode_to_vec()), (7, edge.encode_to_vec()), (8, partner)];
    let all = as_json.map(|(kind, value)| (kind, value.to_string().into())).into_iter().chain(as_protobuf);
    all.map(|(kind, bytes)| [vec![kind], bytes].concat()).collect()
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
