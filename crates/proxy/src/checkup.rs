//! `bonafide doctor proxy`: what a start would meet, without changing anything.

use std::{io, net::SocketAddr};

use bonafide_runtime::checkup::{Checkup, PATIENCE};
use bonafide_sink::Sink;
use bonafide_workload::{Choice, Client};
use tokio::{
    net::{TcpStream, UnixStream},
    time::timeout,
};

use crate::{Config, Options, config::Endpoint};

async fn reach(endpoint: &Endpoint) -> io::Result<()> {
    let connect = async {
        match endpoint {
            Endpoint::Ip(address) => TcpStream::connect(*address).await.map(drop),
            Endpoint::Name(name) => TcpStream::connect(name.as_str()).await.map(drop),
            Endpoint::Unix(path) => UnixStream::connect(path).await.map(drop),
        }
    };
    timeout(PATIENCE, connect).await?
}

/// Gives the proxy's way to its agent, and the identity that it would choose.
pub async fn examine(options: Options, checkup: &mut Checkup) -> Option<(Client, Choice)> {
    let configured = Config::load(&options.config).and_then(|config| Ok((config.agent()?, config)));
    let (agent, config) = checkup.configuration(configured)?;
    checkup.decision_log(Sink::check(&config.decision_log));

    let metrics = options.observe.metrics_listen.or(config.observe.metrics_listen);
    let metrics = metrics.filter(|address| address.port() != 0);
    let mut listeners: Vec<SocketAddr> = config.inbound.iter().map(|inbound| inbound.listen).collect();
    for outbound in &config.outbound {
        if let Endpoint::Ip(address) = &outbound.listen {
            listeners.push(*address);
        }
    }
    if let Some(address) = metrics {
        if !checkup.readiness(address).await {
            let advice = "Mend any failure here, and start it. If it stops again, its log says why.";
            checkup.warn("ready", format!("no proxy answers on {address}, so it is not running"), advice);
            listeners.into_iter().chain([address]).for_each(|address| checkup.port(address));
        }
    } else {
        let advice = "Set metrics_listen under [observe].";
        checkup.warn("ready", "without a metrics address, nothing tells whether the proxy runs", advice);
    }

    let inbound = config.inbound.iter().map(|inbound| &inbound.upstream);
    let upstreams: Vec<_> = inbound.chain(config.outbound.iter().map(|outbound| &outbound.upstream)).collect();
    for upstream in upstreams {
        match reach(upstream).await {
            Ok(()) => checkup.pass("upstream", format!("{upstream} accepts connections")),
            Err(error) => {
                let advice = "Start the service, or correct `upstream`.";
                checkup.fail("upstream", format!("can't reach {upstream}: {error}"), advice);
            }
        }
    }
    Some((Client::new(agent), config.choice()))
}
