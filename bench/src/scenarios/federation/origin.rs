//! The partner that revokes: a real server, with a federation endpoint.

use anyhow::Result;
use bonafide_core::SpiffeId;

use crate::{
    client::Admin,
    daemon::Daemon,
    deployment::{ADMIN_SOCKET, bonafide},
    system::Programs,
};

pub const DOMAIN: &str = "origin.test";

pub fn id(path: &str) -> Result<SpiffeId> {
    Ok(SpiffeId::from_parts(DOMAIN, &format!("/{path}"))?)
}

pub struct Origin {
    pub admin: Admin,
    pub server: Daemon,
}

impl Origin {
    pub async fn start(programs: &Programs) -> Result<Self> {
        let mut server = Daemon::start(|directory| {
            let mut command = bonafide(programs, "server", directory);
            command.args(["--trust-domain", DOMAIN, "--listen", "127.0.0.1:0", "--federation-listen", "127.0.0.1:0"]);
            Ok(command)
        })?;
        let socket = server.file(ADMIN_SOCKET);
        let admin = server.wait_for(async || Admin::connect(&socket).await).await?;
        Ok(Self { admin, server })
    }
}
