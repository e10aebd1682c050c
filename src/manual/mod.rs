//! `bonafide manual` and `bonafide completions`, both made from the arguments' definitions.

mod markdown;

use std::{fs, path::PathBuf};

use anyhow::Context;

use crate::output::print_text;

#[derive(clap::Args)]
pub struct Args {
    /// Write a man page for each command into this directory [default: print Markdown]
    #[arg(long, value_name = "DIR")]
    man_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell that will read the script
    shell: clap_complete::Shell,
}

pub fn run(args: Args, command: clap::Command) -> anyhow::Result<()> {
    let Some(directory) = args.man_dir else { return print_text(&markdown::page(command)) };
    fs::create_dir_all(&directory)
        .and_then(|()| clap_mangen::generate_to(command, &directory))
        .with_context(|| format!("can't write to {}", directory.display()))
}

pub fn completions(args: CompletionsArgs, mut command: clap::Command) -> anyhow::Result<()> {
    // The generator panics on a failed write, so it gets no pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "bonafide", &mut script);
    print_text(&String::from_utf8(script)?)
}
