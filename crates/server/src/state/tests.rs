use std::collections::BTreeSet;

use bonafide_core::{Selector, Serial, SpiffeId, Stamp, entry::Position};

use super::*;

fn change<T: Stored>(record: T) -> Change {
    Change { kind: T::KIND, key: record.key(), record: Some(Arc::new(record).into_record()) }
}

fn id(path: &str) -> SpiffeId {
    format!("spiffe://a.test/{path}").parse().unwrap()
}

fn random_selectors(rng: &mut fastrand::Rng) -> Vec<Selector> {
    let set = (0..rng.usize(1..3)).map(|_| format!("t:{}", rng.u8(..3)).parse().unwrap());
    set.collect::<BTreeSet<_>>().into_iter().collect()
}

fn random_node(number: u32, rng: &mut fastrand::Rng) -> Node {
    Node {
        id: id(&format!("spire/agent/{number}")),
        number,
        standing: Standing::Active,
        attestation_type: "t".into(),
        selectors: random_selectors(rng),
        reattestable: true,
        key: None,
        svid: NodeSvid { serial: Serial::new(Stamp::default(), [1; 8]), expires_at: 0, key: None },
        next_svid: None,
        agent_version: String::new(),
    }
}

/// Few names, so that aliases, chains and cycles all come about.
fn random_change(state: &State, revision: u64, rng: &mut fastrand::Rng) -> Option<Change> {
    let entry_id: Arc<str> = rng.u8(..14).to_string().into();
    let parent = match rng.u8(..10) {
        0 => return Some(change(random_node(rng.u32(..3), rng))),
        1..3 => return Some(Change { kind: Entry::KIND, key: entry_id, record: None }),
        3..5 => id("spire/server"),
        5 => id(&format!("spire/agent/{}", rng.u8(..3))),
        _ => id(&format!("w{}", rng.u8(..6))),
    };
    let entry = Entry {
        id: entry_id,
        position: Position { revision, index: 0 },
        revision,
        expires_at: i64::from(rng.u8(..8) == 0),
        x509_ttl: rng.u32(..20),
        jwt_ttl: rng.u32(..2),
        serves: (0..rng.u8(..3)).map(|number| format!("api-{number}")).collect(),
        ..Entry::new(id(&format!("w{}", rng.u8(..6))), parent, random_selectors(rng))
    };
    state.entries.similar(&likeness(&entry)).is_none().then(|| change(entry))
}

#[test]
fn what_followers_are_told_always_adds_up_to_a_full_read() {
    let (mut rng, followers) = (fastrand::Rng::with_seed(8), Followers::default());
    let mut state = State::new("a.test".parse().unwrap(), Bounds::default());
    let mut agents: Vec<_> = (0..3)
        .map(|number| {
            let node = random_node(number, &mut rng);
            let following = followers.follow(&node.id).unwrap();
            state.apply(change(node.clone()), &followers);
            (node.id, following, BTreeMap::new())
        })
        .collect();

    let (mut deltas, mut entries_held) = (0, 0);
    for revision in 1..6000 {
        if let Some(change) = random_change(&state, revision, &mut rng) {
            state.apply(change, &followers);
        }
        // Each agent reads after a different number of changes.
        let (node_id, following, held) = &mut agents[rng.usize(..3)];
        let node = state.nodes.get(node_id.as_str()).unwrap();
        let expected: BTreeMap<_, _> =
            state.entries_of(node, 2).iter().map(|one| (one.id.clone(), one.revision)).collect();
        match following.take_changed() {
            None => *held = expected.clone(),
            Some(ids) => {
                for id in ids {
                    held.remove(&id);
                    held.extend(state.entry_of(node, &id, 2).map(|entry| (id, entry.revision)));
                    deltas += 1;
                }
            }
        }
        assert_eq!(*held, expected, "at revision {revision}");
        for entry in state.entries.all(None) {
            assert_eq!(state.entry_of(node, &entry.id, 2).is_some(), expected.contains_key(&entry.id));
        }
        entries_held += expected.len();
    }
    assert!(deltas > 500 && entries_held > 6000, "{deltas} deltas, {entries_held} entries");
}

#[test]
fn entries_that_were_indexed_at_once_answer_as_those_that_came_one_by_one() {
    let (mut rng, followers) = (fastrand::Rng::with_seed(12), Followers::default());
    let mut state = State::new("a.test".parse().unwrap(), Bounds::default());
    for revision in 1..500 {
        random_change(&state, revision, &mut rng).into_iter().for_each(|change| state.apply(change, &followers));
        let (mut all, mut loaded) = (Vec::from_iter(state.entries.all(None).cloned()), state.emptied());
        rng.shuffle(&mut all);
        loaded.entries = entries::Entries::of(all).unwrap();
        let node = random_node(rng.u32(..3), &mut rng);
        assert_eq!(loaded.entries_of(&node, 2), state.entries_of(&node, 2));
        assert!(loaded.entries.all(None).eq(state.entries.all(None)));
        assert!(loaded.entries.expired(2).eq(state.entries.expired(2)));
        for entries in [&loaded.entries, &state.entries] {
            let longest = |ttl: fn(&Arc<Entry>) -> u32| entries.all(None).map(ttl).max().unwrap_or(0);
            assert_eq!(entries.longest_lifetimes(), [longest(|one| one.x509_ttl), longest(|one| one.jwt_ttl)]);
            assert!(entries.serving("api-1").eq(entries.all(None).filter(|one| one.serves.len() == 2)));
        }
        for entry in state.entries.all(None) {
            assert_eq!([loaded.entries.get(&entry.id), loaded.entries.similar(&likeness(entry))], [Some(entry); 2]);
        }
    }
}

