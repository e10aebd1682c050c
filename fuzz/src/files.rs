//! Files that operators write or are sent: declarations, configuration, policies and offers.

use bonafide_core::pem;
use bonafide_policy::Policy;
use bonafide_proto::v1;
use bonafide_proxy::ConfigFile;
use bonafide_runtime::config::Document;
use serde_json::json;

use crate::{
    Parser,
    kit::{OWN, file, text, texts},
    private::{apply_file, source},
};

pub const PARSERS: &[Parser] = &[
    Parser {
        name: "apply",
        check: apply,
        seeds: || texts(&[ENTRY, EDGE, "[[policy]]\naudience = 'a'\ntext = '''b\r\n'''"]),
    },
    Parser { name: "config", check: config, seeds: configs },
    Parser { name: "policy", check: policy, seeds: || texts(&[POLICY]) },
    Parser { name: "offer", check: offer, seeds: offers },
];

const ENTRY: &str = r#"[[entry]]
id = "spiffe://a.test/{k8s.ns}"
parent = "spiffe://a.test/node"
selectors = ["unix:uid:1"]
profiles = ["jwt"]
x509_ttl = "1h 5s"
expires_at = 2030-01-31T12:00:00Z
attributes = { tenant = "acme" }
"#;

const EDGE: &str = r#"[[edge]]
trust_domain = "b.test"
url = "https://b.test"
profile = "https_spiffe"
allow = ["spiffe://b.test/web"]
max_stale = "90s"
expires_at = 5
grants = { reports = ["Read"] }
assign_attributes = [{ prefix = "spiffe://b.test", name = "a", value = "b" }]
"#;

/// What `apply` takes, `export` writes, and `apply` then takes as the same.
fn apply(data: &[u8]) -> Option<()> {
    // The fuzzer is not to choose other files to open.
    let is_alone = |item: &toml::Value| item.is_table() && item.get("file").or(item.get("bundle_file")).is_none();
    let tables: toml::Table = text(data)?.parse().ok()?;
    tables.values().all(|items| items.as_array().is_some_and(|items| items.iter().all(is_alone))).then_some(())?;

    let read = |text: &[u8]| apply_file::read(file(text).path());
    let export = |items: Vec<v1::Declaration>| toml::to_string(&apply_file::File::of(items).unwrap()).unwrap();
    let exported = export(read(data).ok()?);
    assert_eq!(export(read(exported.as_bytes()).unwrap()), exported);
    Some(())
}

fn configs() -> Vec<Vec<u8>> {
    let proxy = [
        include_str!("../../examples/federation/reports.toml"),
        include_str!("../../examples/federation/payments.toml"),
    ];
    [texts(&proxy), texts(&[include_str!("../../deploy/deb/etc/server.toml")])].concat()
}

fn config(data: &[u8]) -> Option<()> {
    let server = Document::new("server.toml".as_ref(), text(data)?.into()).parse::<bonafide_server::Options>();
    (ConfigFile::read(file(data).path().into()).is_ok() || server.is_ok()).then_some(())
}

const POLICY: &str = r#"@low_risk("Read") // why
permit(principal == Workload::"spiffe://a.test/web", action in [Action::"Read"], resource)
when { principal.tenant == resource.tenant && principal.path like "/w*" };
forbid(principal, action, resource) when { if principal.hasTag("a\"") then 1 + 2 < 3 else false };
"#;

fn policy(data: &[u8]) -> Option<()> {
    let text = text(data)?;
    let validated = Policy::validate(text).ok()?;
    // Receivers parse what the server has validated.
    let parsed = Policy::parse(&Policy::normalize(text).unwrap()).unwrap();
    assert!(parsed.rules() == validated.rules() && parsed.actions().eq(validated.actions()));
    Some(())
}

fn offers() -> Vec<Vec<u8>> {
    let key = "ab".repeat(32);
    let offer = json!({
        "bonafide_offer": 1, "trust_domain": "b.test", "url": "https://b.test", "profile": "https_spiffe",
        "endpoint_id": "spiffe://b.test/spire/server", "continuity_key": key, "roots": [key],
    });
    texts(&[&offer.to_string(), &OWN.bundle().to_json(), &pem::encode("CERTIFICATE", [OWN.root()])])
}

/// What a partner sends: an offer, or a bundle in either form.
fn offer(data: &[u8]) -> Option<()> {
    #[derive(clap::Parser)]
    struct Command {
        #[command(flatten)]
        source: source::SourceArgs,
    }
    if source::parse_bundle(data).is_ok() {
        return Some(());
    }
    let file = file(data);
    let command: Command = clap::Parser::parse_from(["add", "--offer", file.path().to_str().unwrap()]);
    let edge = command.source.read(None).ok()?.edge;
    assert_eq!(edge.source.unwrap().pin.len(), 64, "an offer always pins a key");
    Some(())
}
