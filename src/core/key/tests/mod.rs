mod generate;
mod order;
mod pattern;
mod server;
mod target;

use crate::core::key::KeyPattern;
use crate::core::wire::DocBuf;

fn pattern(doc: DocBuf) -> KeyPattern {
    KeyPattern::parse(doc.doc()).unwrap()
}
