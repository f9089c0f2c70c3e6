//! This is a process of its own, because it counts threads.
#![cfg(target_os = "linux")]

use ort::environment::GlobalThreadPoolOptions;
use ort::session::Session;

const DIGITS: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../examples/digits/digits.onnx"
);

#[test]
fn a_global_limit_on_threads_holds() {
    ort::set_api(tindra_ort::api());
    let one_thread = GlobalThreadPoolOptions::default()
        .with_intra_threads(1)
        .unwrap();
    let environment = ort::init()
        .with_global_thread_pool(one_thread)
        .build()
        .unwrap();
    let count_threads = || std::fs::read_dir("/proc/self/task").unwrap().count();

    let before = count_threads();
    let _host = tindra::Model::builder().threads(1).load(DIGITS).unwrap();
    let for_one = count_threads() - before;
    let _session = Session::builder(&environment)
        .unwrap()
        .commit_from_file(DIGITS)
        .unwrap();
    assert_eq!(count_threads(), before + 2 * for_one);
}
