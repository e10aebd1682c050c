//! Has the linker put the functions that daemons run next to each other. `bench/layout` writes the list.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=src/layout.ld");
    let var = |name| env::var(name).unwrap_or_default();
    // This target links with lld unless told otherwise, and not every linker reads such a script.
    let has_own_linker = !var("RUSTC_LINKER").is_empty() || var("CARGO_ENCODED_RUSTFLAGS").contains("link");
    if var("PROFILE") == "release" && var("TARGET") == "x86_64-unknown-linux-gnu" && !has_own_linker {
        println!("cargo::rustc-link-arg-bins=-T{}/src/layout.ld", var("CARGO_MANIFEST_DIR"));
    }
}
