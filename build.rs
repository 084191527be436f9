//! Has the linker put the functions that requests run side by side.
//!
//! A request runs each of them once, often with cold caches, and they would lie on hundreds of pages.
//! A listed name that no longer exists only loses that gain, and a test of the program finds it.

use std::env::var;
use std::error::Error;
use std::fs;

const LIST: &str = "packaging/hot-functions.txt";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={LIST}");
    // Other linkers than this target's own may not read such a script.
    let has_own_linker = var("TARGET")? == "x86_64-unknown-linux-gnu"
        && var("RUSTC_LINKER").is_err()
        && !var("CARGO_ENCODED_RUSTFLAGS")?.contains("link");
    if has_own_linker && var("PROFILE")? == "release" {
        let list = fs::read_to_string(LIST)?;
        let sections: String = list.lines().map(|name| format!("*(.text.{name})\n")).collect();
        let script = format!("{}/hot.ld", var("OUT_DIR")?);
        fs::write(&script, format!("SECTIONS {{ .text.hot : {{\n{sections}}} }} INSERT BEFORE .text;\n"))?;
        println!("cargo::rustc-link-arg-bins=-T{script}");
    }
    Ok(())
}
