//! What to type here, for those who typed a command of SPIRE's.

/// The first words of SPIRE's command, and ours.
const COMMANDS: &[(&[&str], &str)] = &[
    (&["run"], "`bonafide server` or `bonafide agent`"),
    (&["server", "run"], "`bonafide server --config FILE`, with a TOML file"),
    (&["agent", "run"], "`bonafide agent --config FILE`, with a TOML file"),
    (&["healthcheck"], "`bonafide status`"),
    (&["token"], "`bonafide node invite`"),
    (&["agent", "list"], "`bonafide node list`"),
    (&["agent", "count"], "`bonafide status`"),
    (&["agent", "show"], "`bonafide node show`"),
    (&["agent", "evict"], "`bonafide node evict`"),
    (&["agent", "ban"], "`bonafide node ban`"),
    (&["entry", "count"], "`bonafide status`"),
    (&["bundle", "set"], "`bonafide federation add --bundle FILE`"),
    (&["bundle", "list"], "`bonafide federation list`"),
    (&["bundle", "delete"], "`bonafide federation remove`"),
    (&["federation", "create"], "`bonafide federation add`"),
    (&["federation", "delete"], "`bonafide federation remove`"),
    (&["localauthority"], "`bonafide rotate`"),
    (&["api"], "`bonafide svid`"),
    (&["agent", "api"], "`bonafide svid`"),
];

/// SPIRE's flags, which take one dash or two, and ours.
const FLAGS: &[(&str, &str)] = &[
    ("spiffeID", "--id"),
    ("parentID", "--parent"),
    ("entryID", "--entry-id, or the command's argument"),
    ("federatesWith", "--federates-with"),
    ("x509SVIDTTL", "--x509-ttl"),
    ("jwtSVIDTTL", "--jwt-ttl"),
    ("trustDomain", "--trust-domain"),
    ("joinToken", "--join, with the line from `node invite`"),
    ("socketPath", "--server, or --socket for the agent's"),
];

/// For arguments that were refused. It repeats none of them, since one may be a token.
pub fn tip(arguments: &[String], parser: &clap::Command) -> Option<String> {
    let words: Vec<&str> = arguments.iter().map(String::as_str).take_while(|word| *word != "--").collect();
    if let Some((_, ours)) = COMMANDS.iter().find(|(theirs, _)| words.starts_with(theirs)) {
        return Some(format!("that is SPIRE's command; here it is {ours}"));
    }
    if words == ["entry", "show"] {
        return Some("`bonafide entry list` shows all entries".into());
    }
    let command = words.iter().fold(parser, |command, word| command.find_subcommand(word).unwrap_or(command));
    words.iter().filter_map(|word| word.split('=').next()?.strip_prefix('-')).find_map(|name| {
        match FLAGS.iter().find(|(theirs, _)| *theirs == name.trim_start_matches('-')) {
            Some((theirs, ours)) => Some(format!("SPIRE's -{theirs} is {ours}")),
            None => command
                .get_arguments()
                .any(|flag| flag.get_long() == Some(name))
                .then(|| format!("write --{name}, with two dashes")),
        }
    })
}
