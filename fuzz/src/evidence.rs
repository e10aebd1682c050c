//! What nodes, the kernel and an API server hand us: PKCS #7, TPM structures, `/proc` and a token's claims.

use std::sync::{Arc, LazyLock};

use base64::{Engine, engine::general_purpose::STANDARD};
use bonafide_ca::{Form, KeyType, MemoryKey, SigningKey};
use bonafide_core::{jws, sha256};
use tpm2_protocol::data::{TpmsAttest, TpmtSignature};

use crate::{
    Parser,
    kit::{OWN, START, text, texts},
    private::{cgroup, ksa_claims, linux, pkcs7::SignedData, tpm_keys},
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "pkcs7", check: pkcs7, seeds: || vec![signed_data(true), signed_data(false)] },
    Parser { name: "tpm", check: tpm, seeds: tpm_structures },
    Parser { name: "cgroup", check: cgroups, seeds: cgroup_files },
    Parser {
        name: "proc-status",
        check: status,
        seeds: || texts(&["Name:\ta\nUid:\t1\t2\t3\t4\nGid:\t5\t6\t7\t8\nGroups:\t9 10 \n"]),
    },
    Parser { name: "ksa-claims", check: token_claims, seeds: || texts(&[POD_CLAIMS]) },
];

const DOCUMENT: &[u8] = br#"{"accountId": "1"}"#;

/// New in each run, since RSA keys are too long to write down.
pub static CLOUD_KEY: LazyLock<Arc<MemoryKey>> =
    LazyLock::new(|| MemoryKey::from_der(&MemoryKey::generate(KeyType::Rsa2048).unwrap()).unwrap());

pub fn sized(bytes: &[u8]) -> Vec<u8> {
    [&u16::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat()
}

fn signed_data(with_attributes: bool) -> Vec<u8> {
    let definite = |tag: u8, inside: &[u8]| [&[tag, 0x82], &*sized(inside)].concat();
    let open_ended = |tag: u8, parts: &[&[u8]]| [&[tag, 0x80], &*parts.concat(), &[0, 0]].concat();
    let pkcs = |number: u8, item: u8| vec![6, 9, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, number, item];
    let typed = |kind, value: &[u8]| open_ended(0x30, &[&pkcs(7, kind), &open_ended(0xa0, &[value])]);

    let digest = definite(0x30, &[pkcs(9, 4), definite(0x31, &definite(4, &sha256(DOCUMENT)))].concat());
    let (attributes, signed) = if with_attributes {
        (definite(0xa0, &digest), definite(0x31, &digest))
    } else {
        (Vec::new(), DOCUMENT.into())
    };
    let (unread, signature) = (&[0x30, 0][..], definite(4, &CLOUD_KEY.sign(&signed, Form::X509).unwrap()));
    let signers = definite(0x31, &open_ended(0x30, &[unread, unread, unread, &attributes, unread, &signature]));
    let content = typed(1, &open_ended(0x24, &[&definite(4, &DOCUMENT[..5]), &definite(4, &DOCUMENT[5..])]));
    typed(2, &open_ended(0x30, &[unread, unread, &content, &definite(0xa0, unread), &signers]))
}

fn pkcs7(data: &[u8]) -> Option<()> {
    let parsed = SignedData::from_base64(&STANDARD.encode(data))?;
    assert_eq!(parsed.content_signed_by(CLOUD_KEY.public_key())?, DOCUMENT, "nobody signed this");
    Some(())
}

/// An RSA and an ECC public area, an ECDSA and an RSA signature, and a certification.
fn tpm_structures() -> Vec<Vec<u8>> {
    let layout = |fixed: &str, parts: &[&[u8]]| {
        [hex::decode(fixed.replace(' ', "")).unwrap(), parts.iter().flat_map(|part| sized(part)).collect()].concat()
    };
    let (rsa, ecc) = (CLOUD_KEY.public_key().jwk(), OWN.key.public_key().jwk());
    let [n, x, y] = [&rsa.n, &ecc.x, &ecc.y].map(|number| jws::decode(number).unwrap());
    let name = [&[0, 0x0b], &*x].concat();
    vec![
        layout("0001 000b 00050072 0000 0010 0014 000b 0800 00000000", &[&n]),
        layout("0023 000b 00050072 0000 0010 0018 000b 0003 0010", &[&x, &y]),
        layout("0018 000b", &[&x, &y]),
        layout("0014 000b", &[&n]),
        [layout("ff544347 8017", &[&name, b"nonce"]), layout(&"00".repeat(25), &[&name, &name])].concat(),
    ]
}

fn tpm(data: &[u8]) -> Option<()> {
    let key = tpm_keys::Key::parse(data).map(|key| assert!(!key.verifies(b"a challenge", data)));
    let signature = tpm_keys::decode::<TpmtSignature>(data).map(|signature| drop(tpm_keys::plain(&signature)));
    key.or(signature).or(tpm_keys::decode::<TpmsAttest>(data).map(drop))
}

/// A caller's file, a NUL, and the agent's.
fn cgroup_files() -> Vec<Vec<u8>> {
    let (id, uid) = ("1a".repeat(32), "01234567-89ab-cdef-0123-456789abcdef");
    let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
    texts(&[
        &format!("0::/kubepods.slice/{slice}/cri-containerd-{id}.scope\n\x000::/system.slice/agent.service\n"),
        &format!("2:cpu:/kubepods/pod{uid}/{id}\n1:name=systemd:/kubepods/pod{uid}/{id}\n\x002:cpu:/\n"),
        &format!("0::/system.slice/containerd.service/{slice}:cri-containerd:{id}\n\x000::/"),
        &format!("0::/user.slice/user@1.service/libpod-{id}.scope/container\n\x000::/a/container"),
    ])
}

fn cgroups(data: &[u8]) -> Option<()> {
    let (callers, agents) = text(data)?.split_once('\0')?;
    let container = cgroup::parse(callers, agents).ok()??;
    assert!(container.id.len() == 64 && callers.contains(&container.id));
    // A workload may make cgroups below its own, under any name.
    let child = "f0".repeat(32);
    if let [line] = callers.split_terminator('\n').collect::<Vec<_>>()[..] {
        let below = cgroup::parse(&format!("{line}/docker-{child}.scope"), agents).unwrap();
        assert!(below.is_some_and(|found| found == container) || agents.contains(&container.id));
    }
    Some(())
}

fn status(data: &[u8]) -> Option<()> {
    linux::parse_status(&String::from_utf8_lossy(data)).map(drop)
}

const POD_CLAIMS: &str = r#"{"iss":"k","aud":["k"],"iat":1800000000,"exp":1831536000,"kubernetes.io":{"namespace":"a",
"serviceaccount":{"name":"b","uid":"c"},"pod":{"name":"d","uid":"e"},"warnafter":1800003607}}"#;

fn token_claims(data: &[u8]) -> Option<()> {
    let (grant, expiry) = ksa_claims::read(&jws::encode(data), START, 86_400).ok()?;
    assert!(expiry.nominal <= expiry.actual && grant.audience.len() <= 256);
    Some(())
}
