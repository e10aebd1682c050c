//! Short texts: IDs, selectors, attributes, templates and the like.

use bonafide_ca::KeyType;
use bonafide_core::{
    Entry, IdPrefix, Selector, Serial, SpiffeId, Stamp, TrustDomain, attributes,
    key::Fingerprint,
    migration::{Form, Stage},
    template::IdPattern,
};
use bonafide_proto::invite::Invite;
use bonafide_runtime::config::Span;
use bonafide_server::{checkpoint::Point, fuzzing::parse_page_token};

use crate::{
    Parser,
    kit::{OWN, parsed, round_trip, text, texts},
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "id", check: id, seeds: || texts(&["spiffe://a.test/ns/web-1/x_y.z", "spiffe://a.test"]) },
    Parser {
        name: "word",
        check: word,
        seeds: || {
            texts(&[
                "unix:uid:0",
                "12.3",
                "0x0a:ff",
                "svid-only",
                "header:X-Key",
                "ec-p256",
                &pin(),
                &format!("7:{}", pin()),
            ])
        },
    },
    Parser { name: "duration", check: duration, seeds: || texts(&["90s", "1h 30m", "1.5days", "2years3months4ns"]) },
    Parser {
        name: "invite",
        check: invite,
        seeds: || texts(&[&format!(" bonafide://a:1,[::1]:2/a.test/{}/t\r\n", pin())]),
    },
    Parser { name: "socket-address", check: socket, seeds: || texts(&["unix:///run/a%20b.sock", "tcp://[::1]:80"]) },
    Parser {
        name: "store-url",
        check: store_url,
        seeds: || texts(&["postgres://u:p@db:5,[::1]:6/d?sslmode=verify-full&sslcert=a&sslkey=b&options=c", "p%40ss"]),
    },
    Parser { name: "attributes", check: pairs, seeds: || texts(&["tenant=acme&team=a+b%26%C3%A9"]) },
    Parser {
        name: "template",
        check: template,
        seeds: || {
            texts(&[
                "spiffe://a.test/ns/{k8s.ns}/sa/x-{k8s.sa}\n{k8s.ns-label:team}\npayments",
                "spiffe://a.test/{node.aws_iid:account_id}/{k8s.cluster}.z\nacme\n1",
            ])
        },
    },
];

fn id(data: &[u8]) -> Option<()> {
    let text = text(data)?;
    round_trip::<TrustDomain>(text);
    let id = round_trip::<SpiffeId>(text)?;
    assert_eq!(id.as_str(), text, "an ID is never normalised");
    assert_eq!(SpiffeId::from_parts(id.domain_name(), id.path()).as_ref(), Ok(&id));
    assert!(id.path().split('/').skip(1).all(|segment| !["", ".", ".."].contains(&segment)));
    assert!(text["spiffe://".len()..].bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte)));
    let prefix = round_trip::<IdPrefix>(text).unwrap();
    assert!(prefix.covers(&id));
    assert!(!format!("{text}x").parse().is_ok_and(|longer| prefix.covers(&longer)));
    Some(())
}

fn word(data: &[u8]) -> Option<()> {
    let text = text(data)?;
    let accepted = [
        round_trip::<Selector>(text).map(|selector| assert_eq!(Some(selector.parts()), text.split_once(':'))),
        round_trip::<Serial>(text).map(|serial| assert_eq!(Serial::from_bytes(serial.as_bytes()), Ok(serial))),
        round_trip::<Stamp>(text).map(drop),
        round_trip::<Fingerprint>(text).map(drop),
        round_trip::<Stage>(text).map(drop),
        round_trip::<Form>(text).map(drop),
        round_trip::<KeyType>(text).map(drop),
        round_trip::<Point>(text).map(drop),
        parse_page_token(text).ok().map(drop),
    ];
    accepted.into_iter().flatten().next()
}

fn pin() -> String {
    "ab".repeat(32)
}

fn duration(data: &[u8]) -> Option<()> {
    round_trip::<Span>(text(data)?).map(drop)
}

fn invite(data: &[u8]) -> Option<()> {
    let invite: Invite = text(data)?.parse().ok()?;
    assert_eq!(invite.reveal().parse(), Ok(invite));
    Some(())
}

fn socket(data: &[u8]) -> Option<()> {
    let address: bonafide_workload::Address = text(data)?.parse().ok()?;
    assert!(!address.to_string().contains(char::is_control));
    Some(())
}

/// Reads the input as a URL, and as part of a password in one. What is printed never shows the password.
fn store_url(data: &[u8]) -> Option<()> {
    let text = text(data)?;
    let print = |url: &str| url.parse::<bonafide_store::Address>().map(|address| address.to_string());
    let around = [format!("postgres://u:{text}SECRET@db/d"), format!("postgres://u:SECRET{text}@db/d")];
    let printed = around.map(|url| print(&url));
    for shown in &printed {
        assert!(text.contains("SECRET") || !format!("{shown:?}").contains("SECRET"), "{shown:?}");
    }
    (print(text).is_ok() || printed[0].is_ok()).then_some(())
}

fn pairs(data: &[u8]) -> Option<()> {
    let pairs = attributes::decode(text(data)?).ok()?;
    assert_eq!(attributes::decode(&attributes::encode(&pairs)), Ok(pairs));
    Some(())
}

/// Three lines: the ID, an attribute, and the value of every placeholder.
fn template(data: &[u8]) -> Option<()> {
    let [pattern, tenant, value] = text(data)?.splitn(3, '\n').collect::<Vec<_>>().try_into().ok()?;
    let id = round_trip::<IdPattern>(pattern)?.into();
    let mut entry = Entry::new(id, parsed("spiffe://a.test/node"), [parsed("k8s:ns:a")]);
    entry.attributes.insert("tenant".into(), tenant.into());
    entry.check(&OWN.domain).ok()?;
    let instance = entry.instance("pod", &OWN.domain, |_| Some(value))?;
    let id = &instance.spiffe_id;
    assert!(id.is_in(&OWN.domain) && !id.is_reserved() && !instance.is_template());
    assert_eq!(id.as_str().split('/').count(), entry.spiffe_id.as_str().split('/').count() - slashes_in_names(&entry));
    assert!(entry.could_give(id));
    Some(())
}

fn slashes_in_names(entry: &Entry) -> usize {
    let names = entry.spiffe_id.as_str().split('{').filter_map(|piece| Some(piece.split_once('}')?.0));
    names.map(|name| name.matches('/').count()).sum()
}
