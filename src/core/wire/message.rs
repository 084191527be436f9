//! Frames: OP_MSG, OP_COMPRESSED, and OP_QUERY with OP_REPLY for the legacy handshake.

use std::{fmt, io};

use bytes::{Buf, Bytes};
use smallvec::SmallVec;

use super::raw::{cstring, length};
use super::{Compressor, Doc, DocBuf, MESSAGE_BYTES_MAX};

const HEADER_BYTES: usize = 16;
const OP_REPLY: i32 = 1;
const OP_QUERY: i32 = 2004;
const OP_COMPRESSED: i32 = 2012;
const OP_MSG: i32 = 2013;

const CHECKSUM_PRESENT: u32 = 1;
const MORE_TO_COME: u32 = 1 << 1;
const EXHAUST_ALLOWED: u32 = 1 << 16;
/// A receiver must understand each of these bits that is set.
const REQUIRED_FLAGS: u32 = 0xFFFF;

const TRUNCATED: &str = "the message ends in the middle of a section";

/// A command or a reply.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub body: DocBuf,
    pub sequences: Vec<Sequence>,
}

/// An array field that travels beside the body, as documents back to back.
#[derive(Clone)]
pub struct Sequence {
    pub name: Bytes,
    pub bytes: Bytes,
}

/// How a message travels.
#[derive(Clone, Copy, Debug, Default)]
pub struct Header {
    pub id: i32,
    pub response_to: i32,
    pub is_legacy: bool,
    pub compressor: Option<Compressor>,
    pub more_to_come: bool,
    pub exhaust_allowed: bool,
}

pub struct Frame {
    pub header: Header,
    pub message: Message,
}

/// What the start of a frame says, before the rest is read.
pub struct Preview {
    pub header: Header,
    /// How many bytes decompressing the frame will allocate.
    pub unpacked_bytes: usize,
}

/// A frame to write, in parts that are not copied together.
pub struct Outgoing<'a> {
    head: [u8; 36],
    head_size: usize,
    /// The body is owned, so that compressing frees the plain bytes while a slow client reads.
    body: Bytes,
    sequences: &'a [Sequence],
    /// The kind and the size that start each sequence.
    sections: SmallVec<[[u8; 5]; 2]>,
    size: usize,
}

/// The length that a frame declares, once four bytes are in.
pub fn frame_length(start: &[u8]) -> Result<Option<usize>, &'static str> {
    match length(start) {
        _ if start.len() < 4 => Ok(None),
        Some(size @ HEADER_BYTES..=MESSAGE_BYTES_MAX) => Ok(Some(size)),
        _ => Err("the message's length is not between 16 and 48,000,000 bytes"),
    }
}

impl Preview {
    pub fn of(start: &[u8]) -> Preview {
        let field = |at| int(start, at).unwrap_or(0);
        let is_packed = field(12) == OP_COMPRESSED;
        let header = Header {
            id: field(4),
            is_legacy: field(12) == OP_QUERY,
            compressor: is_packed.then_some(Compressor::Noop),
            more_to_come: field(12) == OP_MSG && field(HEADER_BYTES) as u32 & MORE_TO_COME != 0,
            ..Header::default()
        };
        // A size beyond the limit is refused before anything is allocated.
        let unpacked = usize::try_from(field(20)).ok().filter(|&size| is_packed && size <= MESSAGE_BYTES_MAX);
        Preview { header, unpacked_bytes: unpacked.unwrap_or(0) }
    }
}

impl Frame {
    /// Checks the framing. What the documents hold is checked by [`Message::validate`].
    pub fn decode(mut frame: Bytes) -> Result<Frame, &'static str> {
        let mut header = Header { id: int(&frame, 4)?, response_to: int(&frame, 8)?, ..Header::default() };
        if int(&frame, 12)? == OP_COMPRESSED {
            let id = *frame.get(24).ok_or(TRUNCATED)?;
            let compressor = Compressor::numbered(id).ok_or("the compressor is unknown")?;
            header.compressor = Some(compressor);
            frame = decompress(&frame, compressor)?;
        }
        let message = match int(&frame, 12)? {
            OP_MSG => decode_sections(frame, &mut header)?,
            OP_QUERY => {
                header.is_legacy = true;
                decode_query(&frame).ok_or("the OP_QUERY is malformed")?
            }
            _ => return Err("the opcode is not OP_MSG, OP_COMPRESSED or OP_QUERY"),
        };
        Ok(Frame { header, message })
    }
}

