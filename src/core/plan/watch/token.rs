//! Resume tokens. Ours hold a position for each shard, so that any proxy can go on from them.

use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::{Builder, Doc, DocBuf, Element, Timestamp};

const FORMAT: i64 = 1;
/// In a shard's token, the byte before the time. Tools read the time from there, so ours start alike.
const TIME_FOLLOWS: &str = "82";
const TIME_END: usize = 18;
/// Marks a token as the proxy's. It follows the time, where a shard's token has its version.
const OURS: &str = "FF";

#[derive(Clone, Debug)]
pub enum Position {
    /// No event from this time on has been seen.
    From(Timestamp),
    /// One of the shard's own tokens.
    After(DocBuf),
}

#[derive(Debug)]
pub struct Token {
    /// The stream has passed every ordering point up to this routing version.
    pub version: i64,
    pub positions: Vec<(ShardId, Position)>,
    pub is_invalidation: bool,
}

impl Position {
    pub fn just_after(time: Timestamp) -> Position {
        Position::From(Timestamp { increment: time.increment.saturating_add(1), ..time })
    }

    pub fn time(&self) -> Timestamp {
        match self {
            Position::From(time) => *time,
            Position::After(token) => time_of(token.doc()).unwrap_or(Timestamp { time: 0, increment: 0 }),
        }
    }

    pub fn has_passed(&self, time: Timestamp) -> bool {
        matches!(self, Position::After(_) if self.time() == time) || self.time() > time
    }
}

impl Token {
    pub fn encode(&self, time: Timestamp) -> DocBuf {
        let mut fields = Builder::new();
        fields.put("f", FORMAT as i32).put("v", self.version).put("i", self.is_invalidation.then_some(true));
        for (shard, position) in &self.positions {
            let name = shard.0.to_string();
            match position {
                Position::From(time) => fields.put(name, time),
                // Hex within hex would double the size of every event's token.
                Position::After(token) => match token.doc().str("_data").map(hex::decode) {
                    Some(Ok(bytes)) if token.doc().iter().count() == 1 => fields.put(name, &bytes[..]),
                    _ => fields.put(name, token),
                },
            };
        }
        let fields = hex::encode_upper(fields.finish().bytes());
        raw! { "_data" => format!("{TIME_FOLLOWS}{:08X}{:08X}{OURS}{fields}", time.time, time.increment) }
    }

    /// Reads one of the proxy's tokens. `None` for the token of a plain replica set.
    pub fn decode(token: Doc) -> Result<Option<Token>> {
        time_of(token).ok_or_else(damaged)?;
        let Some(fields) = token.str("_data").and_then(|data| data.get(TIME_END..)?.strip_prefix(OURS))
        else {
            return Ok(None);
        };
        let bytes = hex::decode(fields).map_err(|_| damaged())?;
        let fields = Doc::at(&bytes).filter(|fields| fields.validate().is_ok()).ok_or_else(damaged)?;
        if fields.int("f") > Some(FORMAT) {
            return Err(Error::unsupported("the resume token is from a newer shardgate; upgrade this proxy"));
        }
        let placed = fields.iter().filter(|field| field.name.first().is_some_and(u8::is_ascii_digit));
        let positions: Vec<_> = placed.map(position).collect::<Option<_>>().ok_or_else(damaged)?;
        let is_sound = !positions.is_empty() && positions.is_sorted_by(|a, b| a.0 < b.0);
        let version = fields.int("v").filter(|&version| is_sound && version >= 0).ok_or_else(damaged)?;
        Ok(Some(Token { version, positions, is_invalidation: fields.flag("i") }))
    }
}

fn position(Element { name, value }: Element) -> Option<(ShardId, Position)> {
    let position = match (value.as_timestamp(), value.as_binary()) {
        (Some(time), _) => Position::From(time),
        (_, Some((_, bytes))) => Position::After(raw! { "_data" => hex::encode_upper(bytes) }),
        _ => Position::After(value.as_doc()?.to_buf()),
    };
    Some((ShardId(str::from_utf8(name).ok()?.parse().ok()?), position))
}

pub fn time_of(token: Doc) -> Option<Timestamp> {
    let digits = token.str("_data")?.get(..TIME_END)?.strip_prefix(TIME_FOLLOWS)?;
    let both = u64::from_str_radix(digits, 16).ok()?;
    Some(Timestamp { time: (both >> 32) as u32, increment: both as u32 })
}

/// What tells an event from the others of its shard, in any stream's token: its time, and its index among
/// the writes of that time. The rest of a token depends on the stream's options.
pub fn place_of(token: Doc) -> Option<(Timestamp, u64)> {
    let mut rest = token.str("_data")?.get(TIME_END..)?;
    let mut number = || {
        // The first byte says how many follow. Their value is doubled, which doesn't matter here.
        let size = match u8::from_str_radix(rest.get(..2)?, 16).ok()? {
            0x29 => 0,
            kind @ 0x2B..=0x32 => usize::from(kind - 0x2A),
            _ => return None,
        };
        let digits;
        (digits, rest) = rest.get(2..)?.split_at_checked(2 * size)?;
        if size == 0 { Some(0) } else { u64::from_str_radix(digits, 16).ok() }
    };
    let (_version, _kind, index) = (number()?, number()?, number()?);
    Some((time_of(token)?, index))
}

fn damaged() -> Error {
    Error::new(
        Code::INVALID_RESUME_TOKEN,
        "this is no resume token, or a damaged one; give an event's _id, unchanged",
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TIME: Timestamp = Timestamp { time: 0x6B2F_0000, increment: 7 };
    const SHARDS: &str = "826B2F0000000000072B0429296E1404";
    /// A token in format 1, with a position of each kind. Every later release must read it.
    const STORED: &str = "826B2F000000000007FF3A000000106600010000001276000900000000000000053000100000000082\
        6B2F0000000000072B0429296E14041132000700000000002F6B00";

    fn example() -> Token {
        let positions = vec![
            (ShardId(0), Position::After(raw! { "_data" => SHARDS })),
            (ShardId(2), Position::From(TIME)),
        ];
        Token { version: 9, positions, is_invalidation: false }
    }

    #[test]
    fn a_stored_token_reads_as_it_was_written() {
        let stored = raw! { "_data" => STORED };
        assert_eq!(example().encode(TIME).doc(), stored.doc());
        assert_eq!(
            format!("{:?}", Token::decode(stored.doc()).unwrap().unwrap()),
            format!("{:?}", example())
        );
        assert_eq!(time_of(stored.doc()), Some(TIME));
        assert!(Token::decode(raw! { "_data" => SHARDS }.doc()).unwrap().is_none());
    }

    #[test]
    fn a_newer_format_is_refused() {
        let newer = raw! { "_data" => STORED.replace("10660001", "10660002") };
        assert!(Token::decode(newer.doc()).unwrap_err().to_string().contains("upgrade"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_token_is_refused_or_stays_whole(at in 0..STORED.len(), text in "[0-9A-Fé]{0,4}", cut in 0usize..5) {
            let data = format!("{}{text}{}", &STORED[..at], STORED.get(at + cut..).unwrap_or_default());
            if let Ok(Some(token)) = Token::decode(raw! { "_data" => data }.doc()) {
                let again = Token::decode(token.encode(TIME).doc()).unwrap().unwrap();
                prop_assert_eq!(format!("{again:?}"), format!("{token:?}"));
            }
        }
    }
}