#[test]
fn a_change_wakes_only_the_nodes_that_it_concerns() {
    let (mut rng, followers) = (fastrand::Rng::with_seed(9), Followers::default());
    let mut state = State::new("a.test".parse().unwrap(), Bounds::default());
    let [one, other] = [1, 2].map(|number| random_node(number, &mut rng));
    let [first, second] = [&one, &other].map(|node| followers.follow(&node.id).unwrap());
    assert_eq!((first.take_changed(), second.take_changed()), (None, None));

    let entry = Entry { id: "e".into(), ..Entry::new(id("web"), one.id.clone(), random_selectors(&mut rng)) };
    state.apply(change(entry), &followers);
    assert_eq!(first.take_changed(), Some(["e".into()].into()));
    assert_eq!(second.take_changed(), Some([].into()));
}

#[test]
fn a_policy_concerns_only_the_nodes_that_serve_its_audience() {
    use futures_util::FutureExt;

    let (mut rng, followers) = (fastrand::Rng::with_seed(10), Followers::default());
    let mut state = State::new("a.test".parse().unwrap(), Bounds::default());
    let [first, second] = ["spire/agent/1", "spire/agent/2"].map(|path| followers.follow(&id(path)).unwrap());
    let mut serving = |entry_id: &str, audience: &str| {
        let entry = Entry::new(id("web"), id("node"), random_selectors(&mut rng));
        [Arc::new(Entry { id: entry_id.into(), serves: vec![audience.into(); 2].into(), ..entry })]
    };
    let update = |state: &State, entries: &[Arc<Entry>], deleted: &[String]| {
        first.served.lock().update(state, false, entries, deleted).map(|texts| texts.into_keys().collect::<Vec<_>>())
    };
    assert_eq!(update(&state, &serving("a", "api"), &[]).unwrap(), ["api"]);
    second.served.lock().update(&state, true, &serving("b", "db"), &[]).unwrap();

    state.apply(change(PolicyHead { audience: "api".into(), ..PolicyHead::default() }), &followers);
    assert_eq!([&first, &second].map(|following| following.news().now_or_never()), [Some(()), None]);
    assert_eq!(update(&state, &[], &[]).unwrap(), ["api"]);
    // Neither a heartbeat nor an entry that leaves the audiences as they are costs a look at the policies.
    assert_eq!(update(&state, &[], &[]), None);
    assert_eq!(update(&state, &serving("c", "api"), &["a".into()]), None);
    assert_eq!(update(&state, &serving("c", "api"), &[]), None);
    assert_eq!(update(&state, &serving("c", "db"), &[]).unwrap(), ["db"]);
}

/// If this fails, the store's format has changed: raise its version and write a migration.
#[test]
fn records_of_format_1_still_read() {
    let hash = "00".repeat(32);
    let json = [
        (1, r#"{"domain":"a.test","last_node_number":1,"trust_version":2,"last_removal":0,"longest_ttl":9}"#.into()),
        (3, r#"{"purpose":"x509","version":1,"created_at":2,"spki":"03","sealed":"01","certificate":"02"}"#.into()),
        (5, format!(concat!(
            r#"{{"id":"spiffe://a.test/spire/agent/1","number":1,"standing":{{"evicted":{{"at":5}}}},"attestation_type":"t","#,
            r#""selectors":["a:b"],"reattestable":false,"key":"{}","svid":{{"serial":"01","expires_at":2,"key":null}},"#,
            r#""next_svid":null,"agent_version":"1"}}"#), hash)),
        (6, format!(r#"{{"hash":"{hash}","node_id":"spiffe://a.test/spire/agent/1","expires_at":1,"replaces":false}}"#)),
        (9, concat!(
            r#"{"domain":"a.test","revocation":{"target":{"credential":{"serial":"01"}},"revision":2},"own":{"subject":"01","#,
            r#""reason":"","actor":"x","created_at":1,"blocking":false,"carried_until":2,"carried":true}}"#).into()),
        (12, r#"{"id":"01","is_unfinished":false,"jumps":[{"over":{"start":2,"end":9},"is_recovery":true}]}"#.into()),
        (10, r#"{"audience":"api","active":3,"shadow":null,"previous":2,"kept":[1,2,3]}"#.into()),
        (11, r#"{"audience":"api","version":3,"created_at":1,"actor":"x","copy_of":1,"text":"// none"}"#.into()),
    ];
    let binary: [(u8, &[u8]); 4] = [
        (2, b"\x18\x01\x20\x3c"),
        (4, b"\x0a\x01e\x12\x0cspiffe://a/w\x1a\x0cspiffe://a/n\x22\x03a:b\xb0\x01\x02"),
        (7, b"\x0a\x01b\x1a\x0c\x0a\x0aspiffe://b\x40\x03"),
        (8, b"\x0a\x01b\x12\x02\x18\x01\x18\x01\x30\x05"),
    ];
    for (kind, bytes) in json.iter().map(|(kind, text): &(u8, String)| (*kind, text.as_bytes())).chain(binary) {
        assert_eq!(Record::decode(kind, "", bytes).unwrap().encode(), bytes, "kind {kind}");
    }
}
