//! A sink that sends lines to an OpenTelemetry collector, as OTLP over HTTP.
//!
//! A write fails for as long as the collector takes nothing, so the log treats it as it does a full disk.

mod collector;
mod message;

use std::{
    io::{self, Write},
    time::{Duration, Instant, SystemTime},
};

use bonafide_policy::Lost;
use collector::{Collector, invalid};
use http::{HeaderMap, HeaderName, HeaderValue, header};
use message::{Attributes, ExportResponse, LogRecord, Status};
use percent_encoding::percent_decode_str;
use prost::Message;
use serde_json::{Map, Value};

/// Of lines in one request, which is then well within the 1 MiB that proxies commonly allow.
const BATCH_BYTES: usize = 512 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// Short, since high-risk calls are denied meanwhile.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(5);
/// OTLP forbids sending again after any other status.
const RETRYABLE: [u16; 4] = [429, 502, 503, 504];
const MAX_QUOTED_CHARACTERS: usize = 200;

pub struct Exporter {
    collector: Collector,
    resource: Attributes,
    pause: Duration,
    /// After a failure: when to try again, and what went wrong.
    held: Option<(Instant, String)>,
    /// Records that were refused, and that the collector has not yet been told of.
    lost: u64,
}

/// Reads `NAME=VALUE,...` with percent-encoded values. The error never quotes it, since headers hold secrets.
fn pairs(variable: &str, text: Option<String>) -> io::Result<Vec<(String, String)>> {
    let pair = |item: &str| {
        let (name, value) = item.split_once('=')?;
        Some((name.trim().to_owned(), percent_decode_str(value.trim()).decode_utf8().ok()?.into_owned()))
    };
    let text = text.unwrap_or_default();
    let all: Option<_> = text.split(',').filter(|item| !item.trim().is_empty()).map(pair).collect();
    all.ok_or_else(|| invalid(format!("{variable} reads NAME=VALUE,NAME=VALUE")))
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    Some(text.parse().ok().map(Duration::from_secs).or_else(until_date)?.min(LONGEST_RETRY_AFTER))
}

fn quoted(text: &str) -> String {
    text.chars().filter(|one| !one.is_control()).take(MAX_QUOTED_CHARACTERS).collect()
}

impl Exporter {
    /// `variable` reads the environment, where OpenTelemetry's own exporters find their settings too.
    pub fn new(url: &str, variable: impl Fn(&str) -> Option<String>) -> io::Result<Self> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let for_logs = |name: &str| {
            variable(&format!("OTEL_EXPORTER_OTLP_LOGS_{name}"))
                .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
        };
        let mut headers = HeaderMap::new();
        for (name, value) in pairs("OTEL_EXPORTER_OTLP_HEADERS", for_logs("HEADERS"))? {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, value) =
                header.ok_or_else(|| invalid("OTEL_EXPORTER_OTLP_HEADERS holds a header that HTTP does not allow"))?;
            headers.try_insert(name, value).map_err(io::Error::other)?;
        }
        let mut resource = Map::new();
        let given = pairs("OTEL_RESOURCE_ATTRIBUTES", variable("OTEL_RESOURCE_ATTRIBUTES"))?;
        resource.insert("service.name".into(), "bonafide".into());
        resource.extend(given.into_iter().map(|(name, value)| (name, Value::from(value))));
        resource.extend(variable("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), Value::from(name))));
        let collector = Collector::new(url, headers, for_logs("CERTIFICATE"))?;
        Ok(Self { collector, resource: Attributes::of(resource), pause: FIRST_PAUSE, held: None, lost: 0 })
    }

    fn hold(&mut self, reason: String, at_least: Option<Duration>) -> String {
        let pause = self.pause.mul_f64(0.5 + fastrand::f64() / 2.0).max(at_least.unwrap_or_default());
        self.pause = (2 * self.pause).min(LONGEST_PAUSE);
        self.held = Some((Instant::now() + pause, reason.clone()));
        reason
    }

    /// Sends whole lines, and word of any that were lost before them.
    fn export(&mut self, lines: &[u8]) -> io::Result<()> {
        if let Some((_, reason)) = self.held.as_ref().filter(|(until, _)| Instant::now() < *until) {
            return Err(io::Error::other(reason.clone()));
        }
        let mut records: Vec<_> = lines.split_inclusive(|byte| *byte == b'\n').map(LogRecord::of_decision).collect();
        let count = records.len() as u64;
        records.extend((self.lost > 0).then(|| LogRecord::of_loss(self.lost)));
        let answer = self.collector.post(message::request(&self.resource, records).into());
        let answer =
            answer.map_err(|error| io::Error::other(self.hold(format!("can't reach the collector: {error}"), None)))?;
        let (status, body) = (answer.status(), &answer.body()[..]);
        let (records, reason) = if status.is_success() {
            match ExportResponse::decode(body).ok().and_then(|answer| answer.partial_success) {
                Some(part) if part.rejected_log_records > 0 => {
                    let reason = format!("the collector rejected records: {}", quoted(&part.error_message));
                    (part.rejected_log_records.unsigned_abs().min(count), reason)
                }
                _ => {
                    (self.pause, self.held, self.lost) = (FIRST_PAUSE, None, 0);
                    return Ok(());
                }
            }
        } else {
            let said = quoted(&Status::decode(body).unwrap_or_default().message);
            let reason = format!("the collector answered {status} {said}").trim_end().to_owned();
            if RETRYABLE.contains(&status.as_u16()) {
                return Err(io::Error::other(self.hold(reason, retry_after(answer.headers()))));
            }
            (count, reason)
        };
        self.lost += records;
        Err(io::Error::other(Lost { bytes: lines.len(), records, reason: self.hold(reason, None) }))
    }
}

