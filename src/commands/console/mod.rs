//! `bonafide console`: a read-only page on loopback, which asks the admin API with its caller's rights.

mod gate;
mod listener;
mod query;
mod upstream;
mod views;

use std::{env, io::Write, net::SocketAddr, process::Stdio, rc::Rc};

use anyhow::{bail, ensure};
use bonafide_runtime::{
    Shutdown,
    config::{Span, Usage},
    listen,
};
use serde_json::json;
use tempfile::NamedTempFile;

use self::{gate::Gate, upstream::Upstream};
use super::admin::ServerArgs;
use crate::output::{Format, Output};

#[derive(clap::Args)]
pub struct Args {
    /// A loopback address to serve on. From another machine, use `ssh -L`
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// How long the link can be used, once
    #[arg(long, value_name = "T", default_value = "10m")]
    link_ttl: Span,
    /// Only print the link, even on a desktop
    #[arg(long)]
    no_open: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

struct Console {
    gate: Gate,
    upstream: Upstream,
}

pub async fn run(Args { listen, link_ttl, no_open, output, server }: Args) -> anyhow::Result<()> {
    ensure!(
        listen.ip().is_loopback(),
        Usage("the console speaks plain HTTP, so it listens only on loopback; reach it with `ssh -L`".into())
    );
    let (upstream, listener) = (Upstream::connect(server).await?, listen::tcp(listen)?);
    let (shutdown, (gate, token)) = (Shutdown::on_signals()?, Gate::new()?);
    // A browser sends the fragment to nobody, not even in a Referer.
    let link = format!("http://{}/#token={token}", listener.local_addr()?);
    match output.output {
        // On one line, since a reader can't wait for the end of the output.
        Format::Json => writeln!(std::io::stdout(), "{}", json!({ "url": link }))?,
        Format::Text => writeln!(std::io::stdout(), "{link}")?,
    }
    eprintln!("The console of {}. The link works once, within {link_ttl}. Ctrl-C ends it.", upstream.domain);
    let has_desktop = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| env::var(name).is_ok_and(|set| !set.is_empty()));
    let _redirect = (has_desktop && !no_open && output.output == Format::Text)
        .then(|| open(&link).inspect_err(|error| eprintln!("note: can't start a browser with xdg-open: {error}")));

    let console = Rc::new(Console { gate, upstream });
    let unused = async {
        tokio::time::sleep(link_ttl.0).await;
        if console.gate.is_open() {
            std::future::pending::<()>().await;
        }
    };
    let connections = tokio::task::LocalSet::new();
    tokio::select! {
        () = connections.run_until(listener::serve(listener, console.clone())) => Ok(()),
        () = shutdown.begun() => Ok(()),
        () = unused => bail!("nobody opened the link within {link_ttl}"),
    }
}

/// Every user can read a program's arguments, so the browser gets the link in a file that only its owner can.
fn open(link: &str) -> std::io::Result<NamedTempFile> {
    let mut file = tempfile::Builder::new().prefix("bonafide-console-").suffix(".html").tempfile()?;
    writeln!(file, r#"<!doctype html><meta http-equiv="refresh" content="0; url={link}">"#)?;
    let mut opener = tokio::process::Command::new("xdg-open");
    // In a group of its own, so that Ctrl-C spares the browser.
    opener
        .arg(file.path())
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()?;
    Ok(file)
}
