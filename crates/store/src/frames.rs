//! The framing of backups and journals: a first line that names the format, then messages, each with its length and a
//! hash that also covers all before it.

use std::io::{self, BufRead, Read, Write};

use aws_lc_rs::digest::{Context, SHA256};
use prost::Message;

use crate::{StoreError, backend::Result};

const MAX_FRAME_BYTES: u32 = 1 << 30;
const VERSION: u32 = 1;

type Hash = [u8; 32];

fn chained(previous: &Hash, payload: &[u8]) -> Hash {
    let (mut context, mut hash) = (Context::new(&SHA256), Hash::default());
    context.update(previous);
    context.update(payload);
    hash.copy_from_slice(context.finish().as_ref());
    hash
}

/// The end of a frame. Two files that share one are the same up to there.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Place {
    hash: Hash,
    /// From the start of the file.
    pub bytes: u64,
}

impl Place {
    fn after(first_line: &[u8]) -> Self {
        Self { hash: Hash::default(), bytes: first_line.len() as u64 }
    }
}

pub struct FrameWriter<W> {
    pub out: W,
    pub place: Place,
}

impl<W: Write> FrameWriter<W> {
    pub fn begin(mut out: W, what: &str) -> io::Result<Self> {
        let line = format!("bonafide-{what}-{VERSION}\n");
        out.write_all(line.as_bytes())?;
        Ok(Self { out, place: Place::after(line.as_bytes()) })
    }

    pub fn write(&mut self, message: &impl Message) -> io::Result<()> {
        let length = u32::try_from(message.encoded_len()).ok().filter(|length| *length <= MAX_FRAME_BYTES);
        let length = length.ok_or_else(|| io::Error::other("one change is over 1 GiB"))?;
        // The length goes twice, so that a damaged one is not taken for a file that ends early.
        let mut frame = [length.to_be_bytes(), (!length).to_be_bytes()].concat();
        message.encode(&mut frame)?;
        self.place.hash = chained(&self.place.hash, &frame);
        frame.extend(self.place.hash);
        self.place.bytes += frame.len() as u64;
        self.out.write_all(&frame)
    }
}

pub enum Next<M> {
    Message(M),
    End,
    /// The last frame is incomplete, as after a crash amid its write.
    Torn,
}

pub struct FrameReader<R> {
    input: R,
    pub place: Place,
    what: &'static str,
}

impl<R: BufRead> FrameReader<R> {
    pub fn begin(mut input: R, what: &'static str) -> Result<Self> {
        let mut line = Vec::new();
        input.by_ref().take(64).read_until(b'\n', &mut line)?;
        let (place, line) = (Place::after(&line), String::from_utf8_lossy(&line));
        match line.strip_prefix(&format!("bonafide-{what}-")).and_then(|rest| rest.trim_end().parse::<u32>().ok()) {
            Some(VERSION) => Ok(Self { input, place, what }),
            Some(_) => Err(StoreError::File(what, "it is from a newer release")),
            None => Err(StoreError::File(what, "it is some other kind of file")),
        }
    }

    pub fn damaged(&self) -> StoreError {
        StoreError::File(self.what, "it is damaged: a checksum does not match")
    }

    /// Memory grows with what the file holds, not with what a length claims.
    fn fill(&mut self, frame: &mut Vec<u8>, more: u32) -> io::Result<bool> {
        Ok(self.input.by_ref().take(more.into()).read_to_end(frame)? == more as usize)
    }

    pub fn next<M: Message + Default>(&mut self) -> Result<Next<M>> {
        let mut frame = Vec::new();
        if !self.fill(&mut frame, 8)? {
            return Ok(if frame.is_empty() { Next::End } else { Next::Torn });
        }
        let (&[length, inverse], _) = frame.as_chunks::<4>() else { return Err(self.damaged()) };
        let length = u32::from_be_bytes(length);
        if length != !u32::from_be_bytes(inverse) || length > MAX_FRAME_BYTES {
            // A crash can leave a file grown, but with zeros where the data should be.
            let mut rest = frame.into_iter().map(Ok).chain(self.input.by_ref().bytes());
            return if rest.all(|byte| matches!(byte, Ok(0))) { Ok(Next::Torn) } else { Err(self.damaged()) };
        }
        if !self.fill(&mut frame, length + 32)? {
            return Ok(Next::Torn);
        }
        let (covered, hash) = frame.split_at(frame.len() - 32);
        self.place = Place { hash: chained(&self.place.hash, covered), bytes: self.place.bytes + frame.len() as u64 };
        if hash != self.place.hash {
            let is_unwritten = hash == Hash::default() && self.input.fill_buf()?.is_empty();
            return if is_unwritten { Ok(Next::Torn) } else { Err(self.damaged()) };
        }
        M::decode(&covered[8..]).map(Next::Message).map_err(|_| self.damaged())
    }
}

/// A [`crate::Change`] as files hold it.
#[derive(Clone, PartialEq, Message)]
pub struct ChangeMessage {
    #[prost(uint32, tag = "1")]
    kind: u32,
    #[prost(string, tag = "2")]
    key: String,
    #[prost(bytes, optional, tag = "3")]
    value: Option<Vec<u8>>,
}

impl ChangeMessage {
    pub fn new(kind: u8, key: &str, value: Option<&[u8]>) -> Self {
        Self { kind: kind.into(), key: key.into(), value: value.map(Into::into) }
    }
}

impl TryFrom<ChangeMessage> for crate::Change {
    type Error = StoreError;

    fn try_from(ChangeMessage { kind, key, value }: ChangeMessage) -> Result<Self> {
        let kind = kind.try_into().or(Err(StoreError::Damaged("a record's kind is not valid")))?;
        Ok(Self { kind, key: key.into(), value })
    }
}