/// Of the whole lines that fit one request, or else of the first.
fn batch_length(lines: &[u8]) -> usize {
    let is_end = |byte: &u8| *byte == b'\n';
    let last_end = lines[..lines.len().min(BATCH_BYTES)].iter().rposition(is_end);
    last_end.or_else(|| lines.iter().position(is_end)).map_or(lines.len(), |end| end + 1)
}

impl Write for Exporter {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        let length = batch_length(lines);
        self.export(&lines[..length]).map(|()| length)
    }

    /// Denied calls bring no new lines, so after a loss it is the word of that which finds the collector well again.
    fn flush(&mut self) -> io::Result<()> {
        if self.lost > 0 { self.export(&[]) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_settings_are_named_and_never_quoted() {
        let error = |url: &str, name: &str, value: &str| {
            Exporter::new(url, |asked| asked.ends_with(name).then(|| value.into())).err().map(|error| error.to_string())
        };
        for url in ["http://localhost", "http://[::1]:4318/", "http://127.0.0.1:1/otlp/v1/logs?a=b"] {
            assert_eq!(error(url, "HEADERS", " a = b%20c , d=e=,"), None);
        }
        for (url, name, value, cause) in [
            ("grpc://localhost:4317", "none", "", "it reads http"),
            ("http://localhost:99999", "none", "", "it reads http"),
            ("http://:1", "none", "", "it reads http"),
            ("http://me:secret@localhost", "none", "", "no password"),
            ("http://localhost", "HEADERS", "secret", "NAME=VALUE"),
            ("http://localhost", "HEADERS", "a=secret%0d%0ab: c", "does not allow"),
            ("https://localhost", "CERTIFICATE", "/dev/null", "no root certificate"),
        ] {
            let error = error(url, name, value).unwrap();
            assert!(error.contains(cause) && !error.contains("secret"), "{url}: {error}");
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_has_a_limit() {
        let after = |text: &str| {
            retry_after(&[(header::RETRY_AFTER, text.parse::<HeaderValue>().unwrap())].into_iter().collect())
        };
        assert_eq!(after("7"), Some(Duration::from_secs(7)));
        assert_eq!(
            [after("18446744073709551615"), after("Fri, 31 Dec 9999 23:59:59 GMT")],
            [Some(LONGEST_RETRY_AFTER); 2]
        );
        assert_eq!([after("-1"), after("Sun, 06 Nov 1994 08:49:37 GMT")], [None; 2]);
    }

    #[test]
    fn a_request_holds_512_kib_of_whole_lines() {
        let batch = |first: usize| batch_length(format!("{}\n.\n.\n", "x".repeat(first - 1)).as_bytes());
        let most = 512 << 10;
        assert_eq!([2, most - 2, most - 1, most + 1].map(batch), [6, most, most - 1, most + 1]);
    }
}
