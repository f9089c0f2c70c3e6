//! The hash by which a profile knows its model. It is taken before any rewriting, which later
//! releases may change.

use std::io::{self, Read};

use tindra_ir::{Graph, Op, Result};
use xxhash_rust::xxh64::Xxh64;

const BUFFER_BYTES: usize = 1 << 20;

/// Changes with any byte.
pub fn of_bytes(mut source: impl Read) -> io::Result<String> {
    let mut hasher = Xxh64::new(0);
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    loop {
        let mut chunk = source.by_ref().take(BUFFER_BYTES as u64);
        if chunk.read_to_end(&mut buffer)? == 0 {
            break;
        }
        hasher.update(&buffer);
        buffer.clear();
    }
    Ok(to_hex(&hasher))
}

/// Changes with the text form, any tensor's name and any weight.
pub fn of_graph(graph: &Graph) -> Result<String> {
    let mut hasher = Xxh64::new(0);
    hasher.update(graph.to_string().as_bytes());
    feed_names_and_weights(graph, &mut hasher, &mut vec![0; BUFFER_BYTES])?;
    Ok(to_hex(&hasher))
}

fn feed_names_and_weights(graph: &Graph, hasher: &mut Xxh64, buffer: &mut [u8]) -> Result<()> {
    for value in graph.values() {
        hasher.update(graph.value_name(value).unwrap_or_default().as_bytes());
        // UTF-8 never has this byte, so it keeps the names apart.
        hasher.update(&[0xff]);
    }
    for node in graph.nodes() {
        if let Op::Constant(constant) = graph.op(node) {
            for start in (0..constant.byte_length()).step_by(BUFFER_BYTES) {
                let piece = &mut buffer[..BUFFER_BYTES.min(constant.byte_length() - start)];
                constant.read(start, piece)?;
                hasher.update(piece);
            }
        }
        for body in graph.op(node).bodies() {
            feed_names_and_weights(body, hasher, buffer)?;
        }
    }
    Ok(())
}

fn to_hex(hasher: &Xxh64) -> String {
    format!("{:016x}", hasher.digest())
}
