//! Entries, templates, migrations and the small values that they are made of: their limits, and what they mean.
#![allow(clippy::panic, clippy::unwrap_used, reason = "a panic is how a test fails, in its helpers too")]

mod entries;
mod migrations;
mod templates;
mod texts;

use std::{fmt::Debug, str::FromStr};

fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

fn letters(count: usize) -> String {
    "a".repeat(count)
}
