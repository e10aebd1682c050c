//! Signing keys that are made in the token and never leave it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest::{SHA256, SHA384, digest};
use bonafide_ca::{Form, KeyType, SignError, SigningKey};
use bonafide_core::{PublicKey, jws, key::Jwk};
use cryptoki::{
    mechanism::Mechanism,
    object::{Attribute, AttributeType, ObjectClass, ObjectHandle},
    session::Session,
};
use parking_lot::Mutex;
use yasna::models::ObjectIdentifier;

use super::{Token, link::Device};

const SIGN_TIMEOUT: Duration = Duration::from_secs(2);
/// A key whose probe has not come back for this long counts as failing.
const SILENCE: Duration = Duration::from_secs(5);
const PROBE: &[u8] = b"Bonafide checks that this key signs";

pub struct TokenKey {
    token: Arc<Token>,
    object: Arc<Object>,
    /// When it last signed a probe, or why it didn't.
    probed: Mutex<Result<Instant, String>>,
}

struct Object {
    id: Vec<u8>,
    public: PublicKey,
    /// With the generation of the link that it was found on.
    handle: Mutex<Option<(u64, ObjectHandle)>>,
}

impl Object {
    /// In the JWS form.
    fn sign(&self, device: &Device, session: &Session, message: &[u8]) -> anyhow::Result<Vec<u8>> {
        let known = self.handle.lock().filter(|(generation, _)| *generation == device.generation());
        let handle = match known {
            Some((_, handle)) => handle,
            None => {
                let template = [Attribute::Class(ObjectClass::PRIVATE_KEY), Attribute::Id(self.id.clone())];
                let found = session.find_objects(&template)?.first().copied();
                found.with_context(|| format!("the token has no private key with the ID {}", hex::encode(&self.id)))?
            }
        };
        *self.handle.lock() = Some((device.generation(), handle));
        // Many modules have ECDSA only without hashing.
        Ok(match self.public.algorithm() {
            "ES256" => session.sign(&Mechanism::Ecdsa, handle, digest(&SHA256, message).as_ref()),
            "ES384" => session.sign(&Mechanism::Ecdsa, handle, digest(&SHA384, message).as_ref()),
            _ => session.sign(&Mechanism::Sha256RsaPkcs, handle, message),
        }?)
    }

    fn prove(&self, device: &Device, session: &Session) -> anyhow::Result<()> {
        let signature = self.sign(device, session, PROBE)?;
        ensure!(self.public.verifies(self.public.algorithm(), PROBE, &signature), "the token's signature is not valid");
        Ok(())
    }
}

fn curve(key_type: KeyType) -> Option<(&'static str, &'static [u64], usize)> {
    match key_type {
        KeyType::P256 => Some(("P-256", &[1, 2, 840, 10045, 3, 1, 7], 32)),
        KeyType::P384 => Some(("P-384", &[1, 3, 132, 0, 34], 48)),
        KeyType::Rsa2048 => None,
    }
}

fn public_key(session: &Session, handle: ObjectHandle, key_type: KeyType) -> anyhow::Result<PublicKey> {
    let curve = curve(key_type);
    let wanted: &[_] = if curve.is_some() {
        &[AttributeType::EcPoint]
    } else {
        &[AttributeType::Modulus, AttributeType::PublicExponent]
    };
    let jwk = match (curve, &session.get_attributes(handle, wanted)?[..]) {
        // The point is inside an OCTET STRING, or from some modules bare. Its coordinates come last either way.
        (Some((name, _, size)), [Attribute::EcPoint(point)]) if point.len() > 2 * size => {
            let (x, y) = point[point.len() - 2 * size..].split_at(size);
            Jwk { kty: "EC".into(), crv: name.into(), x: jws::encode(x), y: jws::encode(y), ..Jwk::default() }
        }
        (None, [Attribute::Modulus(n), Attribute::PublicExponent(e)]) => {
            let digits = |number: &[u8]| jws::encode(&number[number.iter().take_while(|byte| **byte == 0).count()..]);
            Jwk { kty: "RSA".into(), n: digits(n), e: digits(e), ..Jwk::default() }
        }
        _ => bail!("the token does not show the new public key"),
    };
    Ok(PublicKey::from_jwk(&jwk)?)
}

