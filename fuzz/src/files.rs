//! Files that operators write or are sent: declarations, configuration, policies and offers.

use std::path::PathBuf;

use bonafide_core::pem;
use bonafide_policy::Policy;
use bonafide_proto::{convert::spire, v1};
use bonafide_proxy::ConfigFile;
use bonafide_runtime::config::Document;
use bonafide_server::fuzzing::Settings;
use serde_json::{Value, json};

use crate::{
    Parser,
    kit::{OWN, as_saved, file, text, texts},
    private::{agent_options, apply_file, signer_options, source, spire_file},
};

pub const PARSERS: &[Parser] = &[
    Parser {
        name: "apply",
        check: apply,
        seeds: || texts(&[ENTRY, EDGE, "[[policy]]\naudience = 'a'\ntext = '''b\r\n'''"]),
    },
    Parser { name: "config", check: config, seeds: configs },
    Parser { name: "server-config", check: server_config, seeds: || texts(&[SERVER]) },
    Parser { name: "agent-config", check: agent_config, seeds: || texts(&[AGENT]) },
    Parser { name: "signer-config", check: signer_config, seeds: || texts(&[SIGNER]) },
    Parser { name: "spire-file", check: spire_entries, seeds: || texts(&[SPIRE_ENTRIES]) },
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

const SERVER: &str = r#"trust_domain = "a.test"
data_dir = "/none"
advertise = "a:1,[::1]:2"
store = "postgres://u@db/d"
max_svid_ttl = "1h"
x509_ttl = "9m"
revocation_bound = "30s"
refresh_hint = "5s"
federation_listen = "[::1]:2"
jwt_issuer = "https://a.test/b"
[keys]
kek_wrapper = "vault:a/b"
vault_addr = "https://vault.test"
vault_role_id = "a"
[backup]
dir = "/none"
every = "1h"
keep = 2
"#;

fn server_config(data: &[u8]) -> Option<()> {
    let options = Document::new("server.toml".as_ref(), text(data)?.into()).parse::<bonafide_server::Options>();
    let settings = Settings::try_from(options.ok()?).ok()?;
    let lifetimes = [settings.x509_ttl, settings.jwt_ttl];
    assert!(lifetimes.iter().all(|ttl| ttl.as_secs() >= 5 && *ttl <= settings.bounds.max_svid_ttl));
    assert!(settings.refresh_hint.as_secs() >= 1);
    Some(())
}

/// Puts an invite first. No error shows its token, and CRLF and a byte-order mark change nothing.
fn after_invite<T>(data: &[u8], read: impl Fn(Option<PathBuf>) -> anyhow::Result<T>) -> Option<T> {
    let rest = text(data).filter(|rest| !rest.contains('\r'))?;
    let whole = format!("join = 'bonafide://a:1/a.test/{}/SECRET'\n{rest}", "ab".repeat(32));
    let [plain, saved] = [whole.clone().into(), as_saved(&whole)].map(|bytes| read(Some(file(&bytes).path().into())));
    assert_eq!(plain.is_ok(), saved.is_ok());
    plain.map_err(|error| assert!(rest.contains("SECRET") || !format!("{error:#}").contains("SECRET"))).ok()
}

const AGENT: &str = r#"servers = "a:1"
socket_mode = "0660"
prefetch = 1
docker_socket = ["/none"]
node = { attestor = "x509pop" }
kubelet = { address = "a" }
sds = { default_svid_name = "a", default_bundle_name = "b" }
observe = { metrics_listen = "[::1]:1", log_level = "warn" }
[[routes.reports]]
methods = ["GET"]
path = "/tenants/{tenant}/**"
audience = "reports"
action = "Read"
"#;

fn agent_config(data: &[u8]) -> Option<()> {
    let options = after_invite(data, |config| agent_options::Options { config, ..Default::default() }.with_file())?;
    assert!(options.invite().unwrap().is_some() && options.socket_mode.is_none_or(|mode| mode.0 <= 0o777));
    assert_ne!(options.sds.default_svid_name, options.sds.default_bundle_name);
    options.routes.values().for_each(|routes| drop(routes.call("GET", "/tenants/acme/a")));
    Some(())
}

const SIGNER: &str = r#"cluster = "prod"
name = "a"
data_dir = "/none"
socket = "@a"
import_key = ["/none"]
api_server_uid = 1
max_token_ttl = "1h"
"#;

fn signer_config(data: &[u8]) -> Option<()> {
    let settings: signer_options::Settings =
        after_invite(data, |config| signer_options::Options { config, ..Default::default() }.with_file()?.try_into())?;
    // They become segments of the signer's ID.
    let id = bonafide_core::SpiffeId::from_parts("a.test", &format!("/{}/{}", settings.cluster, settings.name));
    assert!(id.unwrap().path().matches('/').count() == 2 && settings.max_token_seconds >= 600);
    Some(())
}

const SPIRE_ENTRIES: &str = r#"{"entries":[{"entry_id":"a","Spiffe_ID":"spiffe://a.test/web","entryExpiry":"7","other":1,
"parent_id":{"trust_domain":"a.test","path":"/node"},"selectors":[{"type":"unix","value":"uid:1"}],"dns_names":["a.test"],
"federates_with":["spiffe://b.test"],"x509_svid_ttl":60,"hint":null,"additional_attributes":{"jwt_svid_include_jti":true}},1]}"#;

/// Each item is taken or reported, and what the server then takes, it can store.
fn spire_entries(data: &[u8]) -> Option<()> {
    let mut entries = Vec::new();
    let left_behind = spire_file::read(file(data).path(), |entry| entries.push(entry)).ok()?;
    let json: Value = serde_json::from_slice(data).ok()?;
    let items = json.get("entries").or(json.get("Entries"))?.as_array().unwrap();
    assert_eq!(entries.len() + left_behind.iter().filter(|one| one.kind == "entry").count(), items.len());
    let entry = spire::new_entry(entries.pop()?).ok()?;
    entry.check(&OWN.domain).ok()?;
    assert_eq!(bonafide_core::Entry::try_from(v1::Entry::from(&entry)).unwrap(), entry);
    Some(())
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
