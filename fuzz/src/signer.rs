//! The token signer's files: the keys that it imports, `keys.json` and `tokens.jsonl`. Also the API server's metrics.

use std::{fs, path::Path};

use bonafide_ca::{KeyType, MemoryKey, SigningKey};
use bonafide_core::{jws, pem};
use bonafide_proto::v1::{KsaKey, KsaView};

use crate::{
    Parser,
    keys::kek_text,
    kit::{OWN, PARTNER, START, STRANGER, as_saved, directory, file, text},
    private::{
        import,
        key::TokenKey,
        keyring::{self, Keyring},
        ksa_claims::{Expiry, Grant},
        signer_options::Settings,
        stale::StaleUses,
        token_record::Record,
    },
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "signer-import", check: imported, seeds: key_files },
    Parser { name: "signer-keys", check: saved_keys, seeds: || vec![keys_json()] },
    Parser { name: "signer-tokens", check: tokens, seeds: || vec![TOKENS.into()] },
    Parser { name: "signer-metrics", check: metrics, seeds: || vec![METRICS.into()] },
];

fn key_file() -> String {
    pem::encode("EC PRIVATE KEY", [&OWN.sec1]) + &pem::encode("PUBLIC KEY", [PARTNER.key.public_key().spki()])
}

fn key_files() -> Vec<Vec<u8>> {
    let (rsa, public) = (MemoryKey::generate(KeyType::Rsa2048).unwrap(), OWN.key.public_key().spki());
    vec![key_file().into(), OWN.sec1.clone(), OWN.pkcs8(), rsa.to_vec(), public.into(), STRANGER.root()]
}

/// A file, or the DER of one block. What a key signs verifies under the public key that is published for it.
fn imported(data: &[u8]) -> Option<()> {
    let contents: &str = if data.first() == Some(&0x30) { &pem::encode("KEY", [data]) } else { text(data)? };
    let keys = import::read(file(contents.as_bytes()).path()).ok()?;
    let again = import::read(file(&as_saved(contents)).path()).unwrap();
    assert!(keys.iter().map(|key| &key.public).eq(again.iter().map(|key| &key.public)));
    for imported in keys {
        let Some(der) = imported.private else { continue };
        let key = TokenKey::parse(&der).unwrap();
        let token = format!("{}.e30.{}", key.header, key.sign("e30").unwrap());
        assert!(jws::Unverified::parse(&token).unwrap().is_signed_by(&imported.public));
    }
    Some(())
}

fn settings(data_dir: &Path) -> Settings {
    Settings {
        cluster: "prod".into(),
        name: "a".into(),
        invite: None,
        data_dir: data_dir.into(),
        socket: "@a".into(),
        kubeconfig: None,
        import_key: Vec::new(),
        import_legacy_key: Vec::new(),
        api_server_uid: 0,
        kek_file: None,
        max_token_seconds: 600,
    }
}

fn view() -> KsaView {
    let key = KsaKey { spki: OWN.key.public_key().spki().into(), version: 1, origin: 1, cleared: true };
    KsaView {
        cluster: "prod".into(),
        revision: 1,
        published_versions: vec![1],
        signing_version: 1,
        keys: vec![key],
        ..Default::default()
    }
}

fn keys_json() -> Vec<u8> {
    let home = directory(&[("kek", kek_text().as_bytes()), ("sa.key", key_file().as_bytes())]);
    let settings = Settings { import_key: vec![home.path().join("sa.key")], ..settings(home.path()) };
    Keyring::open(&settings).unwrap().follow(view()).unwrap();
    fs::read(home.path().join(keyring::FILE)).unwrap()
}

/// It signs only with the key that was sealed, as the version that it was sealed for, and publishes that key.
fn saved_keys(data: &[u8]) -> Option<()> {
    let home = directory(&[("kek", kek_text().as_bytes()), (keyring::FILE, data)]);
    let keyring = Keyring::open(&settings(home.path())).ok()?;
    let again = Keyring::read(&settings(home.path())).unwrap();
    assert!(again.view == keyring.view && again.own_keys().eq(keyring.own_keys()));
    keyring.is_ahead_of(&view());
    let key = keyring.signing_key()?;
    assert!(key.public == *OWN.key.public_key() && keyring.view.signing_version == 1);
    assert!(keyring.public_keys().any(|listed| listed.spki == key.public.spki()));
    Some(())
}

const TOKENS: &str = r#"
{"head":{"format":1,"boot":"a","version":1}}
{"gap":[2,{"signed_by":1,"until":2}]}
{"token":[{"version":1,"namespace":"a","account":{"name":"b","uid":"c"},"pod":{"name":"é","uid":"e"},"audience":"f","lifetime":3607},{"nominal":1800000001,"actual":1900000000}]}
"closed"
{"token":[{"vers"#;

/// A restart forgets nothing, and a line that is damaged, and not just cut short, leaves a gap.
fn tokens(data: &[u8]) -> Option<()> {
    let (home, view) = (directory(&[("tokens.jsonl", data)]), view());
    let open = || Record::open(home.path().join("tokens.jsonl"), "a".into(), true, (&view, true), START);
    let mut record = open().ok()?;
    let is_damaged = |line| serde_json::from_slice::<serde::de::IgnoredAny>(line).is_err_and(|error| !error.is_eof());
    assert!(record.tokens.gaps.contains_key(&1) || !data.split(|byte| *byte == b'\n').any(is_damaged));
    let (grant, expiry) = (Grant { version: 1, ..Grant::default() }, Expiry { nominal: START + 1, actual: START + 2 });
    record.add(grant.clone(), expiry, START).unwrap();
    let again = open().unwrap();
    assert!(again.tokens.grants == record.tokens.grants && again.tokens.gaps == record.tokens.gaps);
    assert!(again.tokens.grants.contains_key(&grant) && again.latest_expiry >= expiry.actual);
    Some(())
}

const METRICS: &str = "# HELP a\nprocess_start_time_seconds 1.8e+09\nserviceaccount_stale_tokens_total 3\n";

/// A quiet period goes on only over a page that has the same count.
fn metrics(data: &[u8]) -> Option<()> {
    let (page, mut uses) = (text(data)?, StaleUses::default());
    uses.note(METRICS, 1, 2).unwrap();
    uses.note(page, 3, 4).map_err(|_| assert_eq!(uses.quiet_to, 1)).ok()?;
    assert!(uses.quiet_from == 4 || page.lines().any(|line| line == "serviceaccount_stale_tokens_total 3"));
    Some(())
}
