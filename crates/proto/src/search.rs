//! The words of a search through a list.

use crate::convert::Invalid;

const MAX_BYTES: usize = 4096;
const MAX_WORDS: usize = 16;

/// In lower case.
pub fn words(text: &str) -> Result<Vec<String>, Invalid> {
    if text.len() > MAX_BYTES || text.split_whitespace().count() > MAX_WORDS {
        return Err(Invalid::new("search", format!("it has at most {MAX_WORDS} words and {MAX_BYTES} bytes")));
    }
    Ok(text.split_whitespace().map(str::to_ascii_lowercase).collect())
}
