//! A map whose copies share all the pages that neither has changed.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

/// Smaller maps have one page.
const PAGE_ENTRIES_MIN: usize = 64;

/// The number of pages and the size of each are about the square root of the map's size, and so is the cost
/// of changing a copy.
#[derive(Clone, Debug)]
pub struct Paged<K, V> {
    /// The number of pages is a power of two.
    pages: Vec<Arc<HashMap<K, V>>>,
    len: usize,
}

impl<K, V> Default for Paged<K, V> {
    fn default() -> Self {
        Paged { pages: vec![Arc::default()], len: 0 }
    }
}

impl<K: Borrow<str> + Clone + Eq + Hash, V: Clone> Paged<K, V> {
    pub fn get(&self, key: &str) -> Option<&V> {
        self.pages[self.page_of(key)].get(key)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.pages.iter().flat_map(|page| page.values())
    }

    pub fn insert(&mut self, key: K, value: V) {
        let count = self.pages.len();
        if self.len >= count * count.max(PAGE_ENTRIES_MIN) {
            let wider = Paged { pages: (0..count * 2).map(|_| Arc::default()).collect(), len: 0 };
            let old = std::mem::replace(self, wider);
            for (key, value) in old.pages.iter().flat_map(|page| page.iter()) {
                self.insert(key.clone(), value.clone());
            }
        }
        let page = self.page_of(key.borrow());
        self.len += usize::from(Arc::make_mut(&mut self.pages[page]).insert(key, value).is_none());
    }

    pub fn remove(&mut self, key: &str) {
        let page = self.page_of(key);
        if self.pages[page].contains_key(key) {
            Arc::make_mut(&mut self.pages[page]).remove(key);
            self.len -= 1;
        }
    }

    /// Every request looks up a name, so the hash is a cheap one. Collisions only make a page larger to copy.
    fn page_of(&self, key: &str) -> usize {
        if self.pages.len() == 1 {
            return 0;
        }
        let hash = key.bytes().fold(0usize, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        (hash ^ (hash >> 8)) & (self.pages.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_copies_one_small_page_and_leaves_the_original() {
        let mut original = Paged::default();
        (0..3000).for_each(|number| original.insert(format!("tenant{number}.orders"), number));
        let mut changed = original.clone();
        changed.insert("tenant7.orders".to_owned(), -1);
        let pages = changed.pages.iter().zip(&original.pages);
        let copied: usize = pages.filter(|(new, old)| !Arc::ptr_eq(new, old)).map(|(new, _)| new.len()).sum();
        assert!((1..200).contains(&copied), "{copied}");

        changed.remove("tenant8.orders");
        assert_eq!((changed.get("tenant7.orders"), changed.get("tenant8.orders")), (Some(&-1), None));
        assert_eq!(changed.values().count(), 2999);
        assert!((0..3000).all(|number| original.get(&format!("tenant{number}.orders")) == Some(&number)));
    }
}
