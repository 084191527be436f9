//! The properties that a command declares in the table, and their defaults.

use super::privilege::{Privilege, Scope};

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// The command's name, followed by its aliases.
    #[cfg_attr(not(test), expect(dead_code, reason = "the tests check the lookup by name against it"))]
    pub names: &'static [&'static str],
    pub route: CommandRoute,
    /// It is checked only when the proxy acts under its own account. Otherwise the shards check the user.
    pub privilege: Privilege,
    pub config_use: ConfigUse,
    /// It replaces `privilege` when the catalog answers the command.
    pub config_privilege: Privilege,
    pub transaction: TransactionRole,
    pub retry: Retry,
    /// The value of the `command` label in the metrics.
    pub label: &'static str,
    /// The array field that holds the statements of a write.
    pub batch_field: Option<&'static str>,
    /// Whether it queries a collection. An `aggregate` counts, although its last stage may write.
    pub is_query: bool,
    /// Whether it runs even above `max_requests`, because it frees what other requests may be waiting for.
    pub frees_resources: bool,
    /// Whether older drivers may send it in OP_QUERY, before they have settled on OP_MSG.
    pub allows_op_query: bool,
    /// Whether the admin module honours its `dryRun` option.
    pub has_dry_run: bool,
    /// Whether the admin module runs it on databases other than `admin`.
    pub allows_any_database: bool,
}

/// Who answers a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandRoute {
    /// The route depends on the arguments, so the command has its own rule in `plan::commands`.
    Planned,
    /// The frontend or the router answers it without a plan.
    Proxy,
    /// The router applies it to its own cursors and transactions, and then sends it to every shard.
    Sessions,
    /// The admin module answers it.
    Admin,
    /// The database's primary shard answers, since it has every sharded collection and its indexes.
    PrimaryShard,
    /// The oldest shard answers, since it keeps the users and stands for the cluster's version and settings.
    OldestShard,
    /// The oldest shard answers, but another may stand in while it is silent, since no data is involved.
    AnyShard,
    /// The oldest shard changes users or roles, and a job copies the result to the others.
    Users,
    /// Every shard runs it, since a setting must be the same wherever the data is.
    EveryShard,
    /// Each shard that has a copy of the collection runs it.
    EveryCopy,
    /// It is refused as a command that a router doesn't have, for this reason.
    NotOnRouter(&'static str),
    /// It is refused as a command of mongos that shardgate lacks, for this reason.
    Unsupported(&'static str),
    /// It is forwarded only if it can't touch a sharded collection.
    Unknown,
}

/// What a command may do on the database `config`, whose public collections are views of the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigUse {
    /// It is refused on the public collections, and routed as usual on the others.
    Other,
    /// It may read the public collections.
    Reads,
    /// It lists the public collections.
    Lists,
    /// It writes documents, which is allowed in `config.settings`.
    Writes,
    /// It changes collections or indexes, which is refused anywhere in `config`.
    Defines,
}

/// What a command does when it carries the fields of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionRole {
    /// It is a statement of the transaction. The planner refuses it unless shards can run its plan in one.
    Joins,
    Ends,
    /// It runs as it would outside the transaction.
    Ignores,
}

/// How a driver may go on after a transient error of the proxy's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// The driver starts the transaction again, or repeats the command if it is a retryable write.
    Usual,
    /// The driver repeats only this command, since the transaction may already have ended.
    Alone,
    /// As `Usual`, and otherwise the driver resumes its change stream.
    Resume,
}

impl Spec {
    /// The default privileges are the strictest, so a row that forgets to state one locks users out.
    pub(super) const fn new(route: CommandRoute) -> Spec {
        Spec {
            names: &[],
            route,
            privilege: Privilege::Cluster("anyAction"),
            config_use: ConfigUse::Other,
            config_privilege: Privilege::On("find insert update remove", Scope::ConfigDatabase),
            transaction: TransactionRole::Joins,
            retry: Retry::Usual,
            label: "other",
            batch_field: None,
            is_query: false,
            frees_resources: false,
            allows_op_query: false,
            has_dry_run: false,
            allows_any_database: false,
        }
    }

    pub(super) const fn named(self, names: &'static [&'static str]) -> Spec {
        Spec { names, ..self }
    }

    pub(super) const fn needs(self, privilege: Privilege) -> Spec {
        Spec { privilege, ..self }
    }

    pub(super) const fn on_config(self, config_use: ConfigUse, config_privilege: Privilege) -> Spec {
        Spec { config_use, config_privilege, ..self }
    }

    pub(super) const fn defines(self) -> Spec {
        Spec { config_use: ConfigUse::Defines, ..self }
    }

    pub(super) const fn transaction(self, transaction: TransactionRole) -> Spec {
        Spec { transaction, ..self }
    }

    pub(super) const fn retry(self, retry: Retry) -> Spec {
        Spec { retry, ..self }
    }

    pub(super) const fn label(self, label: &'static str) -> Spec {
        Spec { label, ..self }
    }

    pub(super) const fn batch(self, field: &'static str) -> Spec {
        Spec { batch_field: Some(field), ..self }
    }

    pub(super) const fn query(self) -> Spec {
        Spec { is_query: true, ..self }
    }

    pub(super) const fn frees(self) -> Spec {
        Spec { frees_resources: true, ..self }
    }

    pub(super) const fn op_query(self) -> Spec {
        Spec { allows_op_query: true, ..self }
    }

    pub(super) const fn dry_run(self) -> Spec {
        Spec { has_dry_run: true, ..self }
    }

    pub(super) const fn any_database(self) -> Spec {
        Spec { allows_any_database: true, ..self }
    }
}
