//! What a running agent tells a workload.

use bonafide_core::Freshness;
use bonafide_runtime::checkup::{Checkup, PATIENCE};
use bonafide_tls::clock;
use bonafide_workload::{Choice, Client, Error};
use tokio::time::timeout;

const EXPLAIN: &str = "Run `doctor` as the workload's user. `bonafide explain --pid PID` shows which entries a process \
                       matches, and `id` or `hint` chooses among several.";

async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(PATIENCE, call).await.unwrap_or_else(|_| Err(Error::Unavailable("it did not answer in time".into())))
}

/// With a `choice`, this process must have that identity.
pub async fn ask(client: &Client, choice: Option<&Choice>, checkup: &mut Checkup) {
    let trust = match in_time(async { client.watch_trust().await?.next().await }).await {
        Ok(trust) => trust,
        Err(Error::Denied(_)) if choice.is_none() => {
            return checkup.pass("agent", "it answers, and has no identity for this process");
        }
        Err(error @ Error::Denied(_)) => return checkup.fail("identity", error.to_string(), EXPLAIN),
        Err(error) => {
            let advice = "Run `bonafide doctor agent` with the agent's flags, as its user, and read its log.";
            return checkup.fail("agent", error.to_string(), advice);
        }
    };
    checkup.pass("agent", "it answers");
    for (domain, _) in trust.domains() {
        let advice = if *domain == trust.domain {
            "Check that the agent reaches a server, and run `doctor` on that server."
        } else {
            "Run `doctor` on the server, which polls this partner."
        };
        match trust.freshness(domain.as_str(), clock::now()) {
            Freshness::Fresh => checkup.pass("trust", format!("the agent's trust in {domain} is fresh")),
            state => checkup.fail("trust", format!("the agent's trust in {domain} is {state}"), advice),
        }
    }
    if let Some(choice) = choice {
        let chosen = in_time(async { Ok(client.fetch_x509_svids().await?.choose(choice)?.id().clone()) }).await;
        match chosen {
            Ok(id) => checkup.pass("identity", format!("this process gets {id}")),
            Err(error) => checkup.fail("identity", error.to_string(), EXPLAIN),
        }
    }
}
