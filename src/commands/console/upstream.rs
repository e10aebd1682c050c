//! The console's connection to the server, which outlasts restarts and renewed SVIDs.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use bonafide_proto::{
    channel::Channel,
    spire::bundle::{GetBundleRequest, bundle_client::BundleClient},
};
use tonic::{Code, Status};

use crate::commands::admin::{ServerArgs, client};

/// A connection speaks with the SVID that it began with, so it is replaced well before that usually expires.
const CONNECTION_LIFE: Duration = Duration::from_mins(1);

pub struct Upstream {
    pub domain: String,
    server: ServerArgs,
    held: RefCell<(Channel, Instant)>,
}

impl Upstream {
    pub async fn connect(server: ServerArgs) -> anyhow::Result<Self> {
        let channel = server.connect().await?;
        // The one call that names the domain and needs no right.
        let bundle = client!(BundleClient, channel.clone()).get_bundle(GetBundleRequest::default()).await?;
        Ok(Self { domain: bundle.into_inner().trust_domain, server, held: RefCell::new((channel, Instant::now())) })
    }

    /// Makes `calls`, which only read, and once more on a new connection if the old one may be why they failed.
    pub async fn ask<T>(&self, calls: impl AsyncFn(Channel) -> Result<T, Status>) -> Result<T, Status> {
        let (channel, since) = self.held.borrow().clone();
        if !channel.is_closed() && since.elapsed() < CONNECTION_LIFE {
            match calls(channel.clone()).await {
                Err(status) if status.code() == Code::PermissionDenied || channel.is_closed() => {}
                answer => return answer,
            }
        }
        let channel = self.server.connect().await.map_err(|error| Status::unavailable(format!("{error:#}")))?;
        self.held.replace((channel.clone(), Instant::now()));
        calls(channel).await
    }
}