/// Rebuilds the original frame, header and all, since a checksum covers that.
fn decompress(frame: &[u8], compressor: Compressor) -> Result<Bytes, &'static str> {
    let size = length(&frame[20..]).map(|size| size + HEADER_BYTES).filter(|&size| size <= MESSAGE_BYTES_MAX);
    let size = size.ok_or("the message would be over 48,000,000 bytes when decompressed")?;
    let mut plain = vec![0; size];
    plain[..4].copy_from_slice(&(size as i32).to_le_bytes());
    plain[4..12].copy_from_slice(&frame[4..12]);
    plain[12..16].copy_from_slice(&frame[16..20]);
    compressor
        .decompress(&frame[25..], &mut plain[HEADER_BYTES..])
        .ok_or("the message fails to decompress")?;
    Ok(plain.into())
}

fn decode_sections(mut frame: Bytes, header: &mut Header) -> Result<Message, &'static str> {
    let flags = int(&frame, HEADER_BYTES)? as u32;
    if flags & REQUIRED_FLAGS & !(CHECKSUM_PRESENT | MORE_TO_COME) != 0 {
        return Err("the message has an unknown required flag");
    }
    header.more_to_come = flags & MORE_TO_COME != 0;
    header.exhaust_allowed = flags & EXHAUST_ALLOWED != 0;
    let mut end = frame.len();
    if flags & CHECKSUM_PRESENT != 0 {
        end -= 4;
        if int(&frame, end)? as u32 != crc32c::crc32c(&frame[..end]) {
            return Err("the message's checksum is wrong");
        }
    }
    let mut rest = frame.get(HEADER_BYTES + 4..end).ok_or(TRUNCATED)?;
    let (mut body, mut sequences) = (None, Vec::new());
    while let Some((&kind, after)) = rest.split_first() {
        let (section, after) =
            length(after).and_then(|size| after.split_at_checked(size)).ok_or(TRUNCATED)?;
        match kind {
            0 if body.is_none() => body = Some(end - rest.len() + 1),
            0 => return Err("the message has two bodies"),
            1 if sequences.len() >= 8 => return Err("the message has too many document sequences"),
            1 => {
                let (name, bytes) = section.get(4..).and_then(cstring).ok_or(TRUNCATED)?;
                sequences.push(Sequence { name: frame.slice_ref(name), bytes: frame.slice_ref(bytes) });
            }
            _ => return Err("the message has an unknown kind of section"),
        }
        rest = after;
    }
    // The frame is advanced in place, since a slice would share its buffer, which takes an allocation.
    frame.advance(body.ok_or("the message has no body")?);
    Ok(Message { body: DocBuf::at(frame).ok_or(TRUNCATED)?, sequences })
}

/// Gives the query the form of an OP_MSG body.
fn decode_query(frame: &[u8]) -> Option<Message> {
    let (namespace, rest) = cstring(frame.get(HEADER_BYTES + 4..)?)?;
    let query = Doc::at(rest.get(8..)?)?;
    let command = query.doc("$query").unwrap_or(query);
    let database = str::from_utf8(namespace).ok()?.split('.').next()?;
    Some(Message { body: command.with("$db", database), sequences: Vec::new() })
}

fn int(frame: &[u8], at: usize) -> Result<i32, &'static str> {
    Ok(i32::from_le_bytes(*frame.get(at..).and_then(<[u8]>::first_chunk).ok_or(TRUNCATED)?))
}

impl Message {
    pub fn validate(&self) -> Result<(), &'static str> {
        self.body.doc().validate()?;
        for (index, sequence) in self.sequences.iter().enumerate() {
            let is_repeated = self.sequences[..index].iter().any(|other| other.name == sequence.name);
            if is_repeated || self.body.doc().has(&sequence.name) {
                return Err("a document sequence repeats a field of the command");
            }
            let mut size = 0;
            for doc in sequence.docs() {
                doc.validate()?;
                size += doc.bytes().len();
            }
            if size != sequence.bytes.len() {
                return Err("a document sequence is malformed");
            }
        }
        Ok(())
    }
}

impl Sequence {
    pub fn new<'a>(name: &'static str, docs: impl IntoIterator<Item = Doc<'a>>) -> Self {
        let bytes = docs.into_iter().map(Doc::bytes).collect::<SmallVec<[_; 64]>>().concat();
        Sequence { name: Bytes::from_static(name.as_bytes()), bytes: bytes.into() }
    }

    pub fn docs(&self) -> impl Iterator<Item = Doc<'_>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || Doc::at(rest).inspect(|doc| rest = &rest[doc.bytes().len()..]))
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?}", String::from_utf8_lossy(&self.name), self.docs().collect::<Vec<_>>())
    }
}

