//! What a change stream watches, from where, and through which pipeline on the shards.

mod pipeline;
pub mod relocation;
pub mod token;

pub use pipeline::{Pipeline, SPECIAL};
use token::Token;

use crate::core::command::mistyped;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf, Timestamp};

const OPTIONS: [&str; 3] = ["resumeAfter", "startAfter", "startAtOperationTime"];

/// What a client asked to watch.
#[derive(Debug)]
pub struct Order {
    pub scope: Namespace,
    pub start: Start,
    pub pipeline: Pipeline,
}

#[derive(Debug)]
pub enum Start {
    Now,
    Time(Timestamp),
    Token(Token),
    /// A token of the first replica set, and whether it came as `resumeAfter`.
    Plain(DocBuf, bool),
}

impl Start {
    /// Reads where to start from the options of `$changeStream`, and also gives the remaining options.
    pub fn parse(options: Doc) -> Result<(Start, DocBuf)> {
        let given: Vec<_> = OPTIONS.into_iter().filter_map(|name| Some((name, options.get(name)?))).collect();
        let start = match given[..] {
            [] => Start::Now,
            [(name @ "startAtOperationTime", time)] => {
                Start::Time(time.as_timestamp().ok_or_else(|| mistyped(name))?)
            }
            [(name, token)] => {
                let (token, resumes) = (token.as_doc().ok_or_else(|| mistyped(name))?, name == "resumeAfter");
                match Token::decode(token)? {
                    Some(token) if token.is_invalidation && resumes => {
                        let cure =
                            "a stream can't resume after an invalidate event; give its token as startAfter";
                        return Err(Error::new(Code::INVALID_RESUME_TOKEN, cure));
                    }
                    Some(token) => Start::Token(token),
                    None => Start::Plain(token.to_buf(), resumes),
                }
            }
            _ => {
                let cure = format!("a change stream takes only one of {}", OPTIONS.join(", "));
                return Err(Error::new(Code(40674, "Location40674"), cure));
            }
        };
        Ok((start, options.without(&OPTIONS).finish()))
    }
}
