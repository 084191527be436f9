//! Checks that the rows of the command table agree with each other.

use std::collections::BTreeSet;

use super::*;

fn specs() -> impl Iterator<Item = (CommandId, &'static Spec)> {
    CommandId::ALL.iter().map(|&id| (id, id.spec()))
}

#[test]
fn each_name_is_listed_once_and_leads_to_its_row() {
    let mut seen = BTreeSet::new();
    for (id, spec) in specs() {
        for name in spec.names {
            assert!(seen.insert(name), "{name} is listed twice");
            assert_eq!(CommandId::of(name), id);
        }
    }
}

#[test]
fn an_id_is_its_commands_name() {
    let is_refused =
        |spec: &Spec| matches!(spec.route, CommandRoute::NotOnRouter(_) | CommandRoute::Unsupported(_));
    for (id, spec) in specs().filter(|&(id, spec)| id != CommandId::Unknown && !is_refused(spec)) {
        assert!(format!("{id:?}").eq_ignore_ascii_case(spec.names[0].trim_start_matches('_')), "{id:?}");
    }
}

#[test]
fn an_unlisted_name_is_judged_by_its_prefix() {
    assert_eq!(CommandId::of("replSetStepDown"), CommandId::ForOneReplicaSet);
    assert_eq!(CommandId::of("_configsvrAddShard"), CommandId::BetweenServers);
    assert_eq!(CommandId::of("_mergeAuthzCollections"), CommandId::MergeAuthzCollections);
    for name in ["", "Find", "finds", "moverange"] {
        assert_eq!(CommandId::of(name), CommandId::Unknown);
    }
    assert_eq!(CommandId::of_body(Doc::EMPTY), CommandId::Unknown);
}

#[test]
fn what_runs_under_the_proxys_account_states_its_privilege() {
    let default = CommandId::Unknown.spec();
    assert_eq!(default.privilege, Privilege::Cluster("anyAction"));
    for (id, spec) in specs() {
        let states_privilege = spec.privilege != default.privilege;
        assert!(states_privilege || spec.route != CommandRoute::Admin, "{id:?}");
        assert!(states_privilege || !(spec.has_dry_run || spec.allows_any_database), "{id:?}");
        let reaches_catalog = !matches!(spec.config_use, ConfigUse::Other | ConfigUse::Defines);
        assert_eq!(spec.config_privilege != default.config_privilege, reaches_catalog, "{id:?}");
    }
}

#[test]
fn only_the_proxys_own_handlers_end_or_ignore_a_transaction() {
    for (id, spec) in specs() {
        let is_own = matches!(spec.route, CommandRoute::Proxy | CommandRoute::Sessions);
        assert!(is_own || spec.transaction == TransactionRole::Joins, "{id:?}");
        assert_eq!(spec.transaction == TransactionRole::Ends, spec.retry == Retry::Alone, "{id:?}");
    }
}

#[test]
fn a_metric_label_is_the_commands_name() {
    for (id, spec) in specs().filter(|(_, spec)| spec.label != "other") {
        assert_eq!(spec.label, spec.names[0], "{id:?}");
    }
}

#[test]
fn an_alias_has_its_commands_id_and_keeps_its_spelling() {
    for name in ["findAndModify", "findandmodify"] {
        let message = Message { body: raw! { name => "c", "$db" => "d" }, sequences: Vec::new() };
        let command = Command::parse(&message).unwrap();
        assert_eq!((command.id, command.name), (CommandId::FindAndModify, name));
    }
}
