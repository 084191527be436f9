//! A release build lays out its functions by a list of their names, and the linker ignores a name that is gone.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

/// The list starts with the busiest functions. A rename further down costs too little to demand a new list.
const CHECKED: usize = 60;

/// CI optimises the library, and a function that is inlined everywhere has no symbol.
fn is_in_source(symbol: &str) -> bool {
    let (mut rest, mut parts) = (symbol.trim_start_matches("_ZN9shardgate"), Vec::new());
    while let Some(digits) = rest.find(|c: char| !c.is_ascii_digit()).filter(|digits| *digits > 0) {
        let part;
        (part, rest) = rest[digits..].split_at(rest[..digits].parse().unwrap());
        parts.extend(Some(part).filter(|part| !part.contains("closure")));
    }
    let Some(function) = parts.pop() else { return false };
    let owner = parts.pop_if(|part| part.starts_with(char::is_uppercase)).unwrap_or_default();
    let stem = format!("{}/src/{}", env!("CARGO_MANIFEST_DIR"), parts.join("/"));
    let source =
        fs::read_to_string(format!("{stem}.rs")).or_else(|_| fs::read_to_string(format!("{stem}/mod.rs")));
    source.is_ok_and(|source| source.contains(owner) && source.contains(&format!("fn {function}(")))
}

#[test]
fn the_busiest_functions_still_have_their_listed_names() {
    let listing = Command::new("nm").args(["--no-sort", env!("CARGO_BIN_EXE_shardgate")]).output().unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    let symbols = listing.lines().filter_map(|line| line.rsplit(' ').next()?.rsplit_once("17h"));
    let present = HashSet::<&str>::from_iter(symbols.map(|(name, _)| name));
    let listed = include_str!("../../packaging/hot-functions.txt").lines().take(CHECKED);
    let own = Vec::from_iter(
        listed.filter(|name| name.contains("shardgate")).filter_map(|name| name.strip_suffix("17h*")),
    );
    let gone = Vec::from_iter(own.iter().filter(|name| !present.contains(*name) && !is_in_source(name)));
    assert!(
        !own.is_empty() && gone.is_empty(),
        "renew packaging/hot-functions.txt, as docs/performance.md says: {gone:#?}"
    );
}
