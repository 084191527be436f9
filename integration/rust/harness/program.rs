//! The proxy as a process of its own, which a test can kill or pause.

use std::fs::File;
use std::io::{BufRead, BufReader, PipeReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use shardgate::dev::Process;

use super::{Shards, eventually};

/// Dropping it sends SIGKILL.
pub struct Program {
    pub process: Process,
    pub address: SocketAddr,
    output: Option<BufReader<PipeReader>>,
}

impl Program {
    /// Returns once it serves.
    pub async fn serve(shards: &Shards, flags: &[String]) -> Self {
        Self::serve_at(shards, ([127, 0, 0, 1], 0).into(), flags).await
    }

    pub async fn serve_at(shards: &Shards, address: SocketAddr, flags: &[String]) -> Self {
        let flags = [flags, &[format!("--unique-ids={}", shards.settings().unique_ids)]].concat();
        Self::serve_from(Path::new(env!("CARGO_BIN_EXE_shardgate")), shards, address, &flags).await
    }

    /// Sends its log to a file.
    pub async fn serve_logging(shards: &Shards, flags: &[String], log: File) -> Self {
        let program = Path::new(env!("CARGO_BIN_EXE_shardgate"));
        let flags = [flags, &[format!("--unique-ids={}", shards.settings().unique_ids)]].concat();
        Self::spawn(program, shards, ([127, 0, 0, 1], 0).into(), &flags, log.into()).await
    }

    /// Runs another build of the proxy.
    pub async fn serve_from(program: &Path, shards: &Shards, address: SocketAddr, flags: &[String]) -> Self {
        Self::spawn(program, shards, address, flags, Stdio::null()).await
    }

    async fn spawn(
        program: &Path,
        shards: &Shards,
        address: SocketAddr,
        flags: &[String],
        log: Stdio,
    ) -> Self {
        let address = address.to_string();
        let (output, stdout) = std::io::pipe().unwrap();
        let uri = shards.sets[0].uri();
        let args = ["serve", "--listen", &address, "--backend", &uri];
        let args = args.into_iter().chain(flags.iter().map(String::as_str));
        let process = Process::spawn(program, args, stdout, log).unwrap();
        let (uri, output) = line_of(BufReader::new(output)).await;
        let host = uri.strip_prefix("mongodb://").and_then(|rest| rest.split('/').next());
        let address = host.and_then(|host| host.parse().ok()).unwrap_or_else(|| panic!("not a URI: {uri}"));
        Self { process, address, output: Some(output) }
    }

    /// Sends SIGTERM, and waits for a clean exit.
    pub async fn terminate(&mut self) {
        kill_process(Pid::from_raw(self.process.pid().cast_signed()).unwrap(), Signal::TERM).unwrap();
        eventually("the proxy has stopped", async || self.process.exit_status().unwrap().is_some()).await;
        assert!(self.process.exit_status().unwrap().unwrap().success());
    }

    /// The peak that a cgroup's cap would meet. An rlimit would also count what the allocator only reserves.
    #[cfg(target_os = "linux")]
    pub fn peak_memory_kib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.pid())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Waits until it has reached every place given with `--freeze-at`.
    pub async fn frozen(&mut self) {
        let (line, output) = line_of(self.output.take().unwrap()).await;
        assert_eq!(line, "frozen\n");
        self.output = Some(output);
    }
}

async fn line_of(mut output: BufReader<PipeReader>) -> (String, BufReader<PipeReader>) {
    let read = move || {
        let mut line = String::new();
        output.read_line(&mut line).unwrap();
        (line, output)
    };
    tokio::task::spawn_blocking(read).await.unwrap()
}
