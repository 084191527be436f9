//! The compressors of OP_COMPRESSED.

use std::io::{self, Read};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compressor {
    Noop = 0,
    Snappy = 1,
    Zlib = 2,
    Zstd = 3,
}

impl Compressor {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "snappy" => Some(Self::Snappy),
            "zlib" => Some(Self::Zlib),
            "zstd" => Some(Self::Zstd),
            _ => None,
        }
    }

    pub(super) fn numbered(id: u8) -> Option<Self> {
        [Self::Noop, Self::Snappy, Self::Zlib, Self::Zstd].get(usize::from(id)).copied()
    }

    pub(super) fn compress(self, plain: &[u8]) -> io::Result<Vec<u8>> {
        match self {
            Self::Noop => Ok(plain.to_vec()),
            Self::Snappy => Ok(snap::raw::Encoder::new().compress_vec(plain)?),
            Self::Zlib => {
                let mut packed = Vec::new();
                flate2::bufread::ZlibEncoder::new(plain, flate2::Compression::fast())
                    .read_to_end(&mut packed)?;
                Ok(packed)
            }
            Self::Zstd => zstd::bulk::compress(plain, 1),
        }
    }

    /// Fills `plain` exactly; the input can't make it allocate more.
    pub(super) fn decompress(self, packed: &[u8], plain: &mut [u8]) -> Option<()> {
        let size = match self {
            Self::Noop => {
                plain.get_mut(..packed.len())?.copy_from_slice(packed);
                packed.len()
            }
            Self::Snappy => snap::raw::Decoder::new().decompress(packed, plain).ok()?,
            Self::Zlib => {
                let mut decoder = flate2::bufread::ZlibDecoder::new(packed);
                decoder.read_exact(plain).ok()?;
                plain.len() + decoder.read(&mut [0]).ok()?
            }
            Self::Zstd => zstd::bulk::decompress_to_buffer(packed, plain).ok()?,
        };
        (size == plain.len()).then_some(())
    }
}
