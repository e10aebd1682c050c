//! Each call of the Rust library that asks the agent, verifies or decides.

use anyhow::Result;
use bonafide_workload::{
    Address, Authorizer, Canaries, Choice, Client, Connector, JwtBundleSource, JwtSource, LiveTrust, Side, X509Source,
    receiver::{Acceptor, Call, ClientCertificate, DecisionLog, Gate, Resource},
};

use super::{
    LIBRARY,
    world::{AUDIENCE, World},
};
use crate::deployment::AGENT_SOCKET;

impl World<'_> {
    pub async fn time_library(&self) -> Result<()> {
        let (client, caller) = (Client::new(Address::Unix(self.agent.file(AGENT_SOCKET))), &self.caller);
        let (choice, token, domains) = (Choice::Id(caller.clone()), self.token().await?, self.size.edges + 1);
        let gate = async || -> Result<Gate> { Ok(Gate::connect(&client, DecisionLog::new(std::io::sink())?).await?) };
        let (source, trust) = (X509Source::connect(&client, choice.clone()).await?, LiveTrust::connect(&client).await?);
        let (svid, peer, open) = (source.svid()?, trust.verify_jwt(&token, AUDIENCE)?, gate().await?);
        let acceptor = Acceptor::new(&open, &source, Authorizer::any(), ClientCertificate::Required);
        let connector = Connector::new(&source, &trust, Authorizer::id(caller.clone()));
        let call = || Call { audience: AUDIENCE.into(), action: "ReportRead".into(), resource: Resource::default() };

        macro_rules! calls {
            ($($label:literal => $is_right:expr,)*) => {$(
                self.time(&LIBRARY, concat!("`", $label, "`"), async |_| Ok($is_right)).await?;
            )*};
        }
        calls! {
            "Client::fetch_x509_svids" => client.fetch_x509_svids().await?.choose(&choice)?.id() == caller,
            "Client::fetch_x509_bundles" => client.fetch_x509_bundles().await?.bundles.len() == domains,
            "Client::fetch_jwt_bundles" => client.fetch_jwt_bundles().await?.len() == domains,
            "Client::fetch_jwt_svid" => client.fetch_jwt_svid(&[AUDIENCE], &choice).await?.id() == caller,
            "Client::validate_jwt_svid" => client.validate_jwt_svid(&token, AUDIENCE).await?.id == *caller,
            "X509Source::connect" => X509Source::connect(&client, choice.clone()).await?.svid()?.id() == caller,
            "JwtBundleSource::connect" => JwtBundleSource::connect(&client).await?.bundles().len() == domains,
            "JwtSource::authorization" =>
                JwtSource::new(&client, choice.clone(), AUDIENCE).authorization().await?.to_str()?.starts_with("Bearer ey"),
            "Canaries::connect" => Canaries::connect(&client).await?.of("key-0", caller).percent().is_none(),
            "LiveTrust::connect" => LiveTrust::connect(&client).await?.current().domains().count() == domains,
            "LiveTrust::verify_jwt" => trust.verify_jwt(&token, AUDIENCE)?.id() == caller,
            "LiveTrust::verify_x509" => trust.verify_x509(svid.chain(), Side::Client)?.id() == caller,
            "LiveTrust::recheck" => trust.recheck(&peer)?.id() == caller,
            "Gate::connect" => gate().await?.authorize(&peer, call()).is_ok(),
            "Gate::authorize" => open.authorize(&peer, call()).is_ok(),
        }
        let handshake = async |_: usize| -> Result<bool> {
            let (near, far) = tokio::io::duplex(1 << 16);
            let (connected, _accepted) = tokio::try_join!(connector.connect(near), acceptor.accept(far))?;
            Ok(connected.link().server().id() == caller)
        };
        self.time(&LIBRARY, "`Connector::connect` with `Acceptor::accept`", handshake).await
    }
}
