//! Commands to a TPM, through its device or an emulator's socket. Every call blocks.

use std::{
    fs::File,
    io::{Read, Write},
    ops::Range,
    os::{
        fd::OwnedFd,
        unix::{fs::FileTypeExt, net::UnixStream},
    },
    path::Path,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use tpm2_protocol::{TpmUnmarshal, TpmWriter, basic::TpmHandle, data::*, frame::*};

use super::{
    Credential,
    keys::{MAX_BYTES, decode, encode},
};

/// Where the manufacturer puts the RSA endorsement key's certificate.
const ENDORSEMENT_CERTIFICATE: TpmHandle = TpmHandle::new(0x01c0_0002);
/// Where it may put a nonce, from which that key is then derived.
const ENDORSEMENT_NONCE: TpmHandle = TpmHandle::new(0x01c0_0003);
/// Where it may put a template of its own for that key.
const ENDORSEMENT_TEMPLATE: TpmHandle = TpmHandle::new(0x01c0_0004);
/// Where it may put the CAs above that certificate. One that doesn't fit goes on in the next index.
const ENDORSEMENT_ISSUERS: Range<u32> = 0x01c0_0100..0x01c0_0108;
/// Where that key is often kept, which saves the seconds that it takes to derive.
const KEPT_ENDORSEMENT_KEY: TpmHandle = TpmHandle::new(0x8101_0001);
/// Every TPM reads this much at once.
const NV_CHUNK: u16 = 512;
const ATTEMPTS: usize = 20;
const SOCKET_TIMEOUT: Duration = Duration::from_secs(30);

fn handle(reserved: TpmRh) -> TpmHandle {
    reserved.value().into()
}

fn password(secret: &[u8]) -> anyhow::Result<TpmsAuthCommand> {
    let hmac = secret.try_into().ok().context("a TPM's password is at most 64 bytes")?;
    Ok(TpmsAuthCommand { session_handle: handle(TpmRh::Pw), hmac, ..Default::default() })
}

fn template(kind: TpmAlgId, attributes: TpmaObject, signing: Option<TpmtEccScheme>) -> TpmtPublic {
    let aes = TpmtSymDef {
        algorithm: TpmAlgId::Aes,
        key_bits: TpmuSymKeyBits::Aes(128.into()),
        mode: TpmuSymMode::Aes(TpmAlgId::Cfb),
    };
    let (parameters, unique) = if kind == TpmAlgId::Rsa {
        let scheme = TpmtRsaScheme { scheme: TpmAlgId::Null, details: TpmuAsymScheme::Null };
        let parameters = TpmsRsaParms { symmetric: aes, scheme, key_bits: 2048.into(), exponent: 0.into() };
        (TpmuPublicParms::Rsa(parameters), TpmuPublicId::Rsa(Default::default()))
    } else {
        let parameters = TpmsEccParms {
            symmetric: if signing.is_some() { no_cipher() } else { aes },
            scheme: signing.unwrap_or(TpmtEccScheme { scheme: TpmAlgId::Null, details: TpmuAsymScheme::Null }),
            curve_id: TpmEccCurve::NistP256,
            kdf: TpmtKdfScheme::default(),
        };
        (TpmuPublicParms::Ecc(parameters), TpmuPublicId::Ecc(Default::default()))
    };
    let resident = TpmaObject::FIXED_TPM | TpmaObject::FIXED_PARENT | TpmaObject::SENSITIVE_DATA_ORIGIN;
    TpmtPublic {
        object_type: kind,
        name_alg: TpmAlgId::Sha256,
        object_attributes: attributes | resident | TpmaObject::RESTRICTED,
        auth_policy: Default::default(),
        parameters,
        unique,
    }
}

fn no_cipher() -> TpmtSymDef {
    TpmtSymDef { algorithm: TpmAlgId::Null, ..Default::default() }
}

/// Template L-1 of the TCG's EK Credential Profile. Its policy asks for the endorsement hierarchy's password.
pub fn endorsement_template() -> anyhow::Result<TpmtPublic> {
    let asked = [&[0; 32][..], &TpmCc::PolicySecret.value().to_be_bytes(), &TpmRh::Endorsement.value().to_be_bytes()];
    let policy = bonafide_core::sha256(&bonafide_core::sha256(&asked.concat()));
    Ok(TpmtPublic {
        auth_policy: policy[..].try_into()?,
        unique: TpmuPublicId::Rsa([0; 256][..].try_into()?),
        ..template(TpmAlgId::Rsa, TpmaObject::ADMIN_WITH_POLICY | TpmaObject::DECRYPT, None)
    })
}

pub struct Loaded {
    handle: TpmHandle,
    pub area: Vec<u8>,
}

pub struct Device {
    file: File,
    /// Without the kernel's resource manager, nobody else would flush these.
    held: Vec<TpmHandle>,
    pub endorsement_password: Vec<u8>,
}

impl Device {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let open = || {
            let kind = path.metadata()?.file_type();
            if kind.is_socket() {
                let socket = UnixStream::connect(path)?;
                socket.set_read_timeout(Some(SOCKET_TIMEOUT))?;
                return Ok(File::from(OwnedFd::from(socket)));
            }
            ensure!(kind.is_char_device(), "it is neither a device nor a socket");
            Ok(File::options().read(true).write(true).open(path)?)
        };
        let file = open().with_context(|| format!("can't open the TPM at {}", path.display()))?;
        Ok(Self { file, held: Vec::new(), endorsement_password: Vec::new() })
    }

    fn exchange(&mut self, command: &[u8]) -> anyhow::Result<Vec<u8>> {
        self.file.write_all(command)?;
        // A device gives its whole answer to one read, and a socket may not.
        let (mut answer, mut length) = (vec![0; MAX_BYTES], 0);
        while TpmResponse::cast(&answer[..length]).is_err() {
            let read = self.file.read(&mut answer[length..])?;
            ensure!(read > 0, "the TPM's answer is cut short or malformed");
            length += read;
        }
        answer.truncate(length);
        Ok(answer)
    }

    fn call<R: TpmUnmarshalBody>(
        &mut self,
        command: &impl TpmFrame,
        sessions: &[TpmsAuthCommand],
    ) -> anyhow::Result<R> {
        let mut buffer = [0; MAX_BYTES];
        let mut writer = TpmWriter::new(&mut buffer);
        let tag = if sessions.is_empty() { TpmSt::NoSessions } else { TpmSt::Sessions };
        tpm_marshal_command(command, tag, sessions, &mut writer)?;
        for _ in 0..ATTEMPTS {
            let answer = self.exchange(writer.as_bytes())?;
            let response = TpmResponse::cast(&answer)?;
            let code = response.rc()?;
            match code.base() {
                TpmRcBase::Success => return Ok(response.unmarshal()?),
                TpmRcBase::Retry | TpmRcBase::Yielded | TpmRcBase::Testing => {
                    std::thread::sleep(Duration::from_millis(50));
                }
                _ => bail!("the TPM answered {} with {code}", command.cc()),
            }
        }
        bail!("the TPM stays too busy for {}", command.cc())
    }

    fn flush(&mut self, flush_handle: TpmHandle) {
        self.held.retain(|held| *held != flush_handle);
        // It fails for a session that has ended by itself.
        let _ = self.call::<TpmFlushContextResponse>(&TpmFlushContextCommand { handles: [], flush_handle }, &[]);
    }

    fn primary(&mut self, hierarchy: TpmRh, secret: &[u8], inner: TpmtPublic) -> anyhow::Result<Loaded> {
        let command = TpmCreatePrimaryCommand {
            handles: [handle(hierarchy)],
            in_sensitive: Default::default(),
            in_public: Tpm2bPublic { inner },
            outside_info: Default::default(),
            creation_pcr: Default::default(),
        };
        let made: TpmCreatePrimaryResponse = self.call(&command, &[password(secret)?])?;
        self.held.push(made.handles[0]);
        Ok(Loaded { handle: made.handles[0], area: encode(&made.out_public.inner)? })
    }

    fn stored(&mut self, index: TpmHandle) -> anyhow::Result<Vec<u8>> {
        let about: TpmNvReadPublicResponse = self.call(&TpmNvReadPublicCommand { handles: [index] }, &[])?;
        let (length, mut bytes) = (about.nv_public.inner.data_size.value(), Vec::new());
        for offset in (0..length).step_by(NV_CHUNK.into()) {
            let (size, offset) = (NV_CHUNK.min(length - offset).into(), offset.into());
            let command = TpmNvReadCommand { handles: [index; 2], size, offset };
            bytes.extend_from_slice(&self.call::<TpmNvReadResponse>(&command, &[password(&[])?])?.data);
        }
        Ok(bytes)
    }

    /// It may have padding after it.
    pub fn endorsement_certificate(&mut self) -> anyhow::Result<Vec<u8>> {
        self.stored(ENDORSEMENT_CERTIFICATE).context("the TPM holds no certificate for an RSA endorsement key")
    }

    /// Certificates in DER, one after another. Most TPMs hold none.
    pub fn endorsement_issuers(&mut self) -> Vec<u8> {
        ENDORSEMENT_ISSUERS.map_while(|index| self.stored(TpmHandle::new(index)).ok()).flatten().collect()
    }

    pub fn endorsement_key(&mut self) -> anyhow::Result<Loaded> {
        let (template, standard) = (self.manufacturers_template()?, endorsement_template()?);
        let kept = self.call::<TpmReadPublicResponse>(&TpmReadPublicCommand { handles: [KEPT_ENDORSEMENT_KEY] }, &[]);
        match kept.map(|kept| kept.out_public.inner) {
            // A key doesn't show its nonce, and tools keep the standard key there whatever the manufacturer certified.
            Ok(kept)
                if template == standard
                    && TpmtPublic { unique: standard.unique.clone(), ..kept.clone() } == standard =>
            {
                Ok(Loaded { handle: KEPT_ENDORSEMENT_KEY, area: encode(&kept)? })
            }
            _ => self.primary(TpmRh::Endorsement, &self.endorsement_password.clone(), template),
        }
    }

    /// The standard one, unless the TPM holds another or a nonce.
    fn manufacturers_template(&mut self) -> anyhow::Result<TpmtPublic> {
        let mut template = match self.stored(ENDORSEMENT_TEMPLATE) {
            Ok(stored) => TpmtPublic::unmarshal(&stored).context("the TPM's endorsement template is malformed")?.0,
            Err(_) => endorsement_template()?,
        };
        if let Ok(mut nonce) = self.stored(ENDORSEMENT_NONCE) {
            nonce.resize(256, 0);
            template.unique = TpmuPublicId::Rsa(nonce[..].try_into()?);
        }
        Ok(template)
    }

    pub fn attestation_key(&mut self) -> anyhow::Result<Loaded> {
        let details = TpmuAsymScheme::Hash(TpmsSchemeHash { hash_alg: TpmAlgId::Sha256 });
        let signing = TpmtEccScheme { scheme: TpmAlgId::Ecdsa, details };
        let attributes = TpmaObject::USER_WITH_AUTH | TpmaObject::NO_DA | TpmaObject::SIGN_ENCRYPT;
        let template = template(TpmAlgId::Ecc, attributes, Some(signing));
        self.primary(TpmRh::Endorsement, &self.endorsement_password.clone(), template)
    }

    /// Loads a key that was made, as SPIRE expects, under the owner's storage key of its own kind (template H-1 or H-2).
    pub fn load(&mut self, inner: TpmtPublic, private: &[u8], owner_password: &[u8]) -> anyhow::Result<Loaded> {
        let attributes = TpmaObject::USER_WITH_AUTH | TpmaObject::NO_DA | TpmaObject::DECRYPT;
        let parent = self.primary(TpmRh::Owner, owner_password, template(inner.object_type, attributes, None))?.handle;
        let area = encode(&inner)?;
        let command =
            TpmLoadCommand { handles: [parent], in_private: private.try_into()?, in_public: Tpm2bPublic { inner } };
        let [handle] = self.call::<TpmLoadResponse>(&command, &[password(&[])?])?.handles;
        self.held.push(handle);
        self.flush(parent);
        Ok(Loaded { handle, area })
    }

    /// The TPM's statement that it holds `key`, and the signature of `signer` on it.
    pub fn certify(&mut self, key: &Loaded, secret: &[u8], signer: &Loaded) -> anyhow::Result<(Vec<u8>, Vec<u8>)> {
        let command = TpmCertifyCommand {
            handles: [key.handle, signer.handle],
            qualifying_data: Default::default(),
            in_scheme: Default::default(),
        };
        let made: TpmCertifyResponse = self.call(&command, &[password(secret)?, password(&[])?])?;
        Ok((encode(&made.certify_info.inner)?, encode(&made.signature)?))
    }

    pub fn sign(&mut self, key: &Loaded, secret: &[u8], message: &[u8]) -> anyhow::Result<TpmtSignature> {
        let hash = TpmHashCommand {
            handles: [],
            data: message.try_into()?,
            hash_alg: TpmAlgId::Sha256,
            hierarchy: TpmRh::Owner,
        };
        let TpmHashResponse { out_hash, validation, .. } = self.call(&hash, &[])?;
        let sign =
            TpmSignCommand { handles: [key.handle], digest: out_hash, in_scheme: Default::default(), validation };
        Ok(self.call::<TpmSignResponse>(&sign, &[password(secret)?])?.signature)
    }

    /// Leave to use the endorsement key: by its empty password where its template allows that, or by the standard policy.
    fn authorize(&mut self, endorsement: &Loaded) -> anyhow::Result<TpmsAuthCommand> {
        let area = decode::<TpmtPublic>(&endorsement.area).context("the endorsement key is malformed")?;
        if area.object_attributes.contains(TpmaObject::USER_WITH_AUTH) {
            return password(&[]);
        }
        let start = TpmStartAuthSessionCommand {
            handles: [handle(TpmRh::Null); 2],
            nonce_caller: [0; 16][..].try_into()?,
            encrypted_salt: Default::default(),
            session_type: TpmSe::Policy,
            symmetric: no_cipher(),
            auth_hash: TpmAlgId::Sha256,
        };
        let [session] = self.call::<TpmStartAuthSessionResponse>(&start, &[])?.handles;
        self.held.push(session);
        let policy = TpmPolicySecretCommand {
            handles: [handle(TpmRh::Endorsement), session],
            nonce_tpm: Default::default(),
            cp_hash_a: Default::default(),
            policy_ref: Default::default(),
            expiration: 0.into(),
        };
        self.call::<TpmPolicySecretResponse>(&policy, &[password(&self.endorsement_password)?])?;
        Ok(TpmsAuthCommand { session_handle: session, ..Default::default() })
    }

    pub fn activate(&mut self, key: &Loaded, endorsement: &Loaded, credential: &Credential) -> anyhow::Result<Vec<u8>> {
        let activate = TpmActivateCredentialCommand {
            handles: [key.handle, endorsement.handle],
            credential_blob: credential.credential.0[..].try_into()?,
            secret: credential.secret.0[..].try_into()?,
        };
        let sessions = [password(&[])?, self.authorize(endorsement)?];
        Ok(self.call::<TpmActivateCredentialResponse>(&activate, &sessions)?.cert_info.to_vec())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        while let Some(handle) = self.held.pop() {
            self.flush(handle);
        }
    }
}
