//! The reference of all commands, as one Markdown page.

use clap::{Arg, ArgAction, Command};

const INTRODUCTION: &str = "\
# Commands

`bonafide manual` prints this page. Each command's `--help` and man page say the same.

A command exits with 0 when it is done, 1 when it has failed or was refused, and 2 on bad usage. A duration, `T`, reads
like `90s`, `15m` or `1h`. A flag of a group, such as `--server` of `bonafide entry`, may stand before or after the
group's command, and is listed once, with the group.
";

pub fn page(command: Command) -> String {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let mut page = String::from(INTRODUCTION);
    page += "\n| Command | What it does |\n| --- | --- |\n";
    for child in children(&command) {
        page += &format!("| [`{0}`](#bonafide-{0}) | {1} |\n", child.get_name(), cell(child.get_about()));
    }
    children(&command).for_each(|child| section(&mut page, child, &command, "##"));
    page
}

fn children(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|child| !child.is_hide_set())
}

fn section(page: &mut String, command: &Command, parent: &Command, level: &str) {
    let name = command.get_bin_name().unwrap_or_default();
    let about = cell(command.get_long_about().or(command.get_about()));
    let usage = command.clone().render_usage().to_string().replace("Usage: ", "").replace("\n       ", "\n");
    *page += &format!("\n{level} {name}\n\n{about}\n\n```text\n{usage}\n```\n");

    let is_inherited =
        |arg: &Arg| arg.is_global_set() && parent.get_arguments().any(|own| own.get_id() == arg.get_id());
    let is_listed = |arg: &&Arg| !arg.is_hide_set() && arg.get_id() != "help" && !is_inherited(arg);
    let rows: String = command.get_arguments().filter(is_listed).map(row).collect();
    if !rows.is_empty() {
        *page += &format!("\n| Argument | Default | Meaning |\n| --- | --- | --- |\n{rows}");
    }
    children(command).for_each(|child| section(page, child, command, "###"));
}

fn row(arg: &Arg) -> String {
    let takes_values = arg.get_num_args().is_some_and(|count| count.takes_values());
    let mut meaning = cell(arg.get_long_help().or(arg.get_help())).replace("[required]", "[default: required]");
    let mut default = String::new();
    // A default that the daemons fill in after reading their file stands only in the help.
    if let Some((before, rest)) = meaning.split_once(" [default: ")
        && let Some((stated, after)) = rest.split_once(']')
    {
        (default, meaning) = (stated.to_owned(), format!("{before}{after}"));
    } else if arg.is_required_set() {
        default = "required".into();
    } else if takes_values {
        default = quoted(arg.get_default_values().iter().map(|value| value.to_string_lossy().into_owned()));
    }
    let choices = arg.get_possible_values();
    if takes_values && !choices.is_empty() {
        meaning += &format!(". One of {}", quoted(choices.iter().map(|choice| choice.get_name().to_owned())));
    }
    if matches!(arg.get_action(), ArgAction::Append)
        && !arg.is_positional()
        && !meaning.to_lowercase().contains("repeat")
    {
        meaning += ". Repeatable";
    }
    if let Some(variable) = arg.get_env() {
        meaning += &format!(". Also from `{}`", variable.display());
    }
    let short = arg.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    let form = arg.to_string().replace(['<', '>'], "").replace('|', "\\|");
    format!("| `{short}{form}` | {default} | {meaning} |\n")
}

fn quoted(words: impl Iterator<Item = String>) -> String {
    words.map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ")
}

fn cell(text: Option<&clap::builder::StyledStr>) -> String {
    text.map(ToString::to_string).unwrap_or_default().replace("\n\n", " ").replace('\n', " ").replace('|', "\\|")
}
