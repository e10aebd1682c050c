//! As much of OTLP's messages as logs need, and a decision's line as one of them.

use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;
use serde_json::{Map, Value};

const INFO: (i32, &str) = (9, "INFO");
const WARN: (i32, &str) = (13, "WARN");
const ERROR: (i32, &str) = (17, "ERROR");

#[derive(Message)]
struct ExportRequest {
    #[prost(message, repeated, tag = "1")]
    resource_logs: Vec<ResourceLogs>,
}

#[derive(Message)]
struct ResourceLogs {
    #[prost(message, required, tag = "1")]
    resource: Attributes,
    #[prost(message, repeated, tag = "2")]
    scope_logs: Vec<ScopeLogs>,
}

#[derive(Message)]
struct ScopeLogs {
    #[prost(message, required, tag = "1")]
    scope: Scope,
    #[prost(message, repeated, tag = "2")]
    log_records: Vec<LogRecord>,
}

#[derive(Message)]
struct Scope {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    version: String,
}

#[derive(Message)]
pub struct LogRecord {
    #[prost(fixed64, tag = "1")]
    time_unix_nano: u64,
    #[prost(int32, tag = "2")]
    severity_number: i32,
    #[prost(string, tag = "3")]
    severity_text: String,
    #[prost(message, optional, tag = "5")]
    body: Option<AnyValue>,
    #[prost(message, repeated, tag = "6")]
    attributes: Vec<KeyValue>,
    #[prost(fixed64, tag = "11")]
    observed_time_unix_nano: u64,
    #[prost(string, tag = "12")]
    event_name: String,
}

/// Both a `Resource` and a `KeyValueList`.
#[derive(Clone, Message)]
pub struct Attributes {
    #[prost(message, repeated, tag = "1")]
    values: Vec<KeyValue>,
}

#[derive(Clone, Message)]
struct KeyValue {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: AnyValue,
}

/// Just one is set.
#[derive(Clone, Message)]
struct AnyValue {
    #[prost(string, optional, tag = "1")]
    text: Option<String>,
    #[prost(bool, optional, tag = "2")]
    truth: Option<bool>,
    #[prost(int64, optional, tag = "3")]
    number: Option<i64>,
    #[prost(message, optional, tag = "6")]
    fields: Option<Attributes>,
}

#[derive(Message)]
pub struct ExportResponse {
    #[prost(message, optional, tag = "1")]
    pub partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
pub struct PartialSuccess {
    #[prost(int64, tag = "1")]
    pub rejected_log_records: i64,
    #[prost(string, tag = "2")]
    pub error_message: String,
}

/// The body of a failure.
#[derive(Message)]
pub struct Status {
    #[prost(string, tag = "2")]
    pub message: String,
}

impl AnyValue {
    fn of(value: Value) -> Option<Self> {
        let none = Self::default();
        Some(match value {
            Value::Null => return None,
            Value::String(text) => Self { text: Some(text), ..none },
            Value::Bool(truth) => Self { truth: Some(truth), ..none },
            Value::Number(number) if number.is_i64() => Self { number: number.as_i64(), ..none },
            Value::Object(fields) => Self { fields: Some(Attributes::of(fields)), ..none },
            other => Self { text: Some(other.to_string()), ..none },
        })
    }
}

impl Attributes {
    pub fn of(fields: Map<String, Value>) -> Self {
        let pair = |(key, value): (String, Value)| Some(KeyValue { key, value: AnyValue::of(value)? });
        Self { values: fields.into_iter().filter_map(pair).collect() }
    }
}

impl LogRecord {
    fn new(event: &str, time: SystemTime, severity: (i32, &str), body: Value, fields: Map<String, Value>) -> Self {
        let nanos = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().try_into().unwrap_or(u64::MAX);
        Self {
            time_unix_nano: nanos,
            observed_time_unix_nano: nanos,
            severity_number: severity.0,
            severity_text: severity.1.into(),
            body: AnyValue::of(body),
            attributes: Attributes::of(fields).values,
            event_name: event.into(),
        }
    }

    /// The line's `detail` is the body, and its other fields are attributes.
    pub fn of_decision(line: &[u8]) -> Self {
        let mut fields: Map<String, Value> = serde_json::from_slice(line).unwrap_or_default();
        let time = fields.remove("time").and_then(|time| humantime::parse_rfc3339(time.as_str()?).ok());
        let severity = if fields.get("outcome").is_some_and(|outcome| outcome == "allow") { INFO } else { WARN };
        let body = fields.remove("detail").unwrap_or_default();
        Self::new("bonafide.decision", time.unwrap_or(UNIX_EPOCH), severity, body, fields)
    }

    pub fn of_loss(records: u64) -> Self {
        let fields = [("records".to_owned(), Value::from(records))].into_iter().collect();
        let body = "the collector refused decision records, which are lost".into();
        Self::new("bonafide.decisions_lost", SystemTime::now(), ERROR, body, fields)
    }
}

pub fn request(resource: &Attributes, log_records: Vec<LogRecord>) -> Vec<u8> {
    let scope = Scope { name: "bonafide".into(), version: env!("CARGO_PKG_VERSION").into() };
    let logs = ResourceLogs { resource: resource.clone(), scope_logs: vec![ScopeLogs { scope, log_records }] };
    ExportRequest { resource_logs: vec![logs] }.encode_to_vec()
}
