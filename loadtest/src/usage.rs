//! What another process has used so far, from Linux's `/proc`.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// User and system time of all its threads, ended ones included.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let ticks = cpu_ticks(&read(pid, "stat")?).context("no CPU times in /proc/PID/stat")?;
    Ok(Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
}

/// The most memory that it has had resident.
pub fn peak_memory_bytes(pid: u32) -> Result<u64> {
    bytes(&read(pid, "status")?, "VmHWM:").context("no VmHWM in /proc/PID/status; has the process ended?")
}

/// What it has resident now.
pub fn memory_bytes(pid: u32) -> Result<u64> {
    bytes(&read(pid, "status")?, "VmRSS:").context("no VmRSS in /proc/PID/status; has the process ended?")
}

fn read(pid: u32, file: &str) -> Result<String> {
    let path = format!("/proc/{pid}/{file}");
    fs::read_to_string(&path).with_context(|| format!("can't read {path}; the benchmarks need Linux"))
}

/// Fields 14 and 15. The second, the program's name in brackets, may itself hold spaces and brackets.
fn cpu_ticks(stat: &str) -> Option<u64> {
    let mut times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).map(str::parse::<u64>);
    Some(times.next()?.ok()? + times.next()?.ok()?)
}

fn bytes(status: &str, label: &str) -> Option<u64> {
    let line = status.lines().find_map(|line| line.strip_prefix(label))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_right_fields() {
        assert_eq!(cpu_ticks("7 (a) b) S 1 7 7 0 -1 4194304 90 0 0 0 120 34 5 6 20 0 1"), Some(154));
        assert_eq!(
            bytes("VmPeak:\t 9000 kB\nVmHWM:\t    2048 kB\nVmRSS:\t 10 kB\n", "VmHWM:"),
            Some(2 << 20)
        );
    }
}
