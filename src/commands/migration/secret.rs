//! Reading a static secret, and hashing it. No message here repeats it.

use std::{collections::BTreeMap, num::NonZeroU32, path::Path};

use anyhow::{Context, anyhow, ensure};
use bonafide_core::{
    migration::{Form, MAX_SECRET_BYTES},
    verify::SecretHash,
};
use bonafide_proto::{convert::migration::REMNANT_BYTES, v1::MigrationStatus};
use bonafide_runtime::{config::Usage, files, random};

/// What OWASP asks of PBKDF2-HMAC-SHA-256 for passwords.
pub const ROUNDS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();
const LONG_SECRET_BYTES: usize = 32;

/// The secret as a receiver will read it from a request.
fn secret_in<'a>(contents: &'a [u8], form: &Form) -> anyhow::Result<&'a [u8]> {
    let secret = contents.trim_ascii();
    ensure!((1..=MAX_SECRET_BYTES).contains(&secret.len()), "the secret is 1 to {MAX_SECRET_BYTES} bytes long");
    ensure!(!secret.iter().any(u8::is_ascii_control), "the secret's file holds one line, with no control characters");
    let has_scheme = form.read(secret).is_some() && !matches!(form, Form::Header(_));
    ensure!(!has_scheme, "the secret's file holds the secret alone, without Bearer or Basic before it");
    if let Form::Header(name) = form {
        let lower = secret.to_ascii_lowercase();
        let has_name = lower.starts_with(format!("{name}:").as_bytes());
        ensure!(!has_name, "the secret's file holds the header's value alone, without its name before it");
        // Receivers would take it for a bad SVID.
        let is_token = name == "authorization" && lower.starts_with(b"bearer");
        ensure!(!is_token, "a bearer token needs --form bearer, and a file with the token alone");
    }
    ensure!(*form != Form::Basic || secret.contains(&b':'), "a basic credential reads USER:PASSWORD");
    let header = [b"Bearer ", secret].concat();
    ensure!(!bonafide_policy::headers::has_svid([&header[..]].into_iter()), "that is a JWT-SVID, not a static secret");
    Ok(secret)
}

/// The secret, and its hash.
pub fn read(path: &Path, form: &Form, rounds: NonZeroU32) -> anyhow::Result<(Vec<u8>, SecretHash)> {
    let contents = if path.as_os_str() == "-" { files::read_stdin() } else { files::read(path) };
    // The argument may be the secret itself, given by mistake.
    let contents = contents.map_err(|error| match error.downcast_ref::<std::io::Error>() {
        Some(cause) => anyhow!("can't read the file that --secret-file names: {cause}"),
        None => error,
    })?;
    let secret = secret_in(&contents, form)?;
    ensure!(
        rounds >= ROUNDS || (secret.len() >= LONG_SECRET_BYTES && *form != Form::Basic),
        Usage(format!("a password, or a secret of under {LONG_SECRET_BYTES} bytes, needs at least {ROUNDS} rounds"))
    );
    Ok((secret.to_vec(), SecretHash::of(secret, random()?, rounds)))
}

/// What would remain of `secret` in each of `others`, by which the server knows one that it has had before.
pub fn remnants(secret: &[u8], others: Vec<MigrationStatus>) -> anyhow::Result<BTreeMap<String, Vec<u8>>> {
    let mut remnants = BTreeMap::new();
    for other in others {
        let name = other.migration.context("the server sent no migration")?.name;
        let (Ok(salt), Some(rounds)) = (<[u8; 16]>::try_from(other.salt), NonZeroU32::new(other.rounds)) else {
            continue;
        };
        // A short secret never had a quick hash, and gets none now.
        let could_be = rounds >= ROUNDS || secret.len() >= LONG_SECRET_BYTES;
        let remnant = could_be.then(|| SecretHash::of(secret, salt, rounds).digest[..REMNANT_BYTES].to_vec());
        remnants.insert(name, remnant.unwrap_or_default());
    }
    Ok(remnants)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_save_it_gives_the_secret_or_names_the_mistake() {
        let read = |text: &'static str, form| secret_in(text.as_bytes(), &form).map_err(|error| error.to_string());
        assert_eq!(read("\r\nhunter2 \r\n\n", Form::Bearer), Ok(&b"hunter2"[..]));
        for (text, form, message) in [
            (" \n", Form::Bearer, "1 to 4096 bytes"),
            ("hunter2\nhunter2", Form::Bearer, "one line"),
            ("Bearer hunter2", Form::Bearer, "the secret alone"),
            ("X-Key: hunter2", Form::Header("x-key".into()), "value alone"),
            ("Bearer hunter2", Form::Header("authorization".into()), "--form bearer"),
            ("hunter2", Form::Basic, "USER:PASSWORD"),
        ] {
            let error = read(text, form).unwrap_err();
            assert!(error.contains(message) && !error.contains("hunter2"), "{error}");
        }
    }
}
