//! `bonafide policy test`.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use bonafide_core::{
    Attributes, Confirmed, SpiffeId, Trust, attributes,
    policy::{AudiencePolicy, PolicyText, PolicyTexts},
};
use bonafide_policy::{Call, Explanation, Policies, Policy, Principal, Resource, Rules};
use bonafide_proto::{
    policy_stream::PolicyReceiver,
    trust_stream::TrustReceiver,
    v1::{self, policies_client::PoliciesClient},
};
use bonafide_runtime::{
    config::{Document, Usage},
    files,
};
use bonafide_tls::clock;
use serde::Deserialize;
use serde_json::{Value, json};
use toml::Spanned;

use crate::{
    commands::admin::{ServerArgs, client, name_and_value},
    output::{Output, fields, printable},
};

#[derive(clap::Args)]
pub struct Args {
    /// The audience that is called. With --cases, for those that name none
    #[arg(long, required_unless_present = "cases")]
    audience: Option<String>,
    /// A TOML file of expected decisions. Exits 1 if one comes out otherwise
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["caller", "attribute", "action", "tenant", "resource_attribute", "stale", "expect"])]
    cases: Option<PathBuf>,
    /// A Cedar file, in place of the stored policy. No server is asked, so no edge limits the caller
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// With --policy: take the edges from the server all the same
    #[arg(long, requires = "policy")]
    with_edges: bool,
    /// The shadow version, in place of the active one
    #[arg(long, conflicts_with = "policy")]
    shadow: bool,

    /// Who calls
    #[arg(long, value_name = "SPIFFE-ID", required_unless_present = "cases")]
    caller: Option<SpiffeId>,
    /// What the caller's SVID asserts, such as tenant=acme. Repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    attribute: Vec<(String, String)>,
    /// What the caller wants to do
    #[arg(long, required_unless_present = "cases")]
    action: Option<String>,
    /// The resource's tenant
    #[arg(long)]
    tenant: Option<String>,
    /// A fact about the resource. Repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    resource_attribute: Vec<(String, String)>,
    /// Decide as a receiver whose trust has gone stale
    #[arg(long)]
    stale: bool,
    /// Exit 1 unless this is the outcome
    #[arg(long, value_name = "OUTCOME")]
    expect: Option<Outcome>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Allow,
    Deny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cases {
    /// The audience of the cases that name none
    audience: Option<String>,
    /// A call, and the decision that it should get
    #[serde(default)]
    case: Vec<Spanned<Case>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    /// What the report calls this case
    #[serde(default)]
    name: String,
    /// The audience whose policy decides [default: the file's]
    audience: Option<String>,
    /// The caller's SPIFFE ID
    caller: SpiffeId,
    /// The caller's attributes, such as `{ tenant = "acme" }`
    #[serde(default)]
    attributes: Attributes,
    /// What the caller wants to do
    action: String,
    /// The resource's tenant
    tenant: Option<String>,
    /// The resource's other attributes
    #[serde(default)]
    resource_attributes: Attributes,
    /// Decide as a receiver whose trust has gone stale
    #[serde(default)]
    stale: bool,
    /// The outcome that the call should have [required]
    expect: Option<Outcome>,
    /// The reason that it should have, such as `not_permitted` [default: any]
    reason: Option<String>,
    #[serde(skip)]
    line: usize,
}

impl Args {
    fn one_case(&self) -> anyhow::Result<Case> {
        let pairs = |pairs: &[_]| attributes::from_pairs(pairs.to_vec()).map_err(|error| Usage(error.to_string()));
        let (caller, action) =
            self.caller.clone().zip(self.action.clone()).context(Usage("pass --caller and --action".into()))?;
        Ok(Case {
            name: String::new(),
            audience: self.audience.clone(),
            caller,
            attributes: pairs(&self.attribute)?,
            action,
            tenant: self.tenant.clone(),
            resource_attributes: pairs(&self.resource_attribute)?,
            stale: self.stale,
            expect: self.expect,
            reason: None,
            line: 0,
        })
    }
}

