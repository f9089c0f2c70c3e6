//! The hash by which a profile knows its model. It is taken before any rewriting, which later
//! releases may change.

use std::io::{self, Read};

use tindra_ir::{Graph, Op, Result};
use xxhash_rust::xxh64::Xxh64;

const BUFFER_BYTES: usize = 1 << 20;

/// Changes with any byte.
pub fn of_bytes(mut source: impl Read) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Xxh64::new(0), Vec::with_capacity(BUFFER_BYTES));
    while source
        .by_ref()
        .take(BUFFER_BYTES as u64)
        .read_to_end(&mut buffer)?
        > 0
    {
        hasher.update(&buffer);
        buffer.clear();
    }
    Ok(spell(&hasher))
}

/// Changes with the text form, any tensor's name and any weight.
pub fn of_graph(graph: &Graph) -> Result<String> {
    let mut hasher = Xxh64::new(0);
    hasher.update(graph.to_string().as_bytes());
    feed_names_and_weights(graph, &mut hasher, &mut vec![0; BUFFER_BYTES])?;
    Ok(spell(&hasher))
}

fn feed_names_and_weights(graph: &Graph, hasher: &mut Xxh64, buffer: &mut [u8]) -> Result<()> {
    for value in graph.values() {
        hasher.update(graph.value_name(value).unwrap_or_default().as_bytes());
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
        graph
            .op(node)
            .bodies()
            .into_iter()
            .try_for_each(|body| feed_names_and_weights(body, hasher, buffer))?;
    }
    Ok(())
}

fn spell(hasher: &Xxh64) -> String {
    format!("{:016x}", hasher.digest())
}
