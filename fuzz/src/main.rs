//! One binary for every parser. `PARSER` names the one to fuzz, so that each has its own corpus.

#![no_main]

mod clouds;
mod credentials;
mod documents;
mod evidence;
mod files;
mod keys;
mod kit;
mod messages;
mod names;
mod nodes;
mod private;
mod requests;
mod services;
mod signer;
mod stand_in;
mod stored;
mod streams;
mod workloads;

use std::{env, fs, path::Path, process, sync::OnceLock};

// Where the files in `private` expect them.
use bonafide_workload::{Address, Bundles, ENDPOINT_VARIABLE};
use private::{
    attest, choice::Choice, commands, error::Error, failure, import, key, keyring, ksa_claims as claims, linux, output,
    signer_options as options,
};

pub struct Parser {
    name: &'static str,
    /// `None` if it refuses the input. Panics if what it accepts lacks a property.
    check: fn(&[u8]) -> Option<()>,
    /// Inputs that it accepts.
    seeds: fn() -> Vec<Vec<u8>>,
}

static CHOSEN: OnceLock<&Parser> = OnceLock::new();

fn parsers() -> impl Iterator<Item = &'static Parser> {
    let groups = [
        names::PARSERS,
        documents::PARSERS,
        credentials::PARSERS,
        evidence::PARSERS,
        requests::PARSERS,
        streams::PARSERS,
        messages::PARSERS,
        stored::PARSERS,
        files::PARSERS,
        keys::PARSERS,
        signer::PARSERS,
        nodes::PARSERS,
        clouds::PARSERS,
        workloads::PARSERS,
        services::PARSERS,
    ];
    groups.into_iter().flatten()
}

fn start() {
    let Ok(name) = env::var("PARSER") else {
        parsers().for_each(|parser| println!("{}", parser.name));
        process::exit(0);
    };
    let Some(parser) = parsers().find(|parser| parser.name == name) else {
        eprintln!("there is no parser {name:?}; leave PARSER unset for a list");
        process::exit(2);
    };
    for (number, seed) in (parser.seeds)().into_iter().enumerate() {
        // Otherwise a change of format would leave the fuzzer at the first check, unnoticed.
        assert!((parser.check)(&seed).is_some(), "{name} refuses its seed {number}");
        if let Some(corpus) = env::var_os("CORPUS") {
            fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
        }
    }
    CHOSEN.get_or_init(|| parser);
}

libfuzzer_sys::fuzz_target!(init: start(), |data: &[u8]| {
    (CHOSEN.get().unwrap().check)(data);
});
