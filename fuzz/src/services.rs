//! An OpenTelemetry collector's and Vault's answers, which come from the stand-in, and the settings for a collector.

use std::{
    io::Write,
    sync::{Arc, LazyLock},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use bonafide_ca::{SigningKey, upstream::Request};
use bonafide_core::{pem, x509};
use bonafide_keys::{
    Managers, Secret, Upstream,
    vault::{Login, Settings, Vault},
};
use bonafide_policy::Lost;
use serde_json::json;

use crate::{
    Parser,
    keys::{is_our_kek, kek_text},
    kit::{OWN, START, STRANGER, block_on, parsed, text, texts, with_root_file},
    private::otlp::Exporter,
    stand_in,
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "otlp-answer", check: otlp_answer, seeds: otlp_answers },
    Parser {
        name: "otlp-settings",
        check: otlp_settings,
        seeds: || texts(&["https://[::1]:2/a?b\nkey=a%20b, c=\nzone=a", "http://a.test\n\n"]),
    },
    Parser { name: "vault-answer", check: vault_answer, seeds: vault_answers },
];

fn otlp_answers() -> Vec<Vec<u8>> {
    let busy = |until: &str| format!("HTTP/1.1 503 -\r\nretry-after: {until}\r\n\r\n\x12\x04busy").into();
    vec![
        stand_in::response(200, b""),
        stand_in::response(200, b"\x0a\x07\x08\x01\x12\x03why"),
        stand_in::response(400, b"\x12\x03why"),
        busy("7"),
        busy("Fri, 31 Dec 2100 23:59:59 GMT"),
    ]
}

/// Records count as delivered only after a success, and no more are lost than were sent.
fn otlp_answer(answer: &[u8]) -> Option<()> {
    const LINES: &[u8] = b"{\"outcome\":\"allow\"}\n{}\n";
    stand_in::answer_with(answer.into());
    let error = match Exporter::new(&stand_in::url(), |_| None).unwrap().write(LINES) {
        Ok(written) => {
            assert!(written == LINES.len() && answer.windows(2).any(|pair| pair == b" 2"));
            return Some(());
        }
        Err(error) => error,
    };
    if let Some(lost) = error.get_ref().and_then(|cause| cause.downcast_ref::<Lost>()) {
        assert!((1..=2).contains(&lost.records) && lost.bytes == LINES.len());
    }
    let shown = error.to_string();
    assert!(!shown.contains(char::is_control) && shown.chars().count() < 400);
    (!shown.contains("can't reach")).then_some(())
}

/// Three lines: the URL, the headers and the resource. Nothing is sent, and no error shows a header's value.
fn otlp_settings(data: &[u8]) -> Option<()> {
    let [url, headers, resource] = text(data)?.splitn(3, '\n').collect::<Vec<_>>().try_into().ok()?;
    let exporter = with_root_file(|root| {
        Exporter::new(url, |name| match name {
            "OTEL_EXPORTER_OTLP_HEADERS" => Some(format!("authorization=SECRET{headers}")),
            "OTEL_RESOURCE_ATTRIBUTES" => Some(resource.into()),
            "OTEL_EXPORTER_OTLP_CERTIFICATE" => root.to_str().map(String::from),
            _ => None,
        })
    });
    exporter.map_err(|error| assert!(!error.to_string().contains("SECRET"))).ok()?;
    assert!(url.to_lowercase().starts_with("http"));
    Some(())
}

/// The first byte chooses the status.
fn vault_answers() -> Vec<Vec<u8>> {
    let [certificate, root] =
        [OWN.issue(&OWN.ca_params(), &STRANGER), OWN.root()].map(|der| pem::encode("CERTIFICATE", [der]));
    texts(&[
        &format!("0{}", json!({ "data": { "plaintext": STANDARD.encode(kek_text()) } })),
        &format!("0{}", json!({ "data": { "certificate": certificate, "issuing_ca": root, "ca_chain": [] } })),
        &format!("1{}", json!({ "errors": ["a\nb", "notBefore"] })),
    ])
}

/// Only the body is the fuzzer's, so that it can name no other host to go to.
fn vault_answer(data: &[u8]) -> Option<()> {
    static VAULT: LazyLock<Arc<Vault>> = LazyLock::new(|| {
        // The stand-in takes any text for a token.
        let login = Login::Token(Secret::Variable("PARSER"));
        let settings = |ca_file| Settings { address: stand_in::url(), namespace: None, ca_file, login };
        with_root_file(|root| Vault::new(settings(Some(root.into()))).unwrap().into())
    });
    let (status, body) = data.split_first().map(|(choice, body)| (if choice % 2 == 0 { 200 } else { 400 }, body))?;
    stand_in::answer_with(stand_in::response(status, body));
    let is_safe_to_log = |error: anyhow::Error| {
        let shown = format!("{error:#}");
        assert!(!shown.contains(char::is_control) && shown.chars().count() < 700);
        assert!(status != 200 || !shown.contains("abababab"));
    };

    let managers = Managers::new(None, Some(VAULT.clone()));
    let kek = block_on(managers.unwrap(&parsed("vault:a/b"), "a.test", b"")).map_err(is_safe_to_log).ok();
    let request = Request::new(OWN.domain.clone(), STRANGER.key.clone()).unwrap();
    let upstream = Upstream::vault(VAULT.clone(), parsed("pki"), None).unwrap();
    let chain = block_on(upstream.certify(&request, START, START + 600)).map_err(is_safe_to_log).ok();
    if let Some(chain) = &chain {
        assert_eq!(x509::parse(&chain.certificate).unwrap().public_key().raw, STRANGER.key.public_key().spki());
    }
    assert!(status == 200 || (kek.is_none() && chain.is_none()));
    (status != 200 || kek.is_some_and(|kek| is_our_kek(&kek)) || chain.is_some()).then_some(())
}
