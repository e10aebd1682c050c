//! Has the linker keep the pages that a daemon touches few.

use std::{env, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=src/layout.ld");
    let var = |name| env::var(name).unwrap_or_default();
    // This target links with lld unless told otherwise, and not every linker reads such a script.
    let has_own_linker = !var("RUSTC_LINKER").is_empty() || var("CARGO_ENCODED_RUSTFLAGS").contains("link");
    if var("PROFILE") == "release" && var("TARGET") == "x86_64-unknown-linux-gnu" && !has_own_linker {
        // The functions that daemons run, next to each other. `bench/layout` writes the list.
        println!("cargo::rustc-link-arg-bins=-T{}/src/layout.ld", var("CARGO_MANIFEST_DIR"));
        // Every start reads all relocations, which take over 1 MiB unless they are packed.
        if var("HOST") == var("TARGET") && glibc_version().is_some_and(|version| version >= (2, 36)) {
            println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
        }
    }
}

fn glibc_version() -> Option<(u32, u32)> {
    let printed = String::from_utf8(Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout).ok()?;
    let mut numbers = printed.trim().strip_prefix("glibc ")?.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
