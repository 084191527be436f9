use super::*;

const BACKEND: &str = "mongodb://localhost:27018/?replicaSet=rs0";

fn complaint(change: impl FnOnce(&mut Settings)) -> String {
    let mut settings = Settings::new(BACKEND);
    change(&mut settings);
    format!("{:#}", settings.validate().unwrap_err())
}

#[test]
fn a_file_with_only_a_backend_gives_the_defaults() {
    let settings: Settings = toml::from_str(&format!("backend = '{BACKEND}'")).unwrap();
    assert_eq!(settings, Settings::new(BACKEND));
    settings.validate().unwrap();
}

#[test]
fn a_wrong_value_is_named() {
    assert!(complaint(|s| s.backend = "localhost:27018".into()).starts_with("backend must be"));
    assert!(complaint(|s| s.catalog = Some(String::new())).starts_with("catalog must be"));
    assert!(complaint(|s| s.http = Some(s.listen)).starts_with("http and listen are both"));
    assert!(complaint(|s| s.proxy_protocol_listen = Some(s.listen)).contains("are both"));
    assert!(complaint(|s| s.proxy_protocol_listen = "[::1]:1".parse().ok()).contains("together"));
    assert_eq!(complaint(|s| s.pool_size = 0), "pool_size is 0, but must be from 1 to 65535");
    assert!(complaint(|s| s.hold_limit_ms = u64::MAX).starts_with("hold_limit_ms is 1844"));
}

#[test]
fn a_mistake_in_a_file_names_its_line_and_key() {
    for (line, key) in [
        ("pool_sise = 4", "pool_sise"),
        ("pool_size = 'many'", "pool_size"),
        ("pool_size = 0", "pool_size"),
        ("hold_limit_ms = -1", "hold_limit_ms"),
        ("listen = 127.0.0.1:27017", "listen"),
        ("listen = 27017", "listen"),
        ("http = 'localhost:9090'", "an IP address and a port"),
        ("catalog = 'mongodb://h/?replicaSet=rs0 '", "catalog starts or ends with a space"),
        ("backend = 'localhost'", "backend"),
        ("replica_set_host = 'proxy1'", "own host and port"),
        ("replica_set_name = ''", "replica_set_name"),
        ("proxy_protocol_from = ['10.0.0.0/33']", "an IP address or a range"),
    ] {
        let error = format!("{:#}", Settings::parse(&format!("# A comment.\n\n{line}\n")).unwrap_err());
        assert!(error.contains("line 3") && error.contains(key), "{error}");
    }
}

#[test]
fn a_replica_sets_own_settings_must_fit_the_backends() {
    for (account, fields, cause) in [
        ("u:p@", "user = 'eu'", "needs a password_file"),
        ("", "password_file = 'p'", "the backend has none"),
        ("", "tls = false\ntls_ca_file = 'ca'", "has tls = false"),
    ] {
        let text = format!("backend = 'mongodb://{account}h/?replicaSet=rs0'\n[replica_sets.rs1]\n{fields}");
        let error = format!("{:#}", Settings::parse(&text).unwrap().validate().unwrap_err());
        assert!(error.starts_with("replica_sets.rs1: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn no_message_has_the_password() {
    for line in [
        "backend = 'mongodb://u:s3cret@h/",
        "backend = mongodb://u:s3cret@h/",
        "backend = 'mongodb://u:s3cret/x@h/'",
        "backend = 'mongodb://u:s3cret@h/?maxPoolSize=x'",
        "bakend = 'mongodb://u:s3cret@h/'",
        "pool_size = 'mongodb://u:s3cret@h/'",
    ] {
        let error = format!("{:?}", Settings::parse(line).unwrap_err());
        assert!(error.contains("line 1") && !error.contains("s3cret"), "{error}");
    }
    assert!(!format!("{:?}", Settings::new("mongodb://u:s3cret@h/")).contains("s3cret"));
}

#[test]
fn a_password_file_reads_the_same_from_any_editor() {
    let (file, mut settings) = (tempfile::NamedTempFile::new().unwrap(), Settings::new(BACKEND));
    settings.password_file = Some(file.path().to_owned());
    for text in [" pä ss", " pä ss\n", "\u{feff} pä ss\r\n\r\n"] {
        fs::write(&file, text).unwrap();
        assert_eq!(settings.password().unwrap().unwrap(), " pä ss");
    }
    fs::write(&file, "user\npass\n").unwrap();
    assert!(settings.password().unwrap_err().to_string().contains("on one line"));
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let text = format!("\u{feff}# A comment.\r\nbackend = '{BACKEND}'\r\n");
    assert_eq!(Settings::parse(&text).unwrap(), Settings::new(BACKEND));
}

#[test]
fn the_examples_load() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("config");
    let paths = fs::read_dir(&examples).unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension().is_some_and(|kind| kind == "toml")) {
        Settings::load(&path).unwrap().validate().unwrap();
    }
    let defaults = Settings::load(&examples.join("shardgate.toml")).unwrap();
    assert_eq!(defaults, Settings::new(&defaults.backend), "this example claims to show the defaults");
}
