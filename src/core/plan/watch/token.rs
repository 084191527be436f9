//! Resume tokens. Any proxy can go on from one of ours.
//!
//! A token is a place in the cluster's one order of events: by time, then by shard, and then as that shard orders
//! them. It is written so that tokens sort in that order. A token of format 1 has a position for each shard
//! instead, since its shards shared no clock.

use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::{Builder, Doc, DocBuf, Element, Timestamp, pack, unpack};

const FORMAT: u8 = 2;
/// In a shard's token, the byte before the time. Tools read the time from there, so ours start alike.
const TIME_FOLLOWS: &str = "82";
const TIME_END: usize = 18;
/// These mark a token as the proxy's. One of them follows the time, where a shard's token has its version.
const OF_FORMAT_1: &str = "FF";
const FORMAT_FOLLOWS: &str = "FE";

#[derive(Clone, Debug, PartialEq)]
pub enum Position {
    /// No event from this time on has been seen.
    From(Timestamp),
    /// One of the shard's own tokens.
    After(DocBuf),
}

/// A place in the order of events.
#[derive(Clone, Debug, PartialEq)]
pub struct Cut {
    pub time: Timestamp,
    /// The last event before the cut, by its shard's own token. Without one, the cut is before all events of
    /// its time.
    pub event: Option<(ShardId, DocBuf)>,
}

#[derive(Debug, PartialEq)]
pub struct Token {
    pub cut: Cut,
    /// The shards that aren't at the cut, which only events from before the one clock can cause.
    pub positions: Vec<(ShardId, Position)>,
    /// Only format 1 has this. It has a position for every shard, and has passed the ordering points up to
    /// this routing version.
    pub version: Option<i64>,
    pub is_invalidation: bool,
}

impl Cut {
    pub fn before(time: Timestamp) -> Cut {
        Cut { time, event: None }
    }

    pub fn position_of(&self, shard: ShardId) -> Position {
        match &self.event {
            Some((own, token)) if *own == shard => Position::After(token.clone()),
            Some((own, _)) if *own > shard => Position::just_after(self.time),
            _ => Position::From(self.time),
        }
    }

    /// Whether an event of this shard and time comes before the cut.
    pub fn is_after(&self, time: Timestamp, shard: ShardId) -> bool {
        (time, Some(shard)) < (self.time, self.event.as_ref().map(|(own, _)| *own))
    }
}

impl Position {
    pub fn just_after(time: Timestamp) -> Position {
        Position::From(unpack(pack(time).saturating_add(1)))
    }

    pub fn time(&self) -> Timestamp {
        match self {
            Position::From(time) => *time,
            Position::After(token) => time_of(token.doc()).unwrap_or(Timestamp { time: 0, increment: 0 }),
        }
    }
}

impl Token {
    pub fn encode(&self) -> DocBuf {
        let mut fields = Builder::new();
        fields
            .put("f", self.version.and(Some(1)))
            .put("v", self.version)
            .put("i", self.is_invalidation.then_some(true));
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
        let start = format!("{TIME_FOLLOWS}{:016X}", pack(self.cut.time));
        if self.version.is_some() {
            return raw! { "_data" => format!("{start}{OF_FORMAT_1}{}", hex::encode_upper(fields.finish().bytes())) };
        }
        // The event's token comes first, so that tokens sort by it, and its length therefore comes last.
        let (rank, own) = self
            .cut
            .event
            .as_ref()
            .map_or((0, Doc::EMPTY), |(shard, own)| (u32::from(shard.0) + 1, own.doc()));
        let data = own.str("_data").and_then(|data| data.get(TIME_END..)).unwrap_or_default();
        let fields = fields.put("t", own.get("_typeBits")).finish();
        let fields = if fields.doc().is_empty() { String::new() } else { hex::encode_upper(fields.bytes()) };
        raw! { "_data" => format!("{start}{FORMAT_FOLLOWS}{FORMAT:02X}{rank:06X}{data}{fields}{:08X}", data.len()) }
    }

    /// Reads one of the proxy's tokens. `None` for the token of a plain replica set.
    pub fn decode(token: Doc) -> Result<Option<Token>> {
        let (time, data) = time_of(token).zip(token.str("_data")).ok_or_else(damaged)?;
        let (start, rest) = data.split_at(TIME_END);
        let (event, fields, format) =
            match (rest.strip_prefix(OF_FORMAT_1), rest.strip_prefix(FORMAT_FOLLOWS)) {
                (Some(fields), _) => (None, fields, None),
                (_, Some(rest)) => {
                    let format = rest
                        .get(..2)
                        .and_then(|format| u8::from_str_radix(format, 16).ok())
                        .ok_or_else(damaged)?;
                    check_format(format.into())?;
                    let (event, fields) =
                        split_event(&rest[2..]).filter(|_| format == FORMAT).ok_or_else(damaged)?;
                    (event, fields, Some(format))
                }
                _ => return Ok(None),
            };
        let bytes = if fields.is_empty() {
            Doc::EMPTY.bytes().to_vec()
        } else {
            hex::decode(fields).map_err(|_| damaged())?
        };
        let fields = Doc::at(&bytes).filter(|fields| fields.validate().is_ok()).ok_or_else(damaged)?;
        check_format(fields.int("f").unwrap_or(0))?;
        let placed = fields.iter().filter(|field| field.name.first().is_some_and(u8::is_ascii_digit));
        let positions: Vec<_> = placed.map(position).collect::<Option<_>>().ok_or_else(damaged)?;
        let version =
            fields.int("v").filter(|&version| version >= 0 && !positions.is_empty() && format.is_none());
        if !positions.is_sorted_by(|a, b| a.0 < b.0) || version.is_none() == format.is_none() {
            return Err(damaged());
        }
        let own = |(shard, data): (ShardId, &str)| {
            (shard, raw! { "_data" => format!("{start}{data}"), "_typeBits" => fields.get("t") })
        };
        Ok(Some(Token {
            cut: Cut { time, event: event.map(own) },
            positions,
            version,
            is_invalidation: fields.flag("i"),
        }))
    }
}

