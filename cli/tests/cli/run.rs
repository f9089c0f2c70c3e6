use std::fs;

use tindra::onnx::{ExportOptions, export, load};

use crate::{DIGITS, FLOAT, Folder, SEVEN, tensor};

#[test]
fn the_example_is_a_seven() {
    assert!(
        Folder::new()
            .succeeds("run DIGITS --input image=SEVEN")
            .starts_with("digit: i64[1] = [7]\n")
    );
}

#[test]
fn saved_outputs_can_be_read_back() {
    let folder = Folder::new();
    let summary = folder
        .succeeds("run relu/model.onnx --input x=relu/test_data_set_0/input_0.pb --out y.npz");
    assert_eq!(summary, "y: f32[3] = [0.0000, 2.0000, NaN]\n");
    let swapped = crate::model(b"Sqrt").into_iter().map(|byte| {
        if matches!(byte, b'x' | b'y') {
            byte ^ 1
        } else {
            byte
        }
    });
    folder.write("root.onnx", swapped.collect::<Vec<u8>>());
    assert_eq!(
        folder.succeeds("run root.onnx --input y.npz"),
        "x: f32[3] = [0.0000, 1.4142, NaN]\n"
    );
}

#[test]
fn bad_models_and_inputs_are_named() {
    let folder = Folder::new();
    folder.write("page.onnx", "<!DOCTYPE html>");
    folder.write("short.pb", tensor(FLOAT, &[2], &[1.0, 2.0]));
    folder.write("table.dat", "1,2,3\n");
    folder.write("kept.npz", "earlier results");
    for (arguments, words) in [
        ("absent.onnx", "error: cannot read \"absent.onnx\""),
        ("page.onnx", "not an ONNX model"),
        ("relu", "name the model in it"),
        (
            "DIGITS",
            "--input NAME=FILE.npy\n    image: f32[batch, 1, 8, 8]",
        ),
        (
            "DIGITS --input picture=SEVEN",
            "input \"picture\" does not exist; the model takes [\"image\"]",
        ),
        (
            "DIGITS --input image=absent.npy",
            "cannot read \"absent.npy\"",
        ),
        (
            "DIGITS --input image=table.dat",
            "not a .npy, .npz or .pb file",
        ),
        ("DIGITS --input image=table.csv", "saved as CSV"),
        (
            "DIGITS --input image=short.pb",
            "has shape [2], but the model takes [batch, 1, 8, 8]",
        ),
        ("DIGITS --input image=SEVEN --input SEVEN", "given twice"),
        (
            "DIGITS --input SEVEN --dim rows=3",
            "no input has an axis named rows; the model has [\"batch\"]",
        ),
        (
            "DIGITS --input SEVEN --dim batch=1 --device-memory 1kB",
            "1000",
        ),
    ] {
        folder.fails(&format!("run {arguments} --out kept.npz"), 1, words);
    }
    assert_eq!(
        fs::read(folder.path("kept.npz")).unwrap(),
        b"earlier results"
    );
    folder.fails("run DIGITS --input SEVEN --out absent/", 1, "names no file");
    folder.fails(
        "run DIGITS --input SEVEN --out absent/y.npz",
        1,
        "cannot write \"absent/y.npz\"",
    );
}

#[test]
fn no_result_takes_the_place_of_another_of_the_files() {
    let folder = Folder::new();
    let external = export(
        &load(DIGITS).unwrap(),
        &ExportOptions::new().with_largest_file(0),
    )
    .unwrap();
    external.save(folder.path("m.onnx")).unwrap();
    folder.write("x.npy", fs::read(SEVEN).unwrap());
    for path in ["m.onnx", "relu/../m.onnx.data"] {
        for command in [
            "run m.onnx --input x.npy --out",
            "run m.onnx --input x.npy --trace",
            "plan m.onnx --svg",
        ] {
            folder.fails(&format!("{command} {path}"), 1, "would overwrite");
        }
    }
    folder.fails(
        "run m.onnx --input image=x.npy --out x.npy",
        1,
        "would overwrite",
    );
    folder.fails(
        "run m.onnx --input x.npy --out same --trace ./same",
        1,
        "would overwrite",
    );
    assert!(
        folder
            .succeeds("run m.onnx --input x.npy")
            .contains("= [7]")
    );
}

#[cfg(target_os = "linux")]
#[test]
fn outputs_can_go_down_a_pipe() {
    let folder = Folder::new();
    folder.succeeds("run DIGITS --input SEVEN --out y.npz");
    let arguments = ["run", DIGITS, "--input", SEVEN, "--out", "/dev/stderr"];
    let piped = std::process::Command::new(env!("CARGO_BIN_EXE_tindra"))
        .args(arguments)
        .output()
        .unwrap();
    assert_eq!(piped.stderr, fs::read(folder.path("y.npz")).unwrap());
}

#[test]
fn a_wrong_element_type_names_both() {
    let folder = Folder::new();
    let mut doubles = fs::read(SEVEN).unwrap();
    let descr = doubles.windows(3).position(|text| text == b"<f4").unwrap();
    doubles[descr + 2] = b'8';
    doubles.extend([0; 64 * 4]);
    folder.write("doubles.npy", doubles);
    folder.fails(
        "run DIGITS --input doubles.npy",
        1,
        "input \"image\" has type f64, but the model takes f32",
    );
}

#[test]
fn a_trace_shows_the_queue_the_operators_and_their_threads() {
    let folder = Folder::new();
    folder.succeeds("run DIGITS --input SEVEN --trace trace.json --backend interpreter");
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&fs::read(folder.path("trace.json")).unwrap()).unwrap();
    for (name, phase) in [("queued", "X"), ("Conv", "X"), ("thread_name", "M")] {
        assert!(
            events
                .iter()
                .any(|event| event["name"] == name && event["ph"] == phase),
            "{name} is not in {events:?}"
        );
    }
}
