//! Key-encryption keys, what they seal, and the names of the keys that wrap them.

use std::sync::LazyLock;

use bonafide_keys::{KeyEncryptionKey, WrapperName, vault::Route};
use url::Url;

use crate::{
    Parser,
    kit::{OWN, as_saved, file, round_trip, text, texts},
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "kek-file", check: kek_file, seeds: || vec![kek_text().into(), as_saved(&kek_text())] },
    Parser { name: "sealed-key", check: sealed_key, seeds: || vec![[LABEL.as_bytes(), b"\n", &SEALED].concat()] },
    Parser {
        name: "wrapper",
        check: wrapper,
        seeds: || texts(&["vault:/team/transit/k.1", "pkcs11:a b", "aws-kms:arn:aws:kms:eu-west-1:1:key/a"]),
    },
];

const LABEL: &str = "a.test/x509/1";

static KEK: LazyLock<KeyEncryptionKey> = LazyLock::new(|| KeyEncryptionKey::from_file(&kek_text()).unwrap());
static SEALED: LazyLock<Vec<u8>> = LazyLock::new(|| KEK.seal(LABEL, &OWN.sec1).unwrap());

pub fn kek_text() -> String {
    format!("bonafide-kek-1:{}\n", "ab".repeat(32))
}

pub fn is_our_kek(key: &KeyEncryptionKey) -> bool {
    key.unseal(LABEL, &SEALED).is_ok()
}

/// Only our key's digits give our key, and no error shows any.
fn kek_file(data: &[u8]) -> Option<()> {
    let read = KeyEncryptionKey::read(file(data).path());
    let key = read.map_err(|error| assert!(!format!("{error:#}").contains("abababab"))).ok()?;
    let text = text(data).unwrap();
    assert_eq!(is_our_kek(&key), text.to_lowercase().contains(kek_text().trim()));
    assert_eq!(is_our_kek(&KeyEncryptionKey::read(file(&as_saved(text)).path()).unwrap()), is_our_kek(&key));
    Some(())
}

/// A label, and on the next line the sealed bytes.
fn sealed_key(data: &[u8]) -> Option<()> {
    let (label, sealed) = data.split_at(data.iter().position(|byte| *byte == b'\n')?);
    let (label, sealed) = (text(label)?, &sealed[1..]);
    assert_eq!(*KEK.unseal(label, &KEK.seal(label, sealed).unwrap()).unwrap(), sealed);
    let key = KEK.unseal(label, sealed).ok()?;
    assert!(label == LABEL && *key == OWN.sec1, "nobody sealed this");
    Some(())
}

/// A path at Vault goes into a URL as it is, and stays below `/v1`.
fn wrapper(data: &[u8]) -> Option<()> {
    let text = text(data)?;
    let stays = |route: &Route| {
        let path = format!("/v1/{route}/encrypt");
        assert_eq!(Url::parse(&format!("https://vault.test{path}")).unwrap().path(), path);
        assert!(!path.contains("//") && !path.contains('%'));
    };
    round_trip::<Route>(text).inspect(stays);
    let name = round_trip::<WrapperName>(text)?;
    assert!(!name.to_string().contains(char::is_control));
    if let WrapperName::Vault { mount, key } = &name {
        [mount, key].into_iter().for_each(stays);
    }
    Some(())
}
