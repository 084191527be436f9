//! Imports run one way: from each layer to those before it, and in no cycle that includes a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

const LAYERS: [&str; 6] = ["core", "support", "cluster", "insight", "server", "backup"];
/// The crates and modules through which code would do I/O or read a clock.
const IMPURE: [&str; 8] =
    ["tokio", "mongodb", "rustls", "rustix", "std::fs", "std::net", "Instant", "SystemTime"];

/// A module's path from the crate's root.
type Module = Vec<String>;

struct Source {
    module: Module,
    /// Without its comments and its tests.
    code: String,
}

fn sources() -> Vec<Source> {
    let mut all = Vec::new();
    for layer in LAYERS {
        collect(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer), vec![layer.into()], &mut all);
    }
    all
}

/// Follows the `mod` lines, and so leaves out the modules that only tests have.
fn collect(stem: &Path, module: Module, all: &mut Vec<Source>) {
    let file = if stem.join("mod.rs").exists() { stem.join("mod.rs") } else { stem.with_extension("rs") };
    let text = fs::read_to_string(file).unwrap();
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let (mut code, mut is_for_tests) = (String::new(), false);
    for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
        if !std::mem::replace(&mut is_for_tests, line == "#[cfg(test)]") {
            code += &format!("{line}\n");
            if let Some(child) = line.split_once("mod ").and_then(|(_, rest)| rest.strip_suffix(';')) {
                collect(&stem.join(child), [&module[..], &[child.to_owned()]].concat(), all);
            }
        }
    }
    all.push(Source { module, code });
}

/// Every path in the code, with `a::{b, c}` as `a::b` and `a::c`.
fn paths(code: &str) -> Vec<Module> {
    let is_part = |c: char| c.is_alphanumeric() || c == '_' || c == ':';
    let (mut found, mut rest) = (Vec::new(), code);
    while let Some(start) = rest.find(is_part) {
        let length = rest[start..].find(|c| !is_part(c)).unwrap_or(rest.len() - start);
        let path = &rest[start..start + length];
        rest = &rest[start + length..];
        let segments = Vec::from_iter(path.split("::").filter(|name| !name.is_empty()).map(str::to_owned));
        match rest.strip_prefix('{').filter(|_| path.ends_with("::")) {
            Some(group) => {
                let inner = paths(group.split(';').next().unwrap());
                found.extend(inner.into_iter().map(|tail| [segments.clone(), tail].concat()));
            }
            None => found.push(segments),
        }
    }
    found
}

/// The modules that a file names, with each re-export followed to the module that has the item.
fn imports(source: &Source, all: &[Source]) -> BTreeSet<Module> {
    let absolute = |path: Module| {
        let ups = path.iter().take_while(|name| *name == "super").count();
        match path.first()?.as_str() {
            "crate" => Some(path[1..].to_vec()),
            "super" => Some([&source.module[..source.module.len() - ups], &path[ups..]].concat()),
            _ => None,
        }
    };
    let follow = |mut path: Module| {
        let owner = all.iter().filter(|own| path.starts_with(&own.module)).max_by_key(|own| own.module.len());
        if let Some(owner) = owner.filter(|owner| path.len() > owner.module.len()) {
            let item = path[owner.module.len()].clone();
            let exports = owner.code.split(';').filter_map(|line| line.split_once("pub use "));
            let export = exports.flat_map(|(_, used)| paths(used)).find(|used| used.last() == Some(&item));
            path = owner.module.clone();
            path.extend(export.map(|used| used[0].clone()));
        }
        path
    };
    paths(&source.code).into_iter().filter_map(absolute).map(follow).collect()
}

#[test]
fn a_layer_imports_only_from_those_before_it() {
    let (all, mut wrong) = (sources(), Vec::new());
    let rank =
        |module: &Module| LAYERS.iter().position(|layer| module.first().is_some_and(|own| own == layer));
    for source in &all {
        for import in imports(source, &all).iter().filter(|import| !import.is_empty()) {
            if rank(import).is_none_or(|theirs| Some(theirs) > rank(&source.module)) {
                wrong.push(format!("{} imports {}", source.module.join("::"), import.join("::")));
            }
        }
    }
    assert!(all.len() > 100 && wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_core_does_no_io() {
    let mut wrong = Vec::new();
    for source in sources().iter().filter(|source| source.module[0] == "core") {
        let named = Vec::from_iter(paths(&source.code).iter().map(|path| format!("::{}::", path.join("::"))));
        let impure =
            IMPURE.iter().filter(|name| named.iter().any(|path| path.contains(&format!("::{name}::"))));
        wrong.extend(impure.map(|name| format!("{} uses {name}", source.module.join("::"))));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn no_cycle_of_imports_includes_a_folder() {
    let all = sources();
    // Each import joins the two siblings in which its ends lie.
    let mut edges: BTreeMap<Module, BTreeSet<Module>> = BTreeMap::new();
    for source in &all {
        for import in imports(source, &all) {
            if let Some(depth) = source.module.iter().zip(&import).position(|(own, other)| own != other) {
                edges.entry(source.module[..=depth].to_vec()).or_default().insert(import[..=depth].to_vec());
            }
        }
    }
    let is_folder = |module: &&Module| {
        all.iter().any(|own| own.module.len() > module.len() && own.module.starts_with(module))
    };
    let cycles =
        Vec::from_iter(edges.keys().filter(is_folder).filter_map(|folder| cycle_from(folder, &edges)));
    assert!(edges.len() > 100 && cycles.is_empty(), "{}", cycles.join("\n"));
}

/// The shortest way from a module back to itself.
fn cycle_from(start: &Module, edges: &BTreeMap<Module, BTreeSet<Module>>) -> Option<String> {
    let (mut ways, mut seen, mut next) = (vec![(start, start.join("::"))], BTreeSet::new(), 0);
    while let Some((end, way)) = ways.get(next).cloned() {
        for target in edges.get(end).into_iter().flatten() {
            let way = format!("{way} -> {}", target.last()?);
            if target == start {
                return Some(way);
            }
            ways.extend(seen.insert(target).then_some((target, way)));
        }
        next += 1;
    }
    None
}
