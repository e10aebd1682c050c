//! One table of cases gives the same decisions, for the same reasons, through every door.

mod agent;
mod clients;
mod receivers;
mod secret;
mod world;

use bonafide_testkit::*;
use clients::{PERMITTED, Shown, agents_verdict, plain_grpc};
use receivers::Receiver;
use world::{Caller, World};

#[tokio::test]
async fn every_door_decides_alike() {
    let (world, staging) = tokio::join!(World::start(), Server::start("staging.test", ""));
    let stranger = Caller::register(&staging, &staging.agent("/node").await, "/payments/worker").await;
    let worker = world.partner("/payments/worker").await;
    let batch = world.partner("/payments/batch").await;
    let outsider = world.partner("/ops/tool").await;
    let leaked = world.partner("/payments/leaked").await;
    let receivers = [Receiver::library(&world).await, Receiver::proxy(&world).await];
    let read = "/t/acme/read";

    // Every door has accepted these credentials once, and may remember them.
    for shown in [Shown::Svid(&leaked.svid), Shown::Token(&leaked.token)] {
        assert_eq!(agents_verdict(&world.agent, shown, read).await.1, PERMITTED);
        for receiver in &receivers {
            assert_eq!(receiver.verdict(shown, read).await.1, PERMITTED, "{}", receiver.name);
        }
    }
    world.prod.admin(["revoke", "id", &leaked.svid.spiffe_id]).ok().await;
    let is_revoked = async || plain_grpc(&world.agent, Shown::Svid(&leaked.svid), read).await.1 == "revoked";
    eventually("the revocation arrives", is_revoked).await;
    for receiver in &receivers {
        let is_revoked = async || receiver.verdict(Shown::Token(&leaked.token), read).await.1 == "revoked";
        eventually("the revocation arrives", is_revoked).await;
    }

    let mut cases = vec![
        ("a token for another audience", Shown::Token(&worker.token_for_another_audience), read, 401, "wrong_audience"),
        ("no credential", Shown::Nothing, read, 401, "no_credential"),
        ("another audience", Shown::Svid(&worker.svid), "/t/acme/ledger", 403, "not_granted"),
        ("another audience", Shown::Token(&worker.token), "/t/acme/ledger", 403, "audience_not_granted"),
    ];
    for (case, caller, path, status, reason) in [
        ("allowed", &worker, read, 200, PERMITTED),
        ("another tenant", &worker, "/t/globex/read", 403, "not_permitted"),
        ("an action outside the policy", &worker, "/t/acme/list", 403, "not_permitted"),
        ("an action outside the edge", &worker, "/t/acme/delete", 403, "not_granted"),
        ("another workload", &batch, read, 403, "not_permitted"),
        ("another domain", &stranger, read, 401, "unknown_domain"),
        ("an ID outside the edge", &outsider, read, 403, "not_admitted"),
        ("no policy", &worker, "/t/acme/empty", 403, "no_policy"),
        ("a forbid that fails", &worker, "/t/acme/export", 403, "policy_failed"),
        ("revoked", &leaked, read, 401, "revoked"),
    ] {
        cases.extend(
            [Shown::Svid(&caller.svid), Shown::Token(&caller.token)].map(|one| (case, one, path, status, reason)),
        );
    }
    for (case, shown, path, status, reason) in cases {
        assert_eq!(agents_verdict(&world.agent, shown, path).await, (status, reason.into()), "{case}");
        // These two refuse a bad certificate in the handshake, so there the reason is only in the log.
        let is_bad = matches!((shown, reason), (Shown::Svid(_), "unknown_domain" | "not_admitted" | "revoked"));
        for receiver in &receivers {
            let expected = ((!is_bad).then_some(status), reason.into());
            assert_eq!(receiver.verdict(shown, path).await, expected, "{case}, through the {}", receiver.name);
        }
    }

    assert_eq!(world.agent.terminate().await, 0);
    let of_agent = [world.agent.logs(), std::fs::read_to_string(world.log_path()).unwrap()].concat();
    for logs in receivers.iter().map(Receiver::logs).chain([of_agent]) {
        assert!(logs.contains("wrong_audience"));
        for token in [&worker.token_for_another_audience, &stranger.token, &outsider.token, &leaked.token] {
            assert!(token.split('.').skip(1).all(|part| !logs.contains(part)));
        }
    }
}
