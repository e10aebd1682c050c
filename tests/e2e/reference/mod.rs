//! docs/reference, the man pages and the completions. `UPDATE_REFERENCE=1` writes the reference instead of checking it.

mod page;
mod source;

use std::{collections::BTreeSet, env, fs, path::PathBuf, sync::LazyLock};

use bonafide_testkit::*;
use source::{Key, Source};

struct File {
    page: &'static str,
    title: &'static str,
    /// The words before the file's name.
    command: &'static str,
    keys: Vec<Key>,
}

static FILES: LazyLock<Vec<File>> = LazyLock::new(|| {
    let source = Source::read(&checkout());
    [
        ("server", "The server's configuration", "server --config", "crates/server/src/options.rs", "Options"),
        ("agent", "The agent's configuration", "agent --config", "crates/agent/src/options.rs", "Options"),
        ("proxy", "The proxy's configuration", "proxy --config", "crates/proxy/src/config.rs", "Config"),
        (
            "ksa-signer",
            "The token signer's configuration",
            "ksa signer --config",
            "crates/ksa/src/options.rs",
            "Options",
        ),
        ("dev", "The configuration of `dev`", "dev --config", "src/commands/dev.rs", "Args"),
        ("apply", "The file of `apply` and `export`", "apply -f", "src/commands/apply/file.rs", "File"),
        ("policy-cases", "A policy's test cases", "policy test --cases", "src/commands/policy/test.rs", "Cases"),
    ]
    .map(|(page, title, command, file, name)| File { page, title, command, keys: source.keys(file, name) })
    .into()
});

fn checkout() -> PathBuf {
    env::var_os("CARGO_MANIFEST_DIR").unwrap().into()
}

fn assert_current(page: &str, text: &str) {
    let path = checkout().join(format!("docs/reference/{page}.md"));
    if env::var_os("UPDATE_REFERENCE").is_some() {
        fs::write(&path, text).unwrap();
    }
    let stored = fs::read_to_string(&path).unwrap();
    assert!(
        stored == text,
        "{page}.md is stale; run UPDATE_REFERENCE=1 cargo test --test e2e reference\n{}",
        similar::TextDiff::from_lines(stored.as_str(), text).unified_diff()
    );
}

#[tokio::test]
async fn the_page_of_commands_is_current_and_explains_every_argument() {
    let page = format!("{}\n", bonafide("manual").ok().await.trim_end());
    assert_current("commands", &page);
    assert!(page.contains("| `--x509-ttl T` | 15m | Lifetime of X.509-SVIDs |"));
    let unexplained: Vec<_> = page.lines().filter(|line| line.ends_with("|  |") || line.contains("| . ")).collect();
    assert!(unexplained.is_empty(), "{unexplained:#?}");
}

#[test]
fn the_pages_of_files_are_current() {
    for file in FILES.iter() {
        assert_current(file.page, &page::render(file.title, file.command, &file.keys));
    }
}

#[test]
fn giving_the_proxy_a_stated_default_changes_nothing() {
    let read = |text: &str| format!("{:?}", toml::from_str::<bonafide_proxy::Config>(text).unwrap());
    let page = fs::read_to_string(checkout().join("docs/reference/proxy.md")).unwrap();
    let (mut table, mut compared) = ("", 0);
    for line in page.lines().take_while(|line| !line.contains("[[inbound]]")) {
        table = line.strip_prefix("## ").map_or(table, |heading| heading.trim_matches('`'));
        let cells: Vec<_> = line.split('|').map(|cell| cell.trim().trim_matches('`')).collect();
        let setting = match cells[..] {
            [_, key, "integer" | "boolean", value, ..] => format!("{table}\n{key} = {value}"),
            [_, key, "duration" | "path", value, ..] => format!("{table}\n{key} = '{value}'"),
            _ => continue,
        };
        assert_eq!(read(&setting), read(""), "{setting}");
        compared += 1;
    }
    assert!(compared >= 11, "{compared}");
}

#[tokio::test]
async fn each_table_lists_exactly_the_keys_that_the_binary_takes() {
    let directory = temp_dir();
    let path = directory.path().join("file.toml");
    for file in FILES.iter() {
        for table in page::tables(&file.keys) {
            fs::write(&path, format!("{}\nno_such_key = 1\n", table.headers.join("\n"))).unwrap();
            let refusal = bonafide(file.command).arg(&path).run().await.stderr;
            let (_, expected) = refusal.split_once("`no_such_key`, expected").unwrap_or_else(|| panic!("{refusal}"));
            let taken: BTreeSet<_> = expected.split('`').skip(1).step_by(2).collect();
            let listed: BTreeSet<_> = table.keys.iter().map(|key| key.name.as_str()).collect();
            assert_eq!(listed, taken, "{} {:?}", file.page, table.headers);
        }
    }
}

#[tokio::test]
async fn each_command_has_a_man_page() {
    let directory = temp_dir();
    let pages = directory.path().join("man1");
    bonafide("manual --man-dir").arg(&pages).ok().await;
    let reference = bonafide("manual").ok().await;
    let headings = reference.lines().filter_map(|line| line.trim_start_matches('#').strip_prefix(" bonafide "));
    for command in headings {
        assert!(pages.join(format!("bonafide-{}.1", command.replace(' ', "-"))).exists(), "{command}");
    }
    assert!(fs::read_to_string(pages.join("bonafide-entry-create.1")).unwrap().contains(r"\-\-selector"));
    bonafide("manual --man-dir").arg(pages.join("bonafide.1")).run().await.fails(1, "can't write to");
}

#[tokio::test]
async fn each_shell_gets_its_completions() {
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        assert!(bonafide(["completions", shell]).ok().await.contains("revocation-bound"), "{shell}");
    }
    bonafide("completions csh").run().await.fails(2, "possible values");
}
