//! One uncached decision with its record, in this process.

use std::{collections::BTreeMap, hint::black_box, sync::Arc, time::Duration};

use anyhow::Result;
use bonafide_ca::{MemoryKey, SubjectKey, Svid, X509Issuer};
use bonafide_core::{
    Attributes, Bundle, Confirmed, Peer, Side, SpiffeId, Stamp, Trust, X509Authority,
    policy::{AudiencePolicy, PolicyText},
    verify_x509,
};
use bonafide_policy::{Call, DecisionLog, Policies, Resource, Rules};
use bonafide_tls::{PrivateKey, clock};
use rustix::time::{ClockId, clock_gettime};

use super::Scenario;
use crate::{
    report::Figure,
    row::{Kind, Row},
    run::{Run, percentile},
    system::System,
};

const ROWS: [Row; 4] = [
    Row::new("decide-scoped-one", "1 rule that names its caller", Kind::SerialCpu).under(10.0),
    Row::new("decide-scoped-many", "10,000 rules that each name their caller", Kind::SerialCpu).under(10.0),
    Row::new("decide-unscoped-few", "100 rules for any caller", Kind::SerialCpu),
    Row::new("decide-unscoped-many", "10,000 rules for any caller", Kind::SerialCpu),
];
/// For each row: its number of rules, and whether they name their caller.
const POLICIES: [(usize, bool); 4] = [(1, true), (10_000, true), (100, false), (10_000, false)];
pub const SCENARIO: Scenario = Scenario { rows: &ROWS, measure: |run| Box::pin(async { measure(run) }) };

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(300);
const AUDIENCE: &str = "reports-api";

fn measure(run: &Run<'_>) -> Result<()> {
    for (row, (count, scoped)) in ROWS.iter().zip(POLICIES) {
        if let Some(line) = run.lines(row).next().filter(|_| run.system == System::Bonafide) {
            let (trust, peer) = verified_caller()?;
            let rules = Rules { trust, policies: Arc::new(policies(count, scoped)) };
            let samples = (0..ROUNDS).map(|_| round(&rules, &peer)).collect::<Result<Vec<_>>>()?;
            run.record(line, Figure { value: percentile(&samples, 50)?, samples: ROUNDS });
        }
    }
    Ok(())
}

/// Only the first rule is for our caller.
fn policies(count: usize, scoped: bool) -> Policies {
    let rule = |number| {
        let (scope, condition) = match scoped {
            true => (format!(r#" == Workload::"spiffe://bench.test/w{number}""#), String::new()),
            false => (String::new(), format!(r#"principal.path == "/w{number}" && "#)),
        };
        format!(
            "permit (principal{scope}, action == Action::\"ReportRead\", resource)\n\
             when {{ {condition}principal.tenant == resource.tenant }};\n"
        )
    };
    let active = Some(PolicyText { version: 1, text: (0..count).map(rule).collect::<String>().into() });
    Policies::compile(
        &BTreeMap::from([(AUDIENCE.into(), AudiencePolicy { active, ..AudiencePolicy::default() })]),
        &Policies::default(),
    )
}

fn verified_caller() -> Result<(Arc<Trust>, Peer)> {
    let (id, key, now) = ("spiffe://bench.test/w0".parse::<SpiffeId>()?, PrivateKey::generate()?, clock::now());
    let (issued_at, expires_at) = (now.unix(), now.unix() + 900);
    let key = MemoryKey::from_der(key.pkcs8())?;
    let root = X509Issuer::create_root(&id.trust_domain(), key.clone(), issued_at, expires_at)?;
    let attributes = &Attributes::from([("tenant".into(), "acme".into())]);
    let svid = Svid { id: &id, dns_names: &[], attributes, stamp: Stamp::default(), issued_at, expires_at };
    let leaf = X509Issuer::new(&root, key)?.sign(svid, &SubjectKey::from_spki(&PrivateKey::generate()?.spki())?)?;
    let bundle = Bundle { x509_authorities: vec![X509Authority::new(root, true)?], ..Bundle::default() };
    let mut trust = Trust::of_bundle(id.trust_domain(), Arc::new(bundle));
    trust.local.confirmed = Confirmed::At(now.uptime);
    let peer = verify_x509(&[leaf.der.into()], Side::Client, &trust, now)?;
    Ok((Arc::new(trust), peer))
}

/// CPU time for each call, in µs, with that of the thread that writes the log to a file.
fn round(rules: &Rules, peer: &Peer) -> Result<f64> {
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let log = DecisionLog::new(tempfile::tempfile()?)?;
    let (before, end, mut calls) = (cpu()?, clock::uptime() + ROUND, 0u32);
    while let Some(now) = Some(clock::now()).filter(|now| now.uptime < end) {
        let resource = Resource { tenant: Some("acme".into()), attributes: Attributes::new() };
        let call = Call { audience: AUDIENCE.into(), action: "ReportRead".into(), resource };
        black_box(log.enforce(&rules.decide(peer, call, now), now)?);
        calls += 1;
    }
    drop(log);
    Ok((cpu()? - before).as_secs_f64() * 1e6 / f64::from(calls))
}