fn read_cases(path: &Path, default_audience: Option<&String>) -> anyhow::Result<Vec<Case>> {
    let document = Document::new(path, files::read_text(path)?);
    let Cases { audience, case: cases } = document.parse()?;
    ensure!(!cases.is_empty(), "{} has no [[case]]", path.display());
    let complete = |case: Spanned<Case>| {
        let (line, case) = (document.line_at(case.span().start), case.into_inner());
        let audience = case.audience.or(default_audience.or(audience.as_ref()).cloned());
        let place = || document.place(line);
        ensure!(audience.is_some(), "{}: the case names no audience, and neither does the file", place());
        ensure!(case.expect.is_some(), r#"{}: the case needs expect = "allow" or "deny""#, place());
        attributes::check(&case.attributes).with_context(place)?;
        Ok(Case { audience, line, ..case })
    };
    cases.into_iter().map(complete).collect()
}

/// What the cases are decided by.
struct Receiver {
    /// `None` without a server, where each caller counts as one of the receiver's own domain.
    trust: Option<Arc<Trust>>,
    policies: Arc<Policies>,
}

impl Receiver {
    async fn new(args: &Args, server: &ServerArgs, audiences: BTreeSet<String>) -> anyhow::Result<Self> {
        let (mut trust, mut texts) = (None, PolicyTexts::new());
        if args.policy.is_none() || args.with_edges {
            let mut policies = client!(PoliciesClient, server.connect().await?);
            let mut receiver = TrustReceiver::new(clock::uptime());
            let request = v1::GetRulesRequest { audiences: audiences.iter().cloned().collect() };
            let rules = policies.get_rules(request).await?.into_inner();
            trust = Some(receiver.apply(rules.trust.unwrap_or_default(), clock::uptime())?);
            texts = Arc::unwrap_or_clone(PolicyReceiver::default().apply(rules.policies)?);
        }
        if let Some(path) = &args.policy {
            let text = files::read_text(path)?;
            Policy::validate(&text).with_context(|| path.display().to_string())?;
            let policy = AudiencePolicy {
                active: Some(PolicyText { version: 0, text: text.into() }),
                ..AudiencePolicy::default()
            };
            texts = audiences.into_iter().map(|audience| (audience, policy.clone())).collect();
        }
        for (audience, policy) in texts.iter_mut().filter(|_| args.shadow) {
            let shadow = policy.shadow.take().with_context(|| format!("the audience {audience} has no shadow policy"));
            policy.active = Some(shadow?);
        }
        Ok(Self { trust, policies: Arc::new(Policies::compile(&texts, &Policies::default())) })
    }

    fn explain(&self, case: &Case) -> Explanation {
        let own = || Arc::new(Trust::of_bundle(case.caller.trust_domain(), Arc::default()));
        let (mut trust, now) = (self.trust.clone().unwrap_or_else(own), clock::now());
        if case.stale {
            Arc::make_mut(&mut trust).local.confirmed = Confirmed::BeforeRestart(now.uptime);
        }
        let resource = Resource { tenant: case.tenant.clone(), attributes: case.resource_attributes.clone() };
        let call = Call { audience: case.audience.clone().unwrap_or_default(), action: case.action.clone(), resource };
        let caller = Principal { id: &case.caller, attributes: &case.attributes };
        Rules { trust, policies: self.policies.clone() }.explain(caller, &call, now)
    }
}

impl Case {
    fn is_met_by(&self, explanation: &Explanation) -> bool {
        self.expect.is_none_or(|expected| (expected == Outcome::Allow) == explanation.outcome.is_allowed())
            && self.reason.as_ref().is_none_or(|reason| reason == explanation.outcome.reason)
    }

    fn expected(&self) -> String {
        let outcome = if self.expect == Some(Outcome::Allow) { "allow" } else { "deny" };
        self.reason.as_ref().map_or(outcome.into(), |reason| format!("{outcome} ({reason})"))
    }
}

pub async fn run(args: Args, server: &ServerArgs, output: Output) -> anyhow::Result<()> {
    let cases = match &args.cases {
        Some(path) => read_cases(path, args.audience.as_ref())?,
        None => vec![args.one_case()?],
    };
    let receiver = Receiver::new(&args, server, cases.iter().flat_map(|case| case.audience.clone()).collect()).await?;
    let results: Vec<_> = cases.iter().map(|case| (case, receiver.explain(case))).collect();
    let failed: Vec<_> = results.iter().filter(|(case, explanation)| !case.is_met_by(explanation)).collect();

    if let ([(case, explanation)], None) = (&results[..], &args.cases) {
        output.print(&json!(explanation), || show(explanation, receiver.trust.is_some()))?;
        ensure!(failed.is_empty(), "expected {}", case.expected());
        return Ok(());
    }
    let to_json = |(case, explanation): &(&Case, Explanation)| -> Value {
        json!({ "name": case.name, "line": case.line, "passed": case.is_met_by(explanation), "decision": explanation })
    };
    let failure = |(case, Explanation { outcome, .. }): &&(&Case, Explanation)| {
        let name = if case.name.is_empty() { format!("{} {}", case.caller, case.action) } else { case.name.clone() };
        printable(&format!("line {}, {name}: expected {}, got {outcome}", case.line, case.expected())) + "\n"
    };
    output.print_list(&results, to_json, || {
        let failures: String = failed.iter().map(failure).collect();
        format!("{failures}{} of {} cases passed", results.len() - failed.len(), results.len())
    })?;
    ensure!(failed.is_empty(), "{} of {} cases came out otherwise than expected", failed.len(), results.len());
    Ok(())
}

fn show(explanation: &Explanation, has_edges: bool) -> String {
    let Explanation { outcome, risk, policy_version, attributes, shadow } = explanation;
    let mut lines = vec![("Decision", outcome.to_string()), ("Risk", risk.to_string())];
    // A file has no number.
    lines.extend(policy_version.filter(|version| *version > 0).map(|version| ("Policy", format!("version {version}"))));
    lines.extend(attributes.iter().map(|(name, value)| ("Attribute", format!("{name}={value}"))));
    lines.extend(shadow.iter().map(|would| ("Shadow", format!("version {} would {}", would.version, would.outcome))));
    lines.extend((!has_edges).then(|| ("Edges", "not checked; pass --with-edges for a foreign caller".into())));
    fields(lines)
}
