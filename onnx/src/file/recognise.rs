//! Tells what a file is if it is no ONNX model.

use super::source::Source;

/// The first bytes of what people most often have in hand when they think that they have a model.
const SIGNATURES: &[(&[u8], &str)] = &[
    (
        b"version https://git-lfs",
        "it is a Git LFS pointer; run `git lfs pull` to fetch the model",
    ),
    (
        b"<",
        "it looks like an HTML page; download the raw file instead",
    ),
    (b"{", "it looks like JSON"),
    (
        b"PK\x03\x04",
        "it is a zip archive, perhaps a PyTorch checkpoint; unpack it or export it to ONNX",
    ),
    (b"\x1f\x8b", "it is compressed with gzip; unpack it first"),
    (b"GGUF", "it is a GGUF file"),
    (b"\x93NUMPY", "it is a NumPy array"),
    (
        b"\x89HDF",
        "it is an HDF5 file, perhaps from Keras; export it to ONNX",
    ),
];

/// A sentence that says what the file is, if that shows in its first bytes.
pub fn other_format(source: &Source) -> Option<&'static str> {
    let mut head = vec![0; source.length.min(256) as usize];
    source.bytes.read_at(0, &mut head).ok()?;
    if head.is_empty() {
        return Some("it is empty");
    }

    let byte_order_mark = "\u{feff}".as_bytes();
    let text = head.strip_prefix(byte_order_mark).unwrap_or(&head);
    let text = text.trim_ascii_start();
    for (signature, description) in SIGNATURES {
        if text.starts_with(signature) {
            return Some(description);
        }
    }
    if head.get(4..8) == Some(b"ORTM") {
        return Some("it is in ONNX Runtime's own format; use the .onnx file");
    }
    let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    head.iter().all(is_text).then_some("it is text")
}
