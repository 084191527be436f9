//! Reads a file of BSON documents that follow each other.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use crate::core::wire::{Doc, MESSAGE_BYTES_MAX};

pub const BUFFER_BYTES: usize = 1 << 20;

pub struct Documents<R> {
    file: BufReader<R>,
    current: Vec<u8>,
}

impl<R: Read> Documents<R> {
    pub fn new(file: R) -> Self {
        Documents { file: BufReader::with_capacity(BUFFER_BYTES, file), current: Vec::new() }
    }

    pub fn next(&mut self) -> io::Result<Option<Doc<'_>>> {
        if self.file.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let (mut prefix, damaged) = ([0; 4], || io::Error::new(ErrorKind::InvalidData, "it is not BSON"));
        self.file.read_exact(&mut prefix)?;
        let length = u32::from_le_bytes(prefix) as usize;
        if !(prefix.len()..=MESSAGE_BYTES_MAX).contains(&length) {
            return Err(damaged());
        }
        self.current.resize(length, 0);
        self.current[..prefix.len()].copy_from_slice(&prefix);
        self.file.read_exact(&mut self.current[prefix.len()..])?;
        Doc::at(&self.current).map(Some).ok_or_else(damaged)
    }
}
