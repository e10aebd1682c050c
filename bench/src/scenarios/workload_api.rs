//! A real agent serves this process.

use anyhow::{Result, ensure};
use bonafide_core::SpiffeId;
use bonafide_proto::workload::{ValidateJwtsvidResponse, X509svid};
use futures_util::future::try_join_all;

use super::Scenario;
use crate::{
    client::{Admin, Workload, X509Stream, check_fetched, check_jwt},
    deployment::{Agent, Deployment, Tuning},
    load::{Load, unique},
    row::{CALLERS, Kind, Row},
    run::Run,
};

const X509: Row = Row::new("fetch-x509", "Workload API: X.509 fetch on a new connection", Kind::Cpu).times_lower(6.0);
const JWT_CACHED: Row = Row::new("fetch-jwt-cached", "Workload API: a cached JWT", Kind::Cpu).times_lower(10.0);
const JWT_NEW: Row = Row::new("fetch-jwt-new", "Workload API: a new JWT", Kind::Cpu).times_lower(10.0);
const VALIDATE_NEW: Row = Row::new("validate-new", "`ValidateJWTSVID`: a new token", Kind::Cpu).times_lower(7.0);
const VALIDATE_SEEN: Row =
    Row::new("validate-seen", "`ValidateJWTSVID`: a token seen before", Kind::Cpu).times_lower(15.0);
pub const SCENARIO: Scenario =
    Scenario { rows: &[X509, JWT_CACHED, JWT_NEW, VALIDATE_NEW, VALIDATE_SEEN], measure: |run| Box::pin(measure(run)) };

pub struct Callers<'a> {
    deployment: &'a Deployment<'a>,
    agent: &'a Agent,
    connections: Vec<Workload>,
    /// The server that mints the tokens to validate, and the ID that they name.
    issuer: &'a Admin,
    subject: SpiffeId,
}

impl<'a> Callers<'a> {
    pub async fn connect(deployment: &'a Deployment<'a>, issuer: &'a Admin, subject: SpiffeId) -> Result<Self> {
        let agent = deployment.agent()?;
        let connections = try_join_all((0..CALLERS).map(|_| Workload::connect(&agent.socket))).await?;
        Ok(Self { deployment, agent, connections, issuer, subject })
    }

    pub async fn measure_validation(&self, run: &Run<'_>, new: &Row, seen: &Row) -> Result<()> {
        for (row, repeated) in [(new, None), (seen, Some(&Token::mint(self).await?))] {
            for line in run.lines(row) {
                run.cpu(line, self.deployment, &Validate { callers: self, repeated }).await?;
            }
        }
        Ok(())
    }
}

async fn measure(run: &Run<'_>) -> Result<()> {
    let deployment = &Deployment::with_agent(run, Tuning::Load).await?;
    let callers = &Callers::connect(deployment, &deployment.admin, deployment.agent()?.workload.clone()).await?;

    for line in run.lines(&X509) {
        run.cpu(line, deployment, &FetchX509(callers)).await?;
    }
    for (row, repeated) in [(&JWT_CACHED, Some("repeated")), (&JWT_NEW, None)] {
        for line in run.lines(row) {
            run.cpu(line, deployment, &FetchJwt { callers, repeated }).await?;
        }
    }
    callers.measure_validation(run, &VALIDATE_NEW, &VALIDATE_SEEN).await
}

struct FetchX509<'a>(&'a Callers<'a>);

impl Load for FetchX509<'_> {
    type Input = ();
    type Output = Vec<X509svid>;

    async fn prepare(&self) -> Result<()> {
        Ok(())
    }

    async fn call(&self, _: usize, (): &()) -> Result<Self::Output> {
        Ok(X509Stream::open(&self.0.agent.socket).await?.1)
    }

    fn check(&self, (): &(), svids: Self::Output) -> Result<()> {
        check_fetched(&svids, &self.0.agent.workload, &self.0.deployment.trust)
    }
}

struct FetchJwt<'a> {
    callers: &'a Callers<'a>,
    /// The audience of every call. Without it, each has a new one.
    repeated: Option<&'a str>,
}

impl Load for FetchJwt<'_> {
    type Input = String;
    type Output = String;

    async fn prepare(&self) -> Result<String> {
        Ok(self.repeated.map_or_else(|| unique("audience"), Into::into))
    }

    async fn call(&self, caller: usize, audience: &String) -> Result<String> {
        self.callers.connections[caller].fetch_jwt(audience).await
    }

    fn check(&self, audience: &String, token: String) -> Result<()> {
        check_jwt(&token, audience, &self.callers.agent.workload, &self.callers.deployment.trust)
    }
}

#[derive(Clone)]
struct Token {
    text: String,
    audience: String,
}

impl Token {
    /// Straight from the server, so the agent has never seen it.
    async fn mint(callers: &Callers<'_>) -> Result<Self> {
        let audience = unique("audience");
        Ok(Self { text: callers.issuer.mint_jwt(&callers.subject, &audience).await?, audience })
    }
}

struct Validate<'a> {
    callers: &'a Callers<'a>,
    /// The token of every call. Without it, each has a new one.
    repeated: Option<&'a Token>,
}

impl Load for Validate<'_> {
    type Input = Token;
    type Output = ValidateJwtsvidResponse;

    async fn prepare(&self) -> Result<Token> {
        match self.repeated {
            Some(token) => Ok(token.clone()),
            None => Token::mint(self.callers).await,
        }
    }

    async fn call(&self, caller: usize, token: &Token) -> Result<Self::Output> {
        self.callers.connections[caller].validate_jwt(&token.text, &token.audience).await
    }

    fn check(&self, _: &Token, response: Self::Output) -> Result<()> {
        ensure!(response.spiffe_id == self.callers.subject.as_str(), "it names {:?}", response.spiffe_id);
        let claims = response.claims.unwrap_or_default().fields;
        ensure!(["sub", "aud", "exp"].iter().all(|&name| claims.contains_key(name)), "a claim is missing");
        Ok(())
    }
}
