//! A configuration file's tables, and their page.

use super::source::{Key, Value};

pub struct Table<'a> {
    /// The headers that lead to it in a file, with its own last. The top has none.
    pub headers: Vec<String>,
    help: &'a str,
    pub keys: &'a [Key],
}

/// The top of a file, and then each table in it.
pub fn tables(keys: &[Key]) -> Vec<Table<'_>> {
    fn descend<'a>(table: Table<'a>, path: &str, found: &mut Vec<Table<'a>>) {
        let (keys, headers) = (table.keys, table.headers.clone());
        found.push(table);
        for key in keys {
            let Some((inner, suffix, is_list)) = nested(&key.value) else { continue };
            let path = format!("{path}{}{suffix}", key.name);
            let header = if is_list { format!("[[{path}]]") } else { format!("[{path}]") };
            let headers = headers.iter().cloned().chain([header]).collect();
            descend(Table { headers, help: &key.help, keys: inner }, &format!("{path}."), found);
        }
    }
    let mut found = Vec::new();
    descend(Table { headers: Vec::new(), help: "", keys }, "", &mut found);
    found
}

/// The keys of the table within a value, what its header has after the key's name, and whether it may be repeated.
fn nested(value: &Value) -> Option<(&[Key], String, bool)> {
    match value {
        Value::Table(keys) => Some((keys.as_slice(), String::new(), false)),
        Value::List(item) => nested(item).map(|(keys, suffix, _)| (keys, suffix, true)),
        Value::Map(item) => nested(item).map(|(keys, suffix, is_list)| (keys, format!(".NAME{suffix}"), is_list)),
        Value::Plain(_) | Value::OneOf(_) => None,
    }
}

pub fn render(title: &str, command: &str, keys: &[Key]) -> String {
    let mut page = format!(
        "# {title}\n\nThe TOML file of `bonafide {command} FILE`. An unknown key is an error that names its line. A \
         duration is a string,\nsuch as `\"90s\"`, `\"15m\"` or `\"1h\"`. Where a key has a flag, the flag wins. This \
         page is [generated](README.md).\n"
    );
    for table in tables(keys) {
        if let Some(header) = table.headers.last() {
            page += &format!("\n## `{header}`\n");
        }
        if !table.help.is_empty() {
            page += &format!("\n{}.\n", table.help);
        }
        let plain: Vec<_> = table.keys.iter().filter(|key| nested(&key.value).is_none()).collect();
        if !plain.is_empty() {
            page += "\n| Key | Type | Default | Meaning |\n| --- | --- | --- | --- |\n";
            page.extend(plain.into_iter().map(row));
        }
    }
    page
}

fn row(key: &Key) -> String {
    assert!(!key.help.is_empty(), "the key {} needs a /// comment", key.name);
    let help = key.help.replace('|', "\\|").replace("[required]", "[default: required]");
    let stated = help.split_once(" [default: ").and_then(|(before, rest)| Some((before, rest.rsplit_once(']')?)));
    let (mut meaning, default) = match (stated, &key.value) {
        (Some((before, (default, after))), _) => (format!("{before}{after}"), default),
        _ if key.is_required => (help.clone(), "required"),
        (_, Value::Plain("boolean")) => (help.clone(), "false"),
        _ => (help.clone(), "none"),
    };
    // That is about the flag.
    meaning = meaning.replace(". Repeatable", "").replace("; may be repeated", "");
    meaning.extend(key.flag.iter().map(|flag| format!(". Flag: `--{flag}`")));
    meaning.extend(key.variable.iter().map(|variable| format!(", or `{variable}`")));
    format!("| `{}` | {} | {default} | {meaning} |\n", key.name, type_name(&key.value, ""))
}

fn type_name(value: &Value, plural: &str) -> String {
    match value {
        Value::Plain(name) => format!("{name}{plural}"),
        Value::OneOf(words) => words.iter().map(|word| format!("`\"{word}\"`")).collect::<Vec<_>>().join(", "),
        Value::List(item) => format!("list{plural} of {}", type_name(item, "s")),
        Value::Map(item) => format!("table{plural} of {}", type_name(item, "s")),
        Value::Table(_) => format!("table{plural}"),
    }
}
