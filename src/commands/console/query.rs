//! The query of a request to `/api/VIEW`, and the page of a list that it asks for.

use std::time::{Duration, Instant};

use bonafide_proto::{
    search,
    v1::{self, list_nodes_request::Only},
};
use serde_json::{Value, json};
use tonic::Status;

const PAGE_SIZE: u32 = 50;
const MAX_PAGE_SIZE: u32 = 200;
/// After this, a page is shown as far as it is, and the next one searches on.
const LONGEST_SEARCH: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Query {
    search: String,
    words: Vec<String>,
    /// The last page's `next`.
    page: String,
    size: u32,
    /// Of a migration, a cluster or a proposal.
    pub name: String,
    pub only: Option<Only>,
}

fn number<T: std::str::FromStr>(name: &str, text: &str) -> Result<T, Status> {
    text.parse().map_err(|_| Status::invalid_argument(format!("{name} is not a number")))
}

impl Query {
    pub fn parse(text: &str) -> Result<Self, Status> {
        let mut query = Self { size: PAGE_SIZE, ..Self::default() };
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            match &*name {
                "search" => query.search = value.trim().into(),
                "page" => query.page = value.into_owned(),
                "size" => query.size = number::<u32>(&name, &value)?.clamp(1, MAX_PAGE_SIZE),
                "name" => query.name = value.into_owned(),
                "confirmed" => query.only = Some(Only::Confirmed(number(&name, &value)?)),
                "unconfirmed" => query.only = Some(Only::Unconfirmed(number(&name, &value)?)),
                "lagging" => query.only = Some(Only::Lagging(true)),
                _ => return Err(Status::invalid_argument(format!("there is no parameter {name}"))),
            }
        }
        query.words = search::words(&query.search)?;
        Ok(query)
    }

    /// For the lists whose pages are numbered. The first is zero.
    pub fn position<T: std::str::FromStr + Default>(page: &str) -> Result<T, Status> {
        if page.is_empty() { Ok(T::default()) } else { number("page", page) }
    }

    /// Asks until the page is full, since the server searches only so far in one call.
    pub async fn fill(
        &self,
        mut fetch: impl AsyncFnMut(String, v1::Browse) -> Result<(Vec<Value>, String), Status>,
    ) -> Result<Value, Status> {
        let (mut items, mut next, began) = (Vec::new(), self.page.clone(), Instant::now());
        loop {
            let page_size = self.size.saturating_sub(items.len() as u32);
            let (found, token) = fetch(next, v1::Browse { search: self.search.clone(), page_size }).await?;
            items.extend(found);
            if token.is_empty() || items.len() >= self.size as usize || began.elapsed() > LONGEST_SEARCH {
                return Ok(json!({ "items": items, "next": token }));
            }
            next = token;
        }
    }

    /// A page of a list that is short enough to come whole. The search looks at `fields`.
    pub fn cut(&self, all: impl Iterator<Item = Value>, fields: &[&str]) -> Result<Value, Status> {
        let has_words = |item: &Value| {
            let text: String = fields.iter().map(|field| item[*field].to_string().to_ascii_lowercase()).collect();
            self.words.iter().all(|word| text.contains(word.as_str()))
        };
        let (found, start): (Vec<_>, usize) = (all.filter(has_words).collect(), Self::position(&self.page)?);
        let end = start.saturating_add(self.size as usize);
        let next = if end < found.len() { end.to_string() } else { String::new() };
        Ok(json!({ "items": found[start.min(found.len())..end.min(found.len())], "next": next, "total": found.len() }))
    }
}