impl Token {
    /// Makes a key that can only sign. Returns its `CKA_ID`, and its public key.
    pub fn generate(&self, key_type: KeyType, label: String) -> anyhow::Result<(Vec<u8>, PublicKey)> {
        self.call_anew(move |session| {
            let id = bonafide_runtime::random::<16>()?.to_vec();
            let named = [Attribute::Token(true), Attribute::Id(id.clone()), Attribute::Label(label.clone().into())];
            let (mechanism, shape) = match curve(key_type) {
                Some((_, oid, _)) => {
                    let oid = yasna::construct_der(|writer| writer.write_oid(&ObjectIdentifier::from_slice(oid)));
                    (Mechanism::EccKeyPairGen, vec![Attribute::EcParams(oid)])
                }
                None => (
                    Mechanism::RsaPkcsKeyPairGen,
                    vec![Attribute::ModulusBits(2048.into()), Attribute::PublicExponent(vec![1, 0, 1])],
                ),
            };
            let granted = [Attribute::Private, Attribute::Sensitive, Attribute::Sign].map(|flag| flag(true));
            let denied = [Attribute::Extractable, Attribute::Decrypt, Attribute::Unwrap].map(|flag| flag(false));
            // Each token has its own default for a use that is not named.
            let uses = [Attribute::Verify(true), Attribute::Encrypt(false), Attribute::Wrap(false)];
            let public = [&named[..], &shape, &uses].concat();
            let (handle, _) =
                session.generate_key_pair(&mechanism, &public, &[&named[..], &granted, &denied].concat())?;
            Ok((id, public_key(session, handle, key_type)?))
        })
    }

    /// Fails unless the key signs now. From then on it is probed, for as long as it is held.
    pub fn open(self: &Arc<Self>, id: Vec<u8>, public: PublicKey) -> anyhow::Result<Arc<TokenKey>> {
        let object = Arc::new(Object { id, public, handle: Mutex::default() });
        let (proved, device) = (object.clone(), self.device.clone());
        self.call_anew(move |session| proved.prove(&device, session))?;
        let key = Arc::new(TokenKey { token: self.clone(), object, probed: Mutex::new(Ok(Instant::now())) });
        self.keys.lock().push(Arc::downgrade(&key));
        Ok(key)
    }

    /// It is no error if the key is gone already.
    pub fn destroy(&self, id: Vec<u8>) -> anyhow::Result<()> {
        self.keys.lock().retain(|key| key.upgrade().is_some_and(|key| key.object.id != id));
        self.call_anew(move |session| {
            let halves = session.find_objects(&[Attribute::Id(id.clone())])?;
            Ok(halves.into_iter().try_for_each(|half| session.destroy_object(half))?)
        })
    }
}

impl TokenKey {
    pub(super) fn probe(&self) {
        let device = &self.token.device;
        let prove = || device.with_session(|session| self.object.prove(device, session));
        // The second try is on a new link.
        let outcome = prove().or_else(|_| prove()).map(|()| Instant::now());
        *self.probed.lock() = outcome.map_err(|error| format!("a key in the PKCS#11 token does not sign: {error:#}"));
    }

    pub(super) fn health(&self) -> Result<(), String> {
        let silent = self.probed.lock().clone()?.elapsed() > SILENCE;
        if silent { Err("the PKCS#11 token does not answer".into()) } else { Ok(()) }
    }
}

impl SigningKey for TokenKey {
    fn public_key(&self) -> &PublicKey {
        &self.object.public
    }

    fn sign(&self, message: &[u8], form: Form) -> Result<Vec<u8>, SignError> {
        // Nobody waits for a token that is known to be away, the log's writer least of all.
        self.health().or(Err(SignError::Device))?;
        let (object, device, message) = (self.object.clone(), self.token.device.clone(), message.to_vec());
        let signature = self.token.call(SIGN_TIMEOUT, move |session| object.sign(&device, session, &message));
        let signature = signature.map_err(|error| {
            tracing::warn!(error = format!("{error:#}"), "the PKCS#11 token gave no signature");
            SignError::Device
        })?;
        if form == Form::Jws || self.object.public.algorithm() == "RS256" {
            return Ok(signature);
        }
        let (r, s) = signature.split_at(signature.len() / 2);
        Ok(yasna::construct_der(|writer| {
            writer.write_sequence(|pair| [r, s].into_iter().for_each(|half| pair.next().write_bigint_bytes(half, true)))
        }))
    }
}
