//! What an entry may hold, and what it lets its workload have.

use bonafide_core::{
    Entry, List,
    attributes::{self, AttributeError},
    entry::{check_audiences, selector_set},
};

use crate::{letters, parse};

pub type Edit = fn(&mut Entry);

pub fn entry() -> Entry {
    Entry::new(parse("spiffe://a.test/web"), parse("spiffe://a.test/node"), [parse("unix:uid:1")])
}

/// Empty if the entry is accepted.
pub fn refusal(mut entry: Entry, edit: impl FnOnce(&mut Entry)) -> String {
    edit(&mut entry);
    entry.check(&parse("a.test")).err().map(|error| error.0).unwrap_or_default()
}

fn names(count: usize) -> List<String> {
    (0..count).map(|n| format!("n{n}.test")).collect()
}

/// Of 253 bytes or so, in labels of a legal length.
fn dns_name(start: &str, bytes: usize) -> List<String> {
    let start = format!("{start}{}", "abcdefghi.".repeat(24));
    vec![format!("{start}{}", letters(bytes - start.len()))].into()
}

#[test]
fn each_limit_of_an_entry_is_reached_and_not_passed() {
    type Fill = fn(&mut Entry, usize);
    let limits: [(usize, Fill, &str); 13] = [
        (255, |e, n| e.id = letters(n).into(), "entry ID is at most 255"),
        (1024, |e, n| e.hint = letters(n), "hint is too long"),
        (256, |e, n| e.selectors = selector_set((0..n).map(|n| parse(&format!("a:{n}")))), "256 selectors"),
        (256, |e, n| e.federates_with = names(n).iter().map(|name| parse(name)).collect(), "256 federated"),
        (256, |e, n| e.dns_names = names(n), "256 DNS names"),
        (256, |e, n| e.audiences = names(n), "256 audiences"),
        (256, |e, n| e.serves = names(n), "256 served"),
        (2048, |e, n| e.audiences = vec![letters(n)].into(), "1 to 2048 bytes"),
        (2048, |e, n| e.serves = vec![letters(n)].into(), "1 to 2048 bytes"),
        (253, |e, n| e.dns_names = dns_name("", n), "invalid DNS name"),
        (253, |e, n| e.dns_names = dns_name("*.", n), "invalid DNS name"),
        (2_147_483_647, |e, n| e.x509_ttl = n as u32, "a lifetime"),
        (2_147_483_647, |e, n| e.jwt_ttl = n as u32, "a lifetime"),
    ];
    for (limit, fill, why) in limits {
        assert_eq!(refusal(entry(), |entry| fill(entry, limit)), "", "{why}");
        assert!(refusal(entry(), |entry| fill(entry, limit + 1)).contains(why), "{why}");
    }
}

#[test]
fn all_of_an_entrys_text_counts_towards_32_kib() {
    let mut full = entry();
    (full.id, full.hint, full.dns_names, full.serves) = ("id".into(), "hint".into(), names(1), names(1));
    (full.federates_with, full.attributes) = (vec![parse("b.test")].into(), [("k".into(), "v".into())].into());
    let held = ["spiffe://a.test/web", "spiffe://a.test/node", "unix:uid:1", "id", "hint", "n0.test", "n0.test"];
    let room = 32 * 1024 - held.concat().len() - "b.test".len() - "kv".len();
    full.audiences = (0..room).step_by(2000).map(|start| letters(2000.min(room - start))).collect();
    assert_eq!(refusal(full.clone(), |_| {}), "");
    assert!(refusal(full, |entry| entry.hint.push('!')).contains("32768 bytes of text"));
}

fn store(entry: &mut Entry, second_selector: &str) {
    (entry.store_svid, entry.selectors) = (true, selector_set([parse("vault:a"), parse(second_selector)]));
}

#[test]
fn an_entry_is_refused_for_its_cause_and_its_near_miss_is_accepted() {
    let cases: [(Edit, Edit, &str); 7] = [
        (|e| e.id = "Az09._-".into(), |e| e.id = "a/b".into(), "an entry ID"),
        (|e| e.allows_jwt = false, |e| (e.allows_x509, e.allows_jwt) = (false, false), "at least one profile"),
        (|e| e.allows_x509 = false, |e| (e.allows_x509, e.allows_jwt) = (false, false), "at least one profile"),
        (|e| e.expires_at = 1, |e| e.expires_at = -1, "not negative"),
        (|e| store(e, "vault:b"), |e| store(e, "unix:uid:1"), "types must be the same"),
        (|e| e.serves = vec![letters(1)].into(), |e| e.serves = vec![String::new()].into(), "an audience is 1 to"),
        (
            |e| e.federates_with = vec![parse("b.test")].into(),
            |e| e.federates_with = vec![parse("a.test")].into(),
            "its own",
        ),
    ];
    for (good, bad, why) in cases {
        assert_eq!(refusal(entry(), good), "", "{why}");
        assert!(refusal(entry(), bad).contains(why), "{why}");
    }
    assert_eq!(refusal(entry(), |e| e.selectors = selector_set([parse("unix:uid:1"), parse("k8s:ns:a")])), "");
}

#[test]
fn an_entry_ends_at_its_expiry_and_never_without_one() {
    let ending = Entry { expires_at: 100, ..entry() };
    assert_eq!([99, 100, 101].map(|unix| ending.is_expired(unix)), [false, true, true]);
    assert!(!entry().is_expired(i64::MAX));
}

#[test]
fn a_token_is_for_listed_audiences_only_or_for_any_without_a_list() {
    let listed = Entry { audiences: names(2), ..entry() };
    assert!(listed.may_ask_for(&names(1)) && listed.may_ask_for(&names(2)) && !listed.may_ask_for(&names(3)));
    assert!(entry().may_ask_for(&names(3)));
    assert!(!Entry { allows_jwt: false, ..entry() }.may_ask_for(&names(1)));
}

#[test]
fn a_token_has_1_to_256_audiences_of_8_kib_together() {
    assert_eq!([0, 1, 256, 257].map(|count| check_audiences(&names(count)).is_ok()), [false, true, true, false]);
    let mut audiences = vec![letters(2048); 4];
    assert_eq!(check_audiences(&audiences), Ok(()));
    audiences.push(letters(1));
    assert!(check_audiences(&audiences).unwrap_err().0.contains("8192 bytes together"));
    assert!(check_audiences(&[String::new()]).is_err());
}

#[test]
fn an_emptied_list_equals_one_that_was_never_set() {
    assert_eq!(Entry { audiences: Vec::new().into(), ..entry() }, entry());
}

#[test]
fn an_attribute_has_a_plain_name_of_1_to_64_bytes() {
    for good in [letters(1), letters(64), "Az09._-".into()] {
        assert_eq!(attributes::check_pair(&good, "v"), Ok(()));
    }
    for bad in [letters(0), letters(65), "a b".into(), "a=b".into()] {
        assert!(matches!(attributes::check_pair(&bad, "v"), Err(AttributeError::Name(_))), "{bad}");
    }
}

#[test]
fn attributes_fit_in_1024_bytes_when_encoded() {
    let check = |value: String| attributes::check(&[("k".into(), value)].into());
    assert_eq!(check(letters(1022)), Ok(()));
    assert_eq!(check(letters(1023)), Err(AttributeError::TooLarge));
    assert_eq!(check("/".repeat(341)), Err(AttributeError::TooLarge));
    let alone = [1024, 1025].map(|bytes| attributes::check_pair("k", &letters(bytes)));
    assert_eq!(alone, [Ok(()), Err(AttributeError::TooLarge)]);
}
