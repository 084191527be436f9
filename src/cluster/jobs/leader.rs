//! What the jobs of a live cluster share while this proxy leads.

use std::sync::Arc;

use super::direct::DirectClientWatch;
use super::meter::Meter;
use super::term::Term;
use crate::cluster::context::Cluster;
use crate::cluster::hooks::Hooks;
use crate::core::error::Result;
use crate::core::routing::{Change, Table};

pub struct Leader {
    pub cluster: Arc<Cluster>,
    pub term: Term<Arc<Cluster>>,
    pub hooks: Arc<Hooks>,
    pub meter: Meter,
    pub direct_clients: DirectClientWatch,
}

impl Leader {
    pub fn new(term: Term<Arc<Cluster>>, hooks: Arc<Hooks>) -> Self {
        let (meter, direct_clients) = Default::default();
        Leader { cluster: term.cluster.clone(), term, hooks, meter, direct_clients }
    }

    /// See [`Term::commit`].
    pub fn commit(
        &self,
        build: impl FnOnce(&mut Change) -> Result<()>,
    ) -> impl Future<Output = Result<Arc<Table>>> {
        self.term.commit(build)
    }

    /// See [`Term::draw_token`].
    pub fn draw_token(&self) -> i64 {
        self.term.draw_token()
    }
}
