//! What went wrong with a call, and whether the SDKs' standard mode would try it again.

use bonafide_web::excerpt;

const RETRIED_STATUSES: [u16; 5] = [429, 500, 502, 503, 504];
const RETRIED_CODES: [&str; 13] = [
    "Throttling",
    "ThrottlingException",
    "ThrottledException",
    "RequestThrottled",
    "RequestThrottledException",
    "TooManyRequestsException",
    "SlowDown",
    "RequestLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "RequestTimeout",
    "RequestTimeoutException",
];
/// The last is EC2's name for it.
const EXPIRED_CODES: [&str; 3] = ["ExpiredToken", "ExpiredTokenException", "RequestExpired"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("AWS answered {status} {code}: {message}")]
    Service { status: u16, code: String, message: String },
    /// No answer, or none was asked for.
    #[error("{0:#}")]
    Other(anyhow::Error),
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

impl Error {
    /// Reads the error document of either protocol.
    pub fn answered(status: u16, body: &[u8]) -> Self {
        let (text, json) = (String::from_utf8_lossy(body), serde_json::from_slice::<serde_json::Value>(body).ok());
        let member = |name: &str| json.as_ref()?[name].as_str();
        let element = |name: &str| Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
        // A JSON code may read NAMESPACE#CODE:URL.
        let code = member("__type").and_then(|name| name.split(':').next()?.rsplit('#').next()).or(element("Code"));
        let message = member("message").or(member("Message")).or(element("Message"));
        Self::Service { status, code: excerpt(code.unwrap_or_default()), message: excerpt(message.unwrap_or_default()) }
    }

    /// AWS's name for the error, such as `NoSuchEntity`.
    pub fn code(&self) -> Option<&str> {
        if let Self::Service { code, .. } = self { Some(code) } else { None }
    }

    pub(crate) fn needs_new_credentials(&self) -> bool {
        self.code().is_some_and(|code| EXPIRED_CODES.contains(&code))
    }

    pub(crate) fn may_pass(&self) -> bool {
        match self {
            Self::Service { status, code, .. } => RETRIED_STATUSES.contains(status) || RETRIED_CODES.contains(&&**code),
            Self::Other(error) => error.downcast_ref::<reqwest::Error>().is_some_and(|error| !error.is_builder()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_protocols_errors_are_read() {
        let json = Error::answered(400, br#"{"__type":"com.amazonaws.kms#ThrottlingException","message":"a\nb"}"#);
        assert_eq!((json.to_string().as_str(), json.may_pass()), ("AWS answered 400 ThrottlingException: a b", true));
        let xml = Error::answered(404, b"<Error><Code>NoSuchEntity</Code><Message>gone</Message></Error>");
        assert_eq!((xml.code(), xml.may_pass()), (Some("NoSuchEntity"), false));
        assert!(Error::answered(503, b"\xff<Code>").may_pass());
    }
}
