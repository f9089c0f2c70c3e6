use std::fs;
use std::io::{Cursor, Write};

use tindra::ir::Op;
use tindra::onnx::{ExportOptions, export, load};

use crate::{DIGITS, Folder, SEVEN};

const QUANTIZE: &str = "quantize DIGITS --calibration samples";

/// A `.npz` file that holds the example's seven under this name, with its first pixel replaced.
fn sample(name: &str, first_pixel: f32) -> Vec<u8> {
    let mut array = fs::read(SEVEN).unwrap();
    let start = array.len() - 64 * 4;
    array[start..start + 4].copy_from_slice(&first_pixel.to_le_bytes());
    archive(name, &array)
}

fn archive(name: &str, array: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive
        .start_file(
            format!("{name}.npy"),
            zip::write::SimpleFileOptions::default(),
        )
        .unwrap();
    archive.write_all(array).unwrap();
    archive.finish().unwrap().into_inner()
}

fn with_samples() -> Folder {
    let folder = Folder::new();
    folder.write("samples/a.npz", sample("image", 0.0));
    folder.write("samples/b.npz", sample("image", 1.0));
    folder.write("samples/._b.npz", "left by another system");
    folder.write("samples/notes.txt", "no sample");
    folder
}

fn bytes(folder: &Folder, name: &str) -> Vec<u8> {
    fs::read(folder.path(name)).unwrap()
}

/// The labels of the layers whose weights are int8.
fn integer_layers(folder: &Folder, name: &str) -> Vec<String> {
    let graph = tindra::optimize(load(folder.path(name)).unwrap());
    let layers = graph
        .nodes()
        .filter(|&node| matches!(graph.op(node), Op::Conv(_) | Op::MatMul(_)));
    let is_integer = |&node: &_| {
        matches!(
            graph.definition(graph.operands(node)[1]),
            Some((Op::Dequantize(_), _))
        )
    };
    layers
        .filter(is_integer)
        .map(|node| graph.label(node).unwrap().to_owned())
        .collect()
}

#[test]
fn the_example_shrinks_and_still_reads_a_seven() {
    let folder = with_samples();
    let report = folder.succeeds(&format!("{QUANTIZE} --out int8.onnx"));
    for words in [
        "size ",
        "2 samples",
        "3 int8",
        "0.000000  digit",
        "  probabilities",
        "Conv node_conv2d_1",
    ] {
        assert!(report.contains(words), "{report}");
    }
    assert!(
        bytes(&folder, "int8.onnx").len() < fs::read(DIGITS).unwrap().len() * 2 / 5,
        "a tenth is names and nodes"
    );
    assert!(
        folder
            .succeeds("run int8.onnx --input SEVEN")
            .contains("= [7]")
    );
    assert_eq!(
        integer_layers(&folder, "int8.onnx"),
        ["node_conv2d", "node_conv2d_1", "node_linear"]
    );
}

#[test]
fn exclusions_go_by_the_names_in_the_file() {
    let folder = with_samples();
    folder.succeeds(&format!(
        "{QUANTIZE} --out int8.onnx --exclude-op Gemm,LSTM --exclude-node node_conv2d"
    ));
    assert_eq!(integer_layers(&folder, "int8.onnx"), ["node_conv2d_1"]);
    folder.fails(
        &format!("{QUANTIZE} --out no.onnx --exclude-op conv"),
        1,
        "\"conv\"",
    );
    folder.fails(
        &format!("{QUANTIZE} --out no.onnx --exclude-node stem"),
        1,
        "\"stem\"",
    );
    assert!(!folder.path("no.onnx").exists());
}

#[test]
fn a_limit_of_zero_keeps_every_layer_in_float() {
    let folder = with_samples();
    assert!(
        folder
            .succeeds(&format!("{QUANTIZE} --out int8.onnx --max-error 0"))
            .contains("3 float, to limit")
    );
    assert!(integer_layers(&folder, "int8.onnx").is_empty());
    folder.fails(
        &format!("{QUANTIZE} --out int8.onnx --max-error -1"),
        2,
        "0.02",
    );
    folder.fails("quantize DIGITS --out int8.onnx", 2, "--calibration");
}