impl<'a> Outgoing<'a> {
    /// An OP_MSG, or an OP_REPLY if the header is a legacy one.
    pub fn new(header: Header, body: DocBuf, sequences: &'a [Sequence]) -> io::Result<Self> {
        let sections = sequences.iter().map(|Sequence { name, bytes }| {
            let [a, b, c, d] = ((4 + name.len() + 1 + bytes.len()) as i32).to_le_bytes();
            [1, a, b, c, d]
        });
        let mut frame =
            Outgoing { sequences, sections: sections.collect(), ..Outgoing::of(body.into_bytes()) };
        let opcode = if header.is_legacy { OP_REPLY } else { OP_MSG };
        if header.is_legacy {
            // The fields of OP_REPLY say: no flags, no cursor, from position 0, one document.
            frame.write_head(header, opcode, &[0, 0, 0, 0, 1], None);
        } else {
            let flags = if header.more_to_come { MORE_TO_COME } else { 0 };
            frame.write_head(header, opcode, &[flags as i32], Some(0));
        }
        match header.compressor {
            Some(compressor) => frame.compressed(header, opcode, compressor),
            None => Ok(frame),
        }
    }

    fn of(body: Bytes) -> Self {
        Outgoing { head: [0; _], head_size: 0, body, sequences: &[], sections: SmallVec::new(), size: 0 }
    }

    fn compressed(self, header: Header, opcode: i32, compressor: Compressor) -> io::Result<Self> {
        let plain = &self.parts().collect::<Vec<_>>().concat()[HEADER_BYTES..];
        let mut frame = Outgoing::of(compressor.compress(plain)?.into());
        frame.write_head(header, OP_COMPRESSED, &[opcode, plain.len() as i32], Some(compressor as u8));
        Ok(frame)
    }

    /// Writes the standard header, and then the numbers and the optional byte that the opcode adds to it.
    fn write_head(&mut self, header: Header, opcode: i32, numbers: &[i32], last: Option<u8>) {
        self.head_size = HEADER_BYTES + size_of_val(numbers) + usize::from(last.is_some());
        self.size = self.parts().map(<[u8]>::len).sum();
        let common = [self.size as i32, header.id, header.response_to, opcode];
        for (place, number) in self.head.as_chunks_mut().0.iter_mut().zip(common.iter().chain(numbers)) {
            *place = number.to_le_bytes();
        }
        if let Some(last) = last {
            self.head[self.head_size - 1] = last;
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let sequences = self.sections.iter().zip(self.sequences);
        let sequences =
            sequences.flat_map(|(start, Sequence { name, bytes })| [&start[..], name, &[0], bytes]);
        [&self.head[..self.head_size], &self.body].into_iter().chain(sequences)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn insert(compressor: Option<Compressor>) -> Vec<u8> {
        let docs = [raw! { "_id" => 1, "a" => list![raw! { "b" => "text" }] }, raw! { "_id" => 2.5 }];
        let sequences = [Sequence::new("documents", docs.iter().map(DocBuf::doc))];
        let header = Header { id: 7, compressor, more_to_come: true, ..Header::default() };
        let frame = Outgoing::new(header, raw! { "insert" => "c", "$db" => "d" }, &sequences).unwrap();
        frame.parts().collect::<Vec<_>>().concat()
    }

    #[test]
    fn a_frame_reads_back_under_each_compressor() {
        for compressor in (0..5).map(Compressor::numbered) {
            let bytes = insert(compressor);
            assert_eq!(frame_length(&bytes), Ok(Some(bytes.len())));
            let Frame { header, message } = Frame::decode(bytes.into()).unwrap();
            assert_eq!((header.id, header.compressor, header.more_to_come), (7, compressor, true));
            assert_eq!(message.validate(), Ok(()));
            assert_eq!(message.body.doc().str("insert"), Some("c"));
            let docs = format!("{:?}", message.sequences[0].docs().collect::<Vec<_>>());
            assert_eq!(docs, r#"[{_id: 1, a: [{b: "text"}]}, {_id: 2.5}]"#);
        }
    }

    #[test]
    fn nesting_has_a_limit() {
        let nested = |depth| (0..depth).fold(raw! {}, |inner, _| raw! { "a" => inner });
        assert!(nested(200).doc().validate().is_ok());
        assert!(nested(201).doc().validate().is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_frame_is_refused_or_wholly_readable(
            compressor in 0u8..5,
            damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
            cut in 0usize..6,
        ) {
            let mut bytes = insert(Compressor::numbered(compressor));
            bytes.truncate(bytes.len() - cut);
            for (at, byte) in damage {
                *at.get_mut(&mut bytes) = byte;
            }
            if let Ok(Frame { message, .. }) = Frame::decode(bytes.into()) && message.validate().is_ok() {
                for doc in message.sequences.iter().flat_map(Sequence::docs).chain([message.body.doc()]) {
                    prop_assert_eq!(doc.without(&[]).finish(), doc.to_buf());
                }
            }
        }
    }
}
