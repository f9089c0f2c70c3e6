//! Generates the messages and the service of the protocol, and keeps their descriptors, through
//! which `config.pbtxt` is read and JSON is written.

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["inference.proto"], ["proto"])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), files.encode_to_vec())?;
    Ok(tonic_prost_build::configure()
        .build_client(false)
        .bytes(".")
        .btree_map(".")
        .codec_path("crate::grpc::codec::BoundedCodec")
        .compile_fds(files)?)
}
