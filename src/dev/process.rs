//! Processes and folders that never outlive this process, however it ends.
//!
//! Each has a small shell that blocks on a pipe from us. The kernel closes the pipe even when we
//! are killed, or exit without running destructors, and the shell then cleans up.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// `exec` gives the program the shell's pid; the watcher left behind kills their process group.
const RUN_WATCHED: &str =
    r#"exec 3<&0; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&- </dev/null"#;

/// The pause lets the servers that write to the folder die first.
const REMOVE_LATER: &str = r#"read _; sleep 1; rm -rf -- "$1""#;

/// A child process that is killed when this value is dropped, or when this process ends.
#[derive(Debug)]
pub struct Process(Child);

impl Process {
    /// Runs `program` in a process group of its own, so that a terminal's Ctrl-C reaches only us.
    pub fn spawn(
        program: &Path,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
        stdout: impl Into<Stdio>,
        stderr: impl Into<Stdio>,
    ) -> io::Result<Self> {
        shell(RUN_WATCHED).arg(program).args(args).stdout(stdout).stderr(stderr).spawn().map(Self)
    }

    /// The program's process id.
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Freezes the program with SIGSTOP. Its connections stay open.
    pub fn pause(&self) -> io::Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), Signal::STOP)?)
    }

    /// Ends a [`pause`](Self::pause).
    pub fn resume(&self) -> io::Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), Signal::CONT)?)
    }

    /// How the program ended, if it has.
    pub fn exit_status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.0.try_wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A temporary folder that is removed when this value is dropped, or when this process ends.
#[derive(Debug)]
pub(super) struct Scratch {
    folder: TempDir,
    _remover: Process,
}

impl Scratch {
    pub(super) fn new() -> io::Result<Self> {
        let folder = TempDir::with_prefix("shardgate-")?;
        let remover =
            shell(REMOVE_LATER).arg(folder.path()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { folder, _remover: Process(remover) })
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script, "shardgate-watcher"]).stdin(Stdio::piped()).process_group(0);
    command
}
