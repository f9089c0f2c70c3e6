//! `tindra worker` and `--remote`, with real processes.

mod faults;
mod process;
#[cfg(target_os = "linux")]
mod resources;

use process::Process;

use crate::Folder;

#[test]
fn commands_run_on_workers() {
    let (folder, worker) = (Folder::new(), Process::start(&["--devices", "2"]));
    let remote = format!("--remote {}", worker.address);
    assert!(
        folder
            .succeeds(&format!("check relu {remote}"))
            .contains("1 passed")
    );
    let local = folder.succeeds("run DIGITS --input SEVEN");
    assert_eq!(
        folder.succeeds(&format!("run DIGITS --input SEVEN {remote}")),
        local
    );
    assert_eq!(
        folder.succeeds(&format!(
            "run DIGITS --input SEVEN {remote} --balance --peer-transfers"
        )),
        local
    );
    assert!(
        folder
            .succeeds(&format!("plan DIGITS {remote} --saturate --dim batch=1"))
            .contains(&format!("{}/cpu1", worker.address))
    );
    folder.fails(&format!("check relu {remote} --devices 2"), 2, "--devices");
}

#[test]
fn a_model_too_large_for_one_worker_runs_on_two() {
    let folder = Folder::new();
    let plan = folder.succeeds("plan DIGITS --dim batch=1 --slots 1 --json");
    let whole = serde_json::from_str::<serde_json::Value>(&plan).unwrap()["partitions"][0]["bytes"]
        .as_u64()
        .unwrap();
    let memory = (whole - 1).to_string();
    let [a, b] =
        [(); 2].map(|()| Process::start(&["--device-memory", &memory, "--peer", "127.0.0.1:*"]));
    let on_one = format!(
        "run DIGITS --input SEVEN --dim batch=1 --slots 1 --remote {}",
        a.address
    );
    folder.fails(&on_one, 1, "memory");
    for transfers in ["", " --peer-transfers"] {
        let on_two = folder.succeeds(&format!("{on_one} --remote {}{transfers}", b.address));
        assert_eq!(on_two, folder.succeeds("run DIGITS --input SEVEN"));
    }
}

#[test]
fn a_worker_with_tls_and_a_token_serves_nobody_without_them() {
    let folder = Folder::new();
    let [ours, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    folder.write("cert", ours.cert.pem());
    folder.write("key", ours.signing_key.serialize_pem());
    folder.write("other", other.cert.pem());
    folder.write("token", "the-right-token-of-this-test\n");
    folder.write("wrong", "the-wrong-token-of-this-test\n");
    let [cert, key, token] =
        ["cert", "key", "token"].map(|name| folder.path(name).display().to_string());
    let flags = [
        "--tls-cert",
        &cert,
        "--tls-key",
        &key,
        "--token-file",
        &token,
        "--tls-ca",
        &cert,
    ];
    let [a, b] =
        [(); 2].map(|()| Process::start(&[&flags[..], &["--peer", "127.0.0.1:*"]].concat()));

    let check = format!("check relu --remote {}", a.address);
    folder.fails(
        &format!("{check} --tls-ca cert --token-file wrong"),
        1,
        "the token is wrong",
    );
    folder.fails(&format!("{check} --tls-ca cert"), 1, "needs a token");
    folder.fails(
        &format!("{check} --tls-ca other --token-file token"),
        1,
        "certificate",
    );
    folder.fails(
        &format!("{check} --token-file token"),
        1,
        &format!("cannot reach worker {}", a.address),
    );
    let both = format!(
        "--remote {} --remote {} --tls-ca cert --token-file token",
        a.address, b.address
    );
    let secured = folder.succeeds(&format!(
        "run DIGITS --input SEVEN {both} --balance --peer-transfers"
    ));
    assert_eq!(secured, folder.succeeds("run DIGITS --input SEVEN"));
}
