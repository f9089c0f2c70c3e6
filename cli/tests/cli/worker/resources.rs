//! A worker that is short of file descriptors.

use std::fs;
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use super::Process;
use crate::Folder;

const DESCRIPTORS: usize = 32;

/// The processor time that a process has used, in hundredths of a second.
fn ticks(process: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let after_name = status.rsplit_once(')').unwrap().1;
    let user_and_system = after_name.split_whitespace().skip(11).take(2);
    user_and_system
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

#[test]
fn a_worker_without_descriptors_rests_and_recovers() {
    let mut shell = Command::new("sh");
    let script = format!("ulimit -n {DESCRIPTORS} && exec \"$0\" \"$@\"");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_tindra")]);
    let worker = Process::start_by(shell, "127.0.0.1:0", &["--threads", "1"]);
    let connect = |_| TcpStream::connect(&worker.address).unwrap();
    let connections: Vec<_> = (0..2 * DESCRIPTORS).map(connect).collect();

    // A busy machine can only lower this, and spinning would take all 100.
    let before = ticks(worker.child.id());
    std::thread::sleep(Duration::from_secs(1));
    let used = ticks(worker.child.id()) - before;
    assert!(used < 20, "it used {used} ticks");

    drop(connections);
    Folder::new().succeeds(&format!("check relu --remote {}", worker.address));
}
