//! An agent with several addresses, and a server with too much to do. Each relay stands for one replica.

use std::net::SocketAddr;

use bonafide_proto::{busy, channel::Channel, spire::entry::ListEntriesRequest};
use bonafide_testkit::*;
use bonafide_tls::PrivateKey;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tonic::{Code, Request, Status};

use crate::simulated::*;

const FOLLOWING: &str = "following the server";

fn connections(agent: &Agent) -> Vec<String> {
    agent.logs().lines().filter(|line| line.contains(FOLLOWING)).map(Into::into).collect()
}

fn is_at(agent: &Agent, address: SocketAddr) -> bool {
    connections(agent).last().is_some_and(|line| line.contains(&format!("server={address} ")))
}

#[track_caller]
fn assert_resumed(line: &str) {
    assert!(line.contains("entries=0 resumed=true"), "{line}");
}

/// The agent, the relay that it prefers, and the other.
async fn behind_two(server: &Server, flags: &str) -> (Agent, Relay, Relay) {
    let (one, other) = tokio::join!(Relay::to(server.address()), Relay::to(server.address()));
    let dead = Port::reserve();
    let addresses = format!("{},{},{}", dead.address(), one.address(), other.address());
    server.create_entry("/web", "/node", "").await;
    let invite = server.admin(format!("node invite --id {} --address {addresses}", server.id("/node"))).ok().await;
    let agent = Agent::join(&invite, flags).await;
    if is_at(&agent, one.address()) { (agent, one, other) } else { (agent, other, one) }
}

#[tokio::test]
async fn no_request_fails_when_a_replica_goes_and_the_agent_returns_to_it_later() {
    let server = Server::start("a.test", "--revocation-bound 4s").await;
    let (agent, favourite, other) = behind_two(&server, "--prefetch 0").await;
    favourite.reset();
    let (jwt, x509) = tokio::join!(agent.fetch_jwt("one"), agent.fetch_x509());
    assert!(jwt.is_ok() && x509.is_ok() && is_at(&agent, other.address()), "{jwt:?}");

    favourite.restore();
    let mut audiences = 0..;
    let is_back = async || {
        agent.fetch_jwt(&audiences.next().unwrap().to_string()).await.unwrap();
        is_at(&agent, favourite.address())
    };
    eventually("the agent is back at its favourite", is_back).await;
    connections(&agent)[1..].iter().for_each(|line| assert_resumed(line));
}

#[tokio::test]
async fn a_request_that_a_replica_sits_on_is_answered_by_another() {
    let server = Server::start("a.test", "").await;
    let (agent, favourite, other) = behind_two(&server, "").await;
    favourite.stall();
    agent.fetch_jwt("api").await.unwrap();
    assert!(is_at(&agent, other.address()));
}

#[tokio::test]
async fn a_request_waits_for_a_restart_and_only_a_change_costs_a_list() {
    let mut server = Server::start("a.test", "").await;
    server.create_entry("/web", "/node", "").await;
    let (agent, relay) = server.relayed_agent("/node").await;
    server.terminate().await;
    tokio::join!(agent.fetch_jwt("api"), server.restart()).0.unwrap();
    assert_resumed(&connections(&agent)[1]);

    relay.reset();
    server.create_entry("/new", "/node", "").await;
    relay.restore();
    agent.wait_for_svid("spiffe://a.test/new").await;
    assert!(connections(&agent).last().unwrap().contains("resumed=false"));
}

#[tokio::test]
async fn the_servers_option_takes_the_place_of_the_invites_addresses() {
    let dead = Port::reserve();
    let server = Server::start("a.test", format!("--advertise {0},{0}", dead.address())).await;
    let invite = server.admin("node invite --id spiffe://a.test/node").ok().await;
    assert!(invite.contains(&format!("//{0},{0}/", dead.address())));
    let refused = Agent::spawn(&invite, "--servers a.test:1,");
    assert_eq!(refused.exited().await, 2);
    assert!(refused.logs().contains("--servers reads HOST:PORT"));
    Agent::join(&invite, format!("--servers localhost:{}", server.address().port())).await;
}

async fn list_unread(channel: Channel) -> Result<(), Status> {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await?;
    let (path, codec) = ("/spire.api.server.entry.v1.Entry/ListEntries", tonic_prost::ProstCodec::<_, ()>::default());
    // The head of the answer says whether the call was taken.
    client.server_streaming(Request::new(ListEntriesRequest::default()), path.parse().unwrap(), codec).await.map(drop)
}

#[tokio::test]
async fn an_overloaded_server_renews_and_revokes_and_turns_the_rest_away() {
    let server = Server::start("a.test", "").await;
    let node = Node::join(&server, Make::Bonafide, "/node").await;
    create_all(&server, vec![wire_entry("web", "/node")]).await;
    create_all(&server, (0..3000).map(|number| wire_entry(&format!("e{number}"), "/other")).collect()).await;
    let mut flood = FuturesUnordered::new();
    for _ in 0..2 * std::thread::available_parallelism().unwrap().get() {
        let channel = server.admin_channel().await;
        flood.extend((0..250).map(|_| tokio::spawn(list_unread(channel.clone()))));
    }
    flood.next().await.unwrap().unwrap().unwrap();

    let csr = PrivateKey::generate().unwrap().csr().unwrap();
    let revoke = server.admin("revoke id spiffe://a.test/e1");
    let (signed, renewed, _) = tokio::join!(
        node.remote.sign_x509(Make::Bonafide, &["web"], &csr),
        node.remote.renew_by_key(&node.key, &node.remote.binding),
        revoke.ok()
    );
    assert!(signed.unwrap()[0].is_ok() && renewed.is_ok());
    let refusals: Vec<_> = flood.filter_map(async |outcome| outcome.unwrap().err()).collect().await;
    assert!(!refusals.is_empty());
    assert!(refusals.iter().all(|status| status.code() == Code::Unavailable && busy::is_busy(status)));
    list_unread(server.admin_channel().await).await.unwrap();
}

#[tokio::test]
async fn after_an_outage_a_lone_address_is_dialled_again_in_case_it_is_a_load_balancers() {
    let server = Server::start("a.test", "--revocation-bound 1s").await;
    let (agent, balancer) = server.relayed_agent("/node").await;
    let before = connections(&agent).len();
    balancer.reset();
    balancer.restore();
    eventually("it returns, and later dials once more", async || connections(&agent).len() >= before + 2).await;
    assert_resumed(connections(&agent).last().unwrap());
}

#[tokio::test]
async fn an_entry_that_is_made_again_under_its_id_and_revision_reaches_an_agent_that_was_away() {
    let server = Server::start("a.test", "").await;
    server.create_entry("/web", "/node", "--entry-id same").await;
    let (agent, relay) = server.relayed_agent("/node").await;
    agent.fetch_jwt("api").await.unwrap();
    relay.reset();
    server.delete_entry("same").await;
    server.create_entry("/db", "/node", "--entry-id same").await;
    relay.restore();
    agent.wait_for_svid("spiffe://a.test/db").await;
    let token = agent.fetch_jwt("api").await.unwrap();
    assert_eq!(agent.validate_jwt(&token, "api").await.unwrap(), "spiffe://a.test/db");
}
