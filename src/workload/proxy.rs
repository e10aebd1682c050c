//! `bonafide proxy`.

use bonafide_proxy::{ConfigFile, Options};

use crate::startup;

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (file, config) = ConfigFile::read(options.config)?;
    if options.check {
        return Ok(());
    }
    let (observer, shutdown) = startup::start(&options.observe.or(config.observe.clone()))?;
    bonafide_proxy::run(file, config, observer, shutdown).await
}
