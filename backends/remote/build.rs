//! Generates the messages and services of the protocol.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["tindra/worker/v1/worker.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure()
        .bytes(".")
        .compile_fds(files)?)
}
