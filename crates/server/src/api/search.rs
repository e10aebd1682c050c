//! Searching a list, in steps short enough that no write waits for the state.

use bonafide_core::Entry;
use bonafide_proto::{convert::Invalid, search, v1};

use super::{MAX_PAGE_ITEMS, page};

/// One call reads about this much text, and then gives a token with which to go on.
const MAX_READ_BYTES: usize = 1 << 20;

/// All of an item's text that a search looks at.
#[derive(Default)]
pub struct Text(String);

impl Text {
    pub fn add<T: AsRef<str>>(&mut self, parts: impl IntoIterator<Item = T>) {
        parts.into_iter().for_each(|part| self.0.extend([part.as_ref(), "\n"]));
    }

    pub fn add_entry(&mut self, entry: &Entry) {
        self.add([&*entry.id, entry.spiffe_id.as_str(), entry.parent.as_str(), entry.hint.as_str()]);
        self.add(entry.selectors.iter().map(|selector| selector.as_str()));
        self.add(entry.federates_with.iter().map(|domain| domain.as_str()));
        self.add(entry.dns_names.iter().chain(entry.audiences.iter()).chain(entry.serves.iter()));
        entry.attributes.iter().for_each(|(name, value)| self.0.extend([name.as_str(), "=", value.as_str(), "\n"]));
    }
}

pub struct Search {
    words: Vec<String>,
    page_size: usize,
}

impl Search {
    pub fn new(browse: Option<&v1::Browse>) -> Result<Self, Invalid> {
        let (text, size) = browse.map_or(("", 0), |browse| (browse.search.as_str(), browse.page_size));
        let words = search::words(text)?;
        Ok(Self { words, page_size: if size == 0 { MAX_PAGE_ITEMS } else { size as usize } })
    }

    /// Like [`page`], of the items that have every word. A page may be short, or empty, and still have a next one.
    pub fn page<T>(
        &self,
        items: impl Iterator<Item = T>,
        text_of: impl Fn(&T, &mut Text),
        bytes_of: impl Fn(&T) -> usize,
        token_of: impl Fn(&T) -> String,
    ) -> (Vec<T>, String) {
        if self.words.is_empty() {
            return page(items, self.page_size, bytes_of, token_of);
        }
        let (mut text, mut read, mut stopped_at) = (Text::default(), 0, None);
        let judged = items.map_while(|item| {
            if stopped_at.is_some() {
                return None;
            }
            text.0.clear();
            text_of(&item, &mut text);
            text.0.make_ascii_lowercase();
            read += text.0.len();
            stopped_at = (read >= MAX_READ_BYTES).then(|| token_of(&item));
            Some(self.words.iter().all(|word| text.0.contains(word.as_str())).then_some(item))
        });
        let (found, next) = page(judged.flatten(), self.page_size, bytes_of, &token_of);
        (found, if next.is_empty() { stopped_at.unwrap_or_default() } else { next })
    }
}
