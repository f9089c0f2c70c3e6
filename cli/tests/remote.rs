//! The whole conformance suite, on the devices of two worker processes.

#[path = "cli/worker/process.rs"]
mod process;

use std::sync::LazyLock;

use process::Process;
use tindra::remote::Connector;
use tindra_testsuite::Suite;

fn main() -> std::process::ExitCode {
    // A usage error exits without dropping anything, so the workers start only with the first test.
    let workers = LazyLock::new(|| {
        [(); 2].map(|()| Process::start(&["--threads", "2", "--peer", "127.0.0.1:*"]))
    });
    // The suite's names alternate between the workers: `device0` and `device1`, or `from` and `to`.
    let suite = Suite::for_device(move |name| {
        let worker = usize::from(name.ends_with(['1', '3', 'm']));
        Connector::new()
            .device(&workers[worker].address)
            .expect("the worker is up")
            .with_name(name)
    });
    // Which steps fall back is the business of the CPU backend's own test.
    let suite = suite
        .with_fallback("operators::*")
        .with_fallback("shapes::*");
    suite
        .with_gap("*::Custom::*", "its code is in the client's process")
        .run()
}