fn check_format(format: i64) -> Result<()> {
    match format > FORMAT.into() {
        true => Err(Error::unsupported("the resume token is from a newer shardgate; upgrade this proxy")),
        false => Ok(()),
    }
}

/// Cuts what follows a token's format into its event and its further fields.
fn split_event(text: &str) -> Option<(Option<(ShardId, &str)>, &str)> {
    let (rank, rest) =
        text.split_at_checked(6).filter(|_| text.bytes().all(|digit| digit.is_ascii_hexdigit()))?;
    let (rest, length) = rest.split_at_checked(rest.len().checked_sub(8)?)?;
    let (data, fields) = rest.split_at_checked(usize::from_str_radix(length, 16).ok()?)?;
    match u32::from_str_radix(rank, 16).ok()?.checked_sub(1) {
        Some(shard) if !data.is_empty() => Some((Some((ShardId(shard.try_into().ok()?), data)), fields)),
        None if data.is_empty() => Some((None, fields)),
        _ => None,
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
    u64::from_str_radix(digits, 16).ok().map(unpack)
}

/// What tells an event from the others of its shard, in any stream's token: its time, and its index among
/// the writes of that time. The rest of a token depends on the stream's options.
pub fn place_of(token: Doc) -> Option<(Timestamp, u64)> {
    let mut rest = token.str("_data")?.get(TIME_END..)?;
    let mut number = || {
        // The first byte says how many follow. Their value is doubled.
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
    Some((time_of(token)?, index / 2))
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
    const STORED_2: &str = "826B2F000000000007FE020000012B042C0100296E0400000010";

    fn example() -> Token {
        let positions = vec![
            (ShardId(0), Position::After(raw! { "_data" => SHARDS })),
            (ShardId(2), Position::From(TIME)),
        ];
        Token { cut: Cut::before(TIME), version: Some(9), positions, is_invalidation: false }
    }

    fn after(increment: u32, event: Option<(u16, &str)>) -> Token {
        let time = Timestamp { increment, ..TIME };
        let own =
            |(shard, rest)| (ShardId(shard), raw! { "_data" => format!("82{:016X}{rest}", pack(time)) });
        Token {
            cut: Cut { time, event: event.map(own) },
            version: None,
            positions: Vec::new(),
            is_invalidation: false,
        }
    }

    #[test]
    fn tokens_sort_as_their_events_come_and_read_back() {
        let tokens = [
            after(7, None),
            after(7, Some((0, "2B042C0100296E04"))),
            after(7, Some((0, "2B042C01002B026E04"))),
            after(7, Some((1, "2B042C0100296E04"))),
            Token { positions: example().positions, is_invalidation: true, ..after(7, Some((300, "2B04"))) },
            after(8, None),
        ];
        let texts =
            Vec::from_iter(tokens.iter().map(|token| token.encode().doc().str("_data").unwrap().to_owned()));
        assert!(texts.is_sorted_by(|a, b| a < b), "{texts:#?}");
        assert_eq!(texts[1], STORED_2);
        for token in tokens {
            assert_eq!(Token::decode(token.encode().doc()).unwrap().unwrap(), token);
        }
    }

    #[test]
    fn a_stored_token_reads_as_it_was_written() {
        let stored = raw! { "_data" => STORED };
        assert_eq!(example().encode().doc(), stored.doc());
        assert_eq!(
            format!("{:?}", Token::decode(stored.doc()).unwrap().unwrap()),
            format!("{:?}", example())
        );
        assert_eq!(time_of(stored.doc()), Some(TIME));
        assert!(Token::decode(raw! { "_data" => SHARDS }.doc()).unwrap().is_none());
    }

    #[test]
    fn a_newer_format_is_refused() {
        for newer in [STORED.replace("10660001", "10660003"), STORED_2.replace("FE02", "FE03")] {
            assert!(
                Token::decode(raw! { "_data" => newer }.doc()).unwrap_err().to_string().contains("upgrade")
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_token_is_refused_or_stays_whole(stored in prop::sample::select(vec![STORED, STORED_2]), at in 0..STORED.len(), text in "[0-9A-Fé]{0,4}", cut in 0usize..5) {
            let at = at % stored.len();
            let data = format!("{}{text}{}", &stored[..at], stored.get(at + cut..).unwrap_or_default());
            if let Ok(Some(token)) = Token::decode(raw! { "_data" => data }.doc()) {
                let again = Token::decode(token.encode().doc()).unwrap().unwrap();
                prop_assert_eq!(format!("{again:?}"), format!("{token:?}"));
            }
        }
    }
}
