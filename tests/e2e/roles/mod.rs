//! Roles and approvals, through admin commands over https.

mod approvals;
mod escalation;
mod scopes;

use std::path::PathBuf;

use bonafide_proto::{
    channel::Channel,
    spire::{
        svid::{MintJwtsvidRequest, MintX509svidRequest, svid_client::SvidClient},
        types,
    },
};
use bonafide_testkit::*;
use serde_json::Value;
use tempfile::TempDir;
use tonic::Status;

use crate::{
    federation::{kit::write_file, stand_in::Keys},
    simulated::{Remote, create_all, csr_for, mint, new_key, wire_entry, wire_id},
};

/// The payments team's limits.
const PAYMENTS: &str = "--prefix ~/pay --parent ~/pay/nodes --parent ~/cluster --audience pay-api \
                        --attribute tenant=pay --dns-name pay.test --federates-with b.test";
const BROKER_RULE: &str = "credentials rule set r --purpose p --cloud other --role r --audience a --id ~/pay/web";

/// In commands, `~` stands for `spiffe://a.test`.
fn expand(words: &str) -> String {
    words.replace('~', "spiffe://a.test")
}

/// A server, and on the node `/office` the people who administer it.
struct World {
    server: Server,
    office: Agent,
    files: TempDir,
    _port: Port,
}

impl World {
    /// Each person is a path, and the role and limits that it is granted, if any.
    async fn start(people: &[(&str, &str)]) -> Self {
        let (files, ca, port) = (temp_dir(), Keys::new(), Port::reserve());
        let ((certificate, key), address, directory) = (ca.server_files(None), port.address(), files.path().display());
        for (name, text) in [("ca", ca.root_pem()), ("cert", certificate), ("key", key)] {
            std::fs::write(files.path().join(name), text).unwrap();
        }
        let flags = format!(
            "--admin-id ~/pay/flagged --x509pop-ca {directory}/ca --broker-issuer https://{address}/broker \
             --federation-listen {address} --federation-cert {directory}/cert --federation-key {directory}/key"
        );
        let server = Server::start("a.test", expand(&flags)).await;
        let value = own_uid_selector().replace("unix:", "");
        let selectors = vec![types::Selector { r#type: "unix".into(), value }];
        let entry = |(path, _): &(&str, &str)| types::Entry {
            spiffe_id: wire_id(path),
            selectors: selectors.clone(),
            ..wire_entry("", "/office")
        };
        create_all(&server, people.iter().map(entry).collect()).await;
        let world = Self { office: server.agent("/office").await, server, files, _port: port };
        for (path, role) in people.iter().filter(|(_, role)| !role.is_empty()) {
            world.local(&format!("role grant {role} --id ~{path}")).ok().await;
        }
        world
    }

    fn local(&self, words: &str) -> Command {
        self.server.admin(expand(words))
    }

    fn by(&self, path: &str, words: &str) -> Command {
        let command = self.office.workload(expand(words)).args(["--as", &self.server.id(path)]);
        command.env("BONAFIDE_SERVER", format!("https://{}", self.server.address()))
    }

    async fn refuses(&self, path: &str, words: &str, why: &str) {
        self.by(path, words).run().await.fails(1, &expand(why));
    }

    /// A connection as that ID, for SPIRE's API.
    async fn channel(&self, path: &str) -> Channel {
        let svid = mint(&self.server, &self.server.id(path), 0).await.unwrap();
        Remote::connect(&self.server, Some(&svid)).await.channel
    }

    /// Creates an entry through the admin socket, and gives its entry ID.
    async fn entry(&self, path: &str, parent: &str, flags: &str) -> String {
        let created = self.local(&create(path, parent, flags)).json().await;
        created["entry_id"].as_str().unwrap().into()
    }

    fn file(&self, name: &str, text: &str) -> String {
        write_file(&self.server, name, expand(text)).display().to_string()
    }

    /// The root of a domain that is not ours.
    fn foreign_root(&self) -> PathBuf {
        self.files.path().join("ca")
    }

    fn add_edge(&self, domain: &str, flags: &str) -> String {
        format!("federation add --trust-domain {domain} --bundle {} {flags}", self.foreign_root().display())
    }
}

fn create(path: &str, parent: &str, flags: &str) -> String {
    format!("entry create --id ~{path} --parent ~{parent} --selector test:x {flags}")
}

/// One field of each item of a list, with `spiffe://a.test` left out.
fn column(list: &Value, field: &str) -> Vec<String> {
    let text = |item: &Value| item[field].as_str().unwrap_or_else(|| panic!("no {field} in {item}")).to_owned();
    list.as_array().unwrap().iter().map(|item| text(item).replace("spiffe://a.test", "")).collect()
}

async fn mint_jwt(channel: &Channel, path: &str) -> Result<(), Status> {
    let request = MintJwtsvidRequest { id: wire_id(path), audience: vec!["api".into()], ttl: 0 };
    SvidClient::new(channel.clone()).mint_jwtsvid(request).await.map(drop)
}

/// With the DNS name `asked.test`.
async fn mint_x509(channel: &Channel, path: &str) -> Result<(), Status> {
    let request = MintX509svidRequest { csr: csr_for(&format!("spiffe://a.test{path}"), &new_key()), ttl: 0 };
    SvidClient::new(channel.clone()).mint_x509svid(request).await.map(drop)
}

#[track_caller]
fn assert_denied<T: std::fmt::Debug>(outcome: Result<T, Status>, why: &str) {
    let status = outcome.unwrap_err();
    assert!(status.code() == tonic::Code::PermissionDenied && status.message().contains(&expand(why)), "{status:?}");
}
