//! The RPCs that change the domain's own keys, and so run after those that rely on them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bonafide_proto::{
    convert::spire::bundle_message,
    spire::{
        bundle::{AppendBundleRequest, bundle_client::BundleClient},
        localauthority::{Named, Nothing, local_authority_client::LocalAuthorityClient},
    },
};
use tokio::time::sleep;

use super::{ROUNDS, RPCS, fill::foreign_bundle, world::World};
use crate::deployment::DOMAIN;

const PATIENCE: Duration = Duration::from_secs(60);

/// One rotation of one kind of key, by SPIRE's four steps.
macro_rules! rotate {
    ($world:expr, $kind:literal, $get:ident, $prepare:ident, $activate:ident, $taint:ident, $revoke:ident) => {{
        let client = || LocalAuthorityClient::new($world.channel.clone());
        let label = |step: &str| format!("`{step}{}Authority`", $kind);
        let named = |id: &String| Named { authority_id: id.clone() };
        let states = async || anyhow::Ok(client().$get(Nothing {}).await?.into_inner());
        let old = states().await?.active.context("no key is active")?.authority_id;

        let prepare = async { anyhow::Ok(client().$prepare(Nothing {}).await?.into_inner().authority) };
        let new = $world.sample(&RPCS, &label("Prepare"), prepare).await?.context("no key is prepared")?.authority_id;
        // Activation lasts as long as the key's notice, which a taint ends. So the two run together.
        let activate = async { anyhow::Ok(client().$activate(named(&new)).await?.into_inner().authority) };
        let taint = async {
            let taint = || async { anyhow::Ok(client().$taint(named(&old)).await?.into_inner().authority) };
            let (label, start) = (label("Taint"), Instant::now());
            loop {
                match $world.sample(&RPCS, &label, taint()).await {
                    Err(_not_yet_activated) if start.elapsed() < PATIENCE => sleep(Duration::from_millis(1)).await,
                    outcome => break outcome,
                }
            }
        };
        let activation = label("Activate") + ", ended by a taint";
        let (activated, tainted) = tokio::try_join!($world.sample(&RPCS, &activation, activate), taint)?;
        let revoke = async { anyhow::Ok(client().$revoke(named(&old)).await?.into_inner().authority) };
        let revoked = $world.sample(&RPCS, &label("Revoke"), revoke).await?;

        let answers = [activated, tainted, revoked].map(|key| key.unwrap_or_default().authority_id);
        let active = states().await?.active.unwrap_or_default().authority_id;
        ensure!(answers.each_ref() == [&new, &old, &old] && active == new, "the {} key did not move on", $kind);
        $world.command("rotate status --wait").await?;
    }};
}

impl World<'_> {
    pub async fn time_authorities(&self) -> Result<()> {
        self.command("rotate status --wait").await?;
        for _ in 0..ROUNDS {
            rotate!(
                self,
                "JWT",
                get_jwt_authority_state,
                prepare_jwt_authority,
                activate_jwt_authority,
                taint_jwt_authority,
                revoke_jwt_authority
            );
            rotate!(
                self,
                "X509",
                get_x509_authority_state,
                prepare_x509_authority,
                activate_x509_authority,
                taint_x509_authority,
                revoke_x509_authority
            );
        }
        let domain: bonafide_core::TrustDomain = DOMAIN.parse()?;
        for _ in 0..ROUNDS {
            let x509_authorities = bundle_message(&domain, &foreign_bundle(&domain)?, None).x509_authorities;
            let request = AppendBundleRequest { x509_authorities: x509_authorities.clone(), ..Default::default() };
            let append = async { anyhow::Ok(BundleClient::new(self.channel.clone()).append_bundle(request).await?) };
            let bundle = self.sample(&RPCS, "`AppendBundle`", append).await?.into_inner();
            ensure!(bundle.x509_authorities.ends_with(&x509_authorities), "`AppendBundle` gave a wrong answer");
        }
        Ok(())
    }
}