#[test]
fn profiles_are_saved_reused_and_merged() {
    let folder = with_samples();
    assert!(
        folder
            .succeeds(&format!("{QUANTIZE} --out 1.onnx --profile both.json"))
            .contains("new profile")
    );
    assert!(
        folder
            .succeeds(&format!("{QUANTIZE} --out 2.onnx --profile both.json"))
            .contains("reused profile")
    );
    assert_eq!(bytes(&folder, "1.onnx"), bytes(&folder, "2.onnx"));

    for name in ["a", "b"] {
        folder.write(
            &format!("{name}/only.npz"),
            bytes(&folder, &format!("samples/{name}.npz")),
        );
        folder.succeeds(&format!(
            "quantize DIGITS --calibration {name} --out 3.onnx --profile {name}.json"
        ));
    }
    folder.succeeds(
        "quantize DIGITS --merge a.json --merge b.json --profile merged.json --out 3.onnx",
    );
    assert_eq!(bytes(&folder, "merged.json"), bytes(&folder, "both.json"));

    folder.fails(
        "quantize 1.onnx --profile both.json --out no.onnx",
        1,
        "\"both.json\": the profile is of another",
    );
    folder.fails(
        "quantize DIGITS --profile none.json --out no.onnx",
        1,
        "\"none.json\"",
    );
    folder.fails(
        &format!("{QUANTIZE} --profile samples/notes.txt --out no.onnx"),
        1,
        "not a whole profile",
    );
    assert!(!folder.path("no.onnx").exists());
}

/// The file must never be written again: it stands for the profiles that users keep.
#[test]
fn a_stored_profile_of_version_1_serves_every_layer() {
    let folder = Folder::new();
    folder.write("stored.json", include_str!("digits-profile-1.json"));
    let report = folder.succeeds("quantize DIGITS --profile stored.json --out int8.onnx");
    assert!(
        report
            .lines()
            .any(|line| line.split_whitespace().eq(["layers", "3", "int8"])),
        "{report}"
    );
}

#[test]
fn a_profile_is_refused_once_external_weights_change() {
    let folder = with_samples();
    let external = export(
        &load(DIGITS).unwrap(),
        &ExportOptions::new().with_largest_file(0),
    )
    .unwrap();
    external.save(folder.path("m.onnx")).unwrap();
    folder.succeeds("quantize m.onnx --calibration samples --profile m.json --out q.onnx");
    let mut weights = bytes(&folder, "m.onnx.data");
    weights[0] ^= 1;
    folder.write("m.onnx.data", weights);
    folder.fails(
        "quantize m.onnx --profile m.json --out q.onnx",
        1,
        "the profile is of another model",
    );
}

#[test]
fn a_bad_sample_is_named_and_nothing_is_written() {
    let folder = with_samples();
    folder.write("int8.onnx", "earlier");
    let mut misshapen = fs::read(SEVEN).unwrap();
    let shape = misshapen
        .windows(4)
        .position(|text| text == b"8, 8")
        .unwrap();
    misshapen[shape..shape + 4].copy_from_slice(b"16,4");
    for (sample, words) in [
        (sample("picture", 0.0), "input \"image\" is missing"),
        (sample("image", f32::NAN), "input \"image\" is not finite"),
        (
            archive("image", &misshapen),
            "input \"image\" has shape [1, 1, 16, 4]",
        ),
        (b"PK".to_vec(), "it is not a whole .npz file"),
    ] {
        folder.write("samples/c.npz", sample);
        folder.fails(
            &format!("{QUANTIZE} --out int8.onnx --profile p.json"),
            1,
            &format!("c.npz\": {words}"),
        );
    }
    folder.fails(
        "quantize DIGITS --calibration relu --out int8.onnx",
        1,
        "\"relu\" holds no .npz file",
    );
    folder.fails(
        "quantize DIGITS --calibration absent --out int8.onnx",
        1,
        "\"absent\"",
    );
    folder.fails(
        &format!("{QUANTIZE} --out absent/int8.onnx"),
        1,
        "absent/int8.onnx",
    );
    assert!(bytes(&folder, "int8.onnx") == b"earlier" && !folder.path("p.json").exists());
}

#[cfg(unix)]
#[test]
fn no_input_is_overwritten_under_any_name() {
    let folder = with_samples();
    let external = export(
        &load(DIGITS).unwrap(),
        &ExportOptions::new().with_largest_file(0),
    )
    .unwrap();
    external.save(folder.path("m.onnx")).unwrap();
    std::os::unix::fs::symlink("m.onnx", folder.path("soft")).unwrap();
    std::os::unix::fs::symlink(".", folder.path("here")).unwrap();
    fs::hard_link(folder.path("m.onnx.data"), folder.path("hard")).unwrap();
    let inputs = || ["m.onnx", "m.onnx.data", "samples/a.npz"].map(|name| bytes(&folder, name));
    let before = inputs();
    for path in [
        "m.onnx",
        "samples/../m.onnx",
        "soft",
        "here/m.onnx.data",
        "hard",
        "samples/a.npz",
    ] {
        for model in ["m.onnx", "soft"] {
            folder.fails(
                &format!("quantize {model} --calibration samples --out {path}"),
                1,
                "would overwrite",
            );
        }
        folder.fails(
            &format!("quantize m.onnx --calibration samples --out q.onnx --profile {path}"),
            1,
            path,
        );
    }
    folder.fails(
        "quantize m.onnx --calibration samples --out same --profile here/same",
        1,
        "would overwrite",
    );
    folder.succeeds("quantize m.onnx --calibration samples --out q.onnx");
    assert_eq!(inputs(), before);
}
