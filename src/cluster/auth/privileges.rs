//! A user's privileges, as mongod lists them.

use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf};

#[derive(Clone, Copy)]
pub enum Resource<'a> {
    Cluster,
    /// A collection, a database with all its ordinary collections, or every database.
    Data(&'a Namespace),
}

#[derive(Default)]
pub struct Privileges(DocBuf);

impl Privileges {
    /// `listed` is an array of `{resource, actions}` documents.
    pub fn new(listed: Doc) -> Self {
        Privileges(listed.to_buf())
    }

    pub fn allow(&self, action: &str, resource: Resource) -> bool {
        self.0.doc().docs().any(|privilege| {
            let mut actions = privilege.array("actions").values().filter_map(|action| action.as_str());
            privilege.doc("resource").is_some_and(|pattern| covers(pattern, resource))
                && actions.any(|granted| granted == action || granted == "anyAction")
        })
    }

    /// Whether every privilege of `earlier` is still there as it was.
    pub fn include(&self, earlier: &Privileges) -> bool {
        earlier.0.doc().docs().all(|old| {
            let alike = self.0.doc().docs().filter(|new| new.get("resource") == old.get("resource"));
            let actions = alike.flat_map(|new| new.array("actions").values());
            old.array("actions").values().all(|action| actions.clone().any(|kept| kept == action))
        })
    }

    pub fn allow_on(&self, action: &str, namespace: &Namespace) -> bool {
        self.allow(action, Resource::Data(namespace))
    }
}

/// An empty name stands for any, except that `config`, `local` and mongod's own collections must be named.
fn covers(pattern: Doc, resource: Resource) -> bool {
    match (resource, pattern.str("db"), pattern.str("collection")) {
        _ if pattern.flag("anyResource") => true,
        (Resource::Cluster, ..) => pattern.flag("cluster"),
        (Resource::Data(name), Some(database), Some("")) => {
            let is_named = database == name.database();
            !name.collection().starts_with("system.")
                && (is_named || (database.is_empty() && !matches!(name.database(), "config" | "local")))
        }
        (Resource::Data(name), Some(database), Some(collection)) => {
            collection == name.collection() && (database.is_empty() || database == name.database())
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_covers_what_it_does_on_mongod() {
        let names = ["a", "a.c", "a.d", "b.c", "a.system.views", "config.c"];
        for (database, collection, covered) in [
            ("", "", &["a", "a.c", "a.d", "b.c"][..]),
            ("a", "", &["a", "a.c", "a.d"]),
            ("", "c", &["a.c", "b.c", "config.c"]),
            ("a", "system.views", &["a.system.views"]),
            ("config", "", &["config.c"]),
        ] {
            let resource = raw! { "db" => database, "collection" => collection };
            let listed = list![raw! { "resource" => resource, "actions" => list!["find"] }].into_doc();
            let privileges = Privileges::new(listed.doc());
            let allowed = |action| {
                Vec::from_iter(
                    names
                        .into_iter()
                        .filter(|name| privileges.allow_on(action, &Namespace::of_database(name))),
                )
            };
            assert_eq!((&allowed("find")[..], allowed("insert").len()), (covered, 0));
            assert!(!privileges.allow("find", Resource::Cluster));
        }
    }
}
