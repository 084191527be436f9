//! The `shardgate` program, run as an operator runs it.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod hot_functions;

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use bson::{Document, doc};
use mongodb::Client;
use rustix::process::{Pid, Signal, kill_process};
use shardgate::dev::{ReplicaSet, Server};
use tempfile::{NamedTempFile, TempDir};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::{sleep, timeout};

const LIMIT: Duration = Duration::from_secs(180);
const LISTENING: &str = "0A";

/// A running program, with a temporary folder of its own.
struct Run {
    child: Child,
    stdout: Lines<BufReader<ChildStdout>>,
    temp: TempDir,
}

impl Run {
    fn start(args: &[&str]) -> Self {
        Self::spawn(&mut program(args))
    }

    fn spawn(command: &mut Command) -> Self {
        let temp = TempDir::new().unwrap();
        let mut child = command.env("TMPDIR", temp.path()).stdout(Stdio::piped()).spawn().unwrap();
        Self { stdout: BufReader::new(child.stdout.take().unwrap()).lines(), child, temp }
    }

    async fn line(&mut self) -> Option<String> {
        timeout(LIMIT, self.stdout.next_line()).await.unwrap().unwrap()
    }

    /// The lines on stdout up to and including the proxy's URI.
    async fn lines_until_ready(&mut self) -> Vec<String> {
        let mut lines: Vec<String> = Vec::new();
        while !lines.last().is_some_and(|line| line.starts_with("mongodb://")) {
            lines.push(self.line().await.unwrap_or_else(|| panic!("no URI after {lines:#?}")));
        }
        lines
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap(), signal).unwrap();
    }

    async fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.ended().await
    }

    async fn ended(&mut self) -> ExitStatus {
        timeout(LIMIT, self.child.wait()).await.unwrap().unwrap()
    }

    /// The TCP ports on which it listens, from Linux's `/proc`.
    fn ports(&self) -> Vec<u16> {
        let pid = self.child.id().unwrap();
        let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
        let files: Vec<_> = files.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect();
        let sockets = fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap();
        let mut ports: Vec<_> = sockets
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>())
            .filter(|socket| {
                socket[3] == LISTENING && files.contains(&format!("socket:[{}]", socket[9]).into())
            })
            .map(|socket| u16::from_str_radix(socket[1].split_once(':').unwrap().1, 16).unwrap())
            .collect();
        ports.dedup();
        ports
    }

    fn folders(&self) -> usize {
        fs::read_dir(self.temp.path()).unwrap().count()
    }

    /// Whether its data is gone, and nothing listens at the URIs that it printed.
    fn left_nothing(&self, lines: &[String]) -> bool {
        let mut addresses =
            lines.iter().filter_map(|line| line.split_once("mongodb://")?.1.split('/').next());
        self.folders() == 0 && addresses.all(|address| TcpStream::connect(address).is_err())
    }
}

fn program(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardgate"));
    command.args(args).kill_on_drop(true);
    command
}

