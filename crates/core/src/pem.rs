//! PEM files, as people save them: with text around the blocks, CRLF or a byte-order mark.

use rustls_pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
/// In PKCS#8, and in OpenSSL's older form.
const ENCRYPTED: [&str; 2] = ["-----BEGIN ENCRYPTED PRIVATE KEY", "Proc-Type: 4,ENCRYPTED"];

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PemError {
    #[error("it holds no PEM block that begins with BEGIN CERTIFICATE")]
    NoCertificate,
    #[error("it holds no unencrypted PEM private key (PKCS#8, PKCS#1 or SEC1)")]
    NoKey,
    #[error("its private key is encrypted; `openssl pkey -in FILE -out NEW-FILE` writes it without a passphrase")]
    Encrypted,
    #[error("a PEM block in it is damaged")]
    Damaged,
    #[error("it is not PEM text, but DER, PKCS#12, UTF-16 or the like; convert it to PEM in UTF-8")]
    NotText,
}

/// Drops the byte-order mark that some editors put first.
pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Undoes what pasting and `cat` do to blocks, which would hide some of them from a parser: indentation, a byte-order
/// mark before a later one, and no newline between two. A block that is commented out stays so.
pub fn tidy(text: &[u8]) -> Result<String, PemError> {
    let text = String::from_utf8_lossy(text);
    let (mut tidy, mut is_open) = (String::with_capacity(text.len() + 64), false);
    let mut lines = text.split(['\r', '\n', '\u{feff}']).map(str::trim).filter(|line| !line.is_empty());
    let mut glued = None;
    while let Some(mut line) = glued.take().or_else(|| lines.next()) {
        let is_end = line.starts_with(END);
        if is_end && let Some(next) = line.find(BEGIN) {
            (line, glued) = (&line[..next], Some(&line[next..]));
        }
        if line.starts_with(BEGIN) && std::mem::replace(&mut is_open, true) {
            return Err(PemError::Damaged);
        }
        if is_open {
            tidy.extend([line, "\n"]);
        }
        is_open &= !is_end;
    }
    if is_open {
        return Err(PemError::Damaged);
    }
    if tidy.is_empty() && text.contains('\0') { Err(PemError::NotText) } else { Ok(tidy) }
}

/// At least one certificate.
pub fn certificates(text: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let text = tidy(text)?;
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>().or(Err(PemError::Damaged))?;
    if found.is_empty() { Err(PemError::NoCertificate) } else { Ok(found) }
}

pub fn private_key(text: &[u8]) -> Result<PrivateKeyDer<'static>, PemError> {
    let text = tidy(text)?;
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        _ if ENCRYPTED.iter().any(|sign| text.contains(sign)) => PemError::Encrypted,
        rustls_pki_types::pem::Error::NoItemsFound => PemError::NoKey,
        _ => PemError::Damaged,
    })
}

/// One block for each item, under a label such as `CERTIFICATE`, `PRIVATE KEY` or `X509 CRL`.
pub fn encode(label: &str, items: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    items.into_iter().map(|der| pem::encode_config(&pem::Pem::new(label, der.as_ref()), unix)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = encode("CERTIFICATE", [[1; 100], [2; 100]]);
        let expected = certificates(clean.as_bytes()).unwrap();
        assert_eq!(expected.len(), 2);
        for saved in [
            format!("\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            format!("subject=CN = a\n\n{clean}\nthe end"),
            clean.trim_end().to_owned(),
            clean.replace('\n', " \t\n\n    "),
            clean.replace(BEGIN, "\u{feff}-----BEGIN "),
            clean.replace("\n-----BEGIN ", BEGIN),
            format!("{clean}# {}", encode("CERTIFICATE", [[3; 100]])),
        ] {
            assert_eq!(certificates(saved.as_bytes()).as_ref(), Ok(&expected));
        }
        assert_eq!(certificates(b"nothing"), Err(PemError::NoCertificate));
        assert_eq!(certificates(&clean.as_bytes()[..60]), Err(PemError::Damaged));
        assert_eq!(certificates(format!("{}\n{clean}", &clean[..60]).as_bytes()), Err(PemError::Damaged));
        assert_eq!(certificates(b"\x30\x82\x01\x00"), Err(PemError::NotText));
    }
}
