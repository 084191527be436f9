//! The form in which the command table states privileges. `server::authorization` checks them.

/// What a user must be allowed before the proxy acts for it under the proxy's own account.
///
/// Actions have MongoDB's names. Where a string lists several with spaces between, all are needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    /// One action on the cluster.
    Cluster(&'static str),
    On(&'static str, Scope),
    /// A refusal names the second, so that one should be what every server version can grant.
    Either(&'static Privilege, &'static Privilege),
    Both(&'static Privilege, &'static Privilege),
    /// `find` on each collection of `config` that the pipeline names.
    FindJoined,
    /// `update` on the subject, and `insert` too if any statement is an upsert.
    UpdateOrUpsert,
    /// mongod's rule for `renameCollection`, which depends on both names.
    Rename,
}

/// The namespace on which a [`Privilege`] needs its actions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The collection or database that the command acts on.
    Subject,
    SubjectDatabase,
    /// What `checkMetadataConsistency` checks: a collection, a database, or on `admin` every database.
    Checked,
    /// This collection of the database `config`.
    Config(&'static str),
    ConfigDatabase,
    EveryDatabase,
}
