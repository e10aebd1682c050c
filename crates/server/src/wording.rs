//! Phrases that several of the server's messages share.

use std::fmt::Display;

/// The first `shown` of many names, such as "a, b, c and 7 more".
pub fn some_of(names: &[impl Display], shown: usize) -> String {
    let first: Vec<_> = names.iter().take(shown).map(ToString::to_string).collect();
    match names.len() - first.len() {
        0 => first.join(", "),
        rest => format!("{} and {rest} more", first.join(", ")),
    }
}