/// What a command that must fail says on stderr.
async fn complaint(command: &mut Command) -> String {
    let output = timeout(LIMIT, command.output()).await.unwrap().unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

async fn eventually(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(LIMIT, wait).await.unwrap();
}

async fn admin(uri: &str, command: Document) -> Document {
    Client::with_uri_str(uri).await.unwrap().database("admin").run_command(command).await.unwrap()
}

async fn shard_names(uri: &str) -> Vec<String> {
    let reply = admin(uri, doc! { "listShards": 1 }).await;
    let shards = reply.get_array("shards").unwrap().iter();
    shards.map(|shard| shard.as_document().unwrap().get_str("_id").unwrap().to_owned()).collect()
}

#[tokio::test]
async fn serve_prints_only_its_uri_and_stops_cleanly_on_either_signal() {
    let set = ReplicaSet::start("first", 1).await.unwrap();
    let config = NamedTempFile::new().unwrap();
    fs::write(&config, format!("backend = '{}'", set.uri())).unwrap();
    let config = config.path().to_str().unwrap();
    for (signal, flag, value) in [(Signal::TERM, "--backend", &*set.uri()), (Signal::INT, "--config", config)]
    {
        let mut run = Run::start(&["serve", "--listen", "127.0.0.1:0", flag, value]);
        assert_eq!(shard_names(&run.line().await.unwrap()).await, ["first"]);
        assert!(run.stop(signal).await.success());
        assert_eq!(run.line().await, None);
    }
}

#[tokio::test]
async fn serve_tells_systemd_when_it_is_ready_and_when_it_stops() {
    let (set, folder) = (ReplicaSet::start("first", 1).await.unwrap(), TempDir::new().unwrap());
    let path = folder.path().join("notify");
    let systemd = tokio::net::UnixDatagram::bind(&path).unwrap();
    let notice = async || {
        let mut text = Vec::with_capacity(64);
        timeout(LIMIT, systemd.recv_buf(&mut text)).await.unwrap().unwrap();
        String::from_utf8(text).unwrap()
    };
    let mut command = program(&["serve", "--listen", "127.0.0.1:0", "--backend", &set.uri()]);
    let mut run = Run::spawn(command.env("NOTIFY_SOCKET", &path));
    assert_eq!(notice().await, "READY=1\n");
    assert_eq!(shard_names(&run.line().await.unwrap()).await, ["first"]);
    assert!(run.stop(Signal::TERM).await.success());
    assert_eq!(notice().await, "STOPPING=1\n");
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
async fn serve_opens_an_http_port_only_when_asked() {
    let set = ReplicaSet::start("first", 1).await.unwrap();
    let flags = ["serve", "--listen", "127.0.0.1:0", "--backend", &set.uri(), "--http", "127.0.0.1:0"];
    let mut plain = Run::start(&flags[..5]);
    plain.line().await.unwrap();
    assert_eq!(plain.ports().len(), 1);

    let mut run = Run::start(&flags);
    let uri = run.line().await.unwrap();
    shard_names(&uri).await;
    let http = run.ports().into_iter().find(|port| !uri.ends_with(&format!(":{port}/"))).unwrap();
    let mut stream = TcpStream::connect(("127.0.0.1", http)).unwrap();
    stream.set_read_timeout(Some(LIMIT)).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut page = String::new();
    stream.read_to_string(&mut page).unwrap();
    let served = page.lines().find_map(|line| {
        line.strip_prefix(r#"shardgate_request_seconds_count{command="other",shards="none"} "#)
    });
    assert!(served.is_some_and(|count| count != "0"), "{page}");
}

#[tokio::test]
async fn serve_names_each_mistake_at_the_start() {
    let (first, other) =
        tokio::try_join!(ReplicaSet::start("first", 1), ReplicaSet::start("other", 1)).unwrap();
    let standalone = Server::mongod(&[]).await.unwrap();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, member) = (taken.local_addr().unwrap(), first.members()[0].address());
    // Bound but not listening: it refuses connections, and nothing else can take its port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let uninitiated = Server::mongod(&["--replSet", "wrong"]).await.unwrap();
    let (backend, catalog) = (first.uri(), other.uri());
    Run::start(&["serve", "--listen", "127.0.0.1:0", "--backend", &backend]).line().await.unwrap();

    let named = |address| format!("--failover-wait-ms 200 --backend mongodb://{address}/?replicaSet=wrong");
    for (flags, expected) in [
        (format!("--backend {backend} --http {taken}"), format!("can't listen on {taken}")),
        (format!("--backend mongodb://{member}"), "add ?replicaSet=NAME".into()),
        (
            format!("--backend mongodb://ann:secret@{member}/?replicaSet=first"),
            "refuses the login of ann@admin".into(),
        ),
        (format!("--backend {backend} --catalog {catalog}"), "Check --backend and --catalog".into()),
        (named(member), "is in the replica set first, not wrong".into()),
        (named(standalone.address()), "is a standalone mongod".into()),
        (named(uninitiated.address()), "is not initiated".into()),
        (named(closed.local_addr().unwrap()), "Connection refused".into()),
    ] {
        let said = complaint(program(&["serve", "--listen", "127.0.0.1:0"]).args(flags.split(' '))).await;
        assert!(said.contains(&expected) && !said.contains("secret"), "{flags}: {said}");
    }
}

#[tokio::test]
async fn serve_takes_its_backend_from_the_environment_logs_as_json_and_outlives_a_hangup() {
    let (set, log) = (ReplicaSet::start("first", 1).await.unwrap(), NamedTempFile::new().unwrap());
    let mut command =
        program(&["serve", "--listen", "127.0.0.1:0", "--log-format", "json", "--slow-ms", "0"]);
    let mut run = Run::spawn(command.env("SHARDGATE_BACKEND", set.uri()).stderr(log.reopen().unwrap()));
    let uri = run.line().await.unwrap();
    admin(&uri, doc! { "createUser": "ann", "pwd": "secret", "roles": [] }).await;
    run.signal(Signal::HUP);
    eventually(|| fs::read_to_string(&log).unwrap().contains("reloaded the TLS files")).await;
    assert!(run.stop(Signal::TERM).await.success());

    let log = fs::read_to_string(&log).unwrap();
    let lines: Vec<serde_json::Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let slow = lines.iter().find(|line| line["command"] == "createUser").unwrap();
    assert!(slow["message"] == "slow request" && slow["ms"].is_u64() && !log.contains("secret"), "{log}");
}

#[tokio::test]
async fn shard_warns_of_clients_that_go_around_the_proxy() {
    let set = ReplicaSet::start("first", 1).await.unwrap();
    let direct = Client::with_uri_str(format!("{}&appName=forgotten", set.uri())).await.unwrap();
    direct.database("d").create_collection("c").await.unwrap();
    let mut run = Run::start(&["serve", "--listen", "127.0.0.1:0", "--backend", &set.uri()]);
    let uri = run.line().await.unwrap();
    let output = timeout(LIMIT, program(&["shard", "d.c", "--key", "k:1", "--uri", &uri]).output())
        .await
        .unwrap()
        .unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && said.contains("forgotten") && !said.contains("shardgate-"), "{said}");
}

#[tokio::test]
async fn completions_are_a_script_that_knows_the_commands() {
    let script = program(&["completions", "bash"]).output().await.unwrap().stdout;
    let ask =
        "; COMP_WORDS=(shardgate resh); COMP_CWORD=1; _shardgate shardgate resh shardgate; echo $COMPREPLY";
    let script = String::from_utf8(script).unwrap().trim_end().to_owned() + ask;
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, script).unwrap();
    assert_eq!(Command::new("bash").arg(file.path()).output().await.unwrap().stdout, b"reshard\n");
}

