//! Reads stored records into their types.

use bson::error::Error;
use serde::de::{DeserializeOwned, Error as _};

/// Does what `bson::deserialize_from_slice` does, through trait objects. Called directly, bson has each record's
/// reader compiled a dozen times, which is a fifth of the whole library's code.
pub fn read_record<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let mut deserializer = <dyn erased_serde::Deserializer>::erase(bson::RawDeserializer::new(bytes)?);
    erased_serde::deserialize(&mut deserializer).map_err(Error::custom)
}
