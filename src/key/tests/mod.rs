mod generate;
mod order;
mod pattern;
mod server;
mod target;

use crate::key::KeyPattern;
use crate::wire::DocBuf;

fn pattern(doc: DocBuf) -> KeyPattern {
    KeyPattern::parse(doc.doc()).unwrap()
}