#[tokio::test]
async fn serve_points_at_a_mistake_in_its_file() {
    let config = NamedTempFile::new().unwrap();
    fs::write(&config, "pool_size = 8\nhold_limit = 100\n").unwrap();
    let said = complaint(program(&["serve", "--config"]).arg(config.path())).await;
    for part in [config.path().to_str().unwrap(), "line 2", "`hold_limit`", "`hold_limit_ms`"] {
        assert!(said.contains(part), "{said}");
    }
}

#[tokio::test]
async fn dev_serves_three_shards_until_interrupted() {
    let mut run = Run::start(&["dev", "--test-commands"]);
    let lines = run.lines_until_ready().await;
    assert_eq!(lines.len(), 5, "{lines:#?}");
    assert!(lines[3].starts_with("Status page: http://127.0.0.1:"), "{lines:#?}");
    assert_eq!(shard_names(&lines[4]).await, ["rs0", "rs1", "rs2"]);
    let rs2 = lines[2].strip_prefix("rs2: ").unwrap();
    admin(rs2, doc! { "configureFailPoint": "failCommand", "mode": "off" }).await;

    assert!(run.stop(Signal::INT).await.success());
    assert_eq!(run.line().await, None);
    assert!(run.left_nothing(&lines));
}

#[tokio::test]
async fn dev_leaves_nothing_when_interrupted_while_starting() {
    let mut run = Run::start(&["dev", "--demo"]);
    eventually(|| run.folders() == 3).await;
    assert_eq!(run.stop(Signal::INT).await.code(), Some(130));
    assert_eq!(run.folders(), 0);
}

#[tokio::test]
async fn dev_leaves_nothing_when_killed() {
    let mut run = Run::start(&["dev"]);
    let lines = run.lines_until_ready().await;
    assert!(!run.left_nothing(&lines));
    run.stop(Signal::KILL).await;
    eventually(|| run.left_nothing(&lines)).await;
}

#[tokio::test]
async fn dev_says_how_to_get_mongod() {
    let empty = TempDir::new().unwrap();
    let said = complaint(program(&["dev"]).env("MONGO_BIN", empty.path())).await;
    assert!(said.contains("MONGO_BIN is") && said.contains("no mongod there"), "{said}");
    let said = complaint(program(&["dev"]).env_remove("MONGO_BIN").env("XDG_CACHE_HOME", empty.path())).await;
    assert!(said.contains("run `make demo`"), "{said}");
}

#[tokio::test]
async fn the_demo_spreads_the_chunks_and_finds_every_write() {
    let mut run = Run::start(&["dev", "--demo", "--exit"]);
    let lines = run.lines_until_ready().await;
    assert!(run.ended().await.success());
    assert_eq!(run.line().await, None);
    assert!(run.left_nothing(&lines));

    let row = |name: &str| -> Vec<&str> {
        let mut rows =
            lines.iter().map(|line| line.split(['│', '┆']).skip(1).map(str::trim).collect::<Vec<_>>());
        rows.find(|cells| cells.first() == Some(&name)).unwrap_or_else(|| panic!("no {name} in {lines:#?}"))
    };
    for shard in ["rs0", "rs1", "rs2"].map(row) {
        assert!(shard[1] != "0" && shard[2] != "0", "{shard:?}");
    }
    for writes in ["Loaded before", "Inserts during moves", "Updates during moves"].map(row) {
        assert!(writes[1] != "0" && writes[1] == writes[2], "{writes:?}");
    }
}
