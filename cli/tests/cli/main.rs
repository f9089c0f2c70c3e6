//! The program as users call it.

mod bench;
mod check;
mod compatibility;
mod inspect;
mod plan;
mod quantize;
mod run;
mod table;
mod terminal;
#[cfg(unix)]
mod worker;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const DIGITS: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../examples/digits/digits.onnx"
);
const SEVEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/digits/seven.npy");

/// ONNX's numbers for element types.
const FLOAT: u8 = 1;
const INT32: u8 = 6;

/// A protobuf field of fewer than 128 bytes.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, bytes.len() as u8], bytes].concat()
}

/// A model in which `y` is a four-letter operator of `x`, three floats.
fn model(operator: &[u8; 4]) -> Vec<u8> {
    let start = b"\x08\x08\x42\x02\x10\x0d\x3a\x24\x0a\x0c\x0a\x01x\x12\x01y\x22\x04";
    [
        start,
        &operator[..],
        b"\x5a\x0f\x0a\x01x\x12\x0a\x0a\x08\x08\x01\x12\x04\x0a\x02\x08\x03\x62\x03\x0a\x01y",
    ]
    .concat()
}

/// A `.pb` file whose elements have these bits.
fn tensor(element_type: u8, shape: &[u8], elements: &[f32]) -> Vec<u8> {
    let bytes: Vec<u8> = elements.iter().flat_map(|x| x.to_le_bytes()).collect();
    [
        field(1, shape),
        vec![2 << 3, element_type],
        field(9, &bytes),
    ]
    .concat()
}

struct Folder(TempDir);

#[derive(Debug)]
struct Finished {
    status: Option<i32>,
    out: String,
    errors: String,
}

impl Folder {
    /// It holds `relu`, a case that passes.
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.case("relu", b"Relu", &tensor(FLOAT, &[3], &[0.0, 2.0, f32::NAN]));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap_or(Path::new(""))).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    fn case(&self, name: &str, operator: &[u8; 4], expected: &[u8]) {
        self.write(&format!("{name}/model.onnx"), model(operator));
        self.write(
            &format!("{name}/test_data_set_0/input_0.pb"),
            tensor(FLOAT, &[3], &[-1.0, 2.0, f32::NAN]),
        );
        self.write(&format!("{name}/test_data_set_0/output_0.pb"), expected);
    }

    /// Runs the program here. `DIGITS` and `SEVEN` stand for the example's files.
    fn tindra(&self, arguments: &str) -> Finished {
        let arguments = arguments
            .split(' ')
            .map(|word| word.replace("DIGITS", DIGITS).replace("SEVEN", SEVEN));
        let output = Command::new(env!("CARGO_BIN_EXE_tindra"))
            .current_dir(&self.0)
            .args(arguments)
            .output()
            .unwrap();
        let [out, errors] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Finished {
            status: output.status.code(),
            out,
            errors,
        }
    }

    #[track_caller]
    fn succeeds(&self, arguments: &str) -> String {
        let finished = self.tindra(arguments);
        assert_eq!(
            (finished.status, finished.errors.as_str()),
            (Some(0), ""),
            "{finished:?}"
        );
        finished.out
    }

    #[track_caller]
    fn fails(&self, arguments: &str, status: i32, words: &str) {
        let finished = self.tindra(arguments);
        assert_eq!(finished.status, Some(status), "{finished:?}");
        assert!(
            finished.errors.contains(words) || finished.out.contains(words),
            "{finished:?}"
        );
    }
}

#[test]
fn wrong_usage_has_status_2() {
    let folder = Folder::new();
    folder.fails("walk", 2, "walk");
    folder.fails("check", 2, "PATH");
    folder.fails("check relu --backend abacus", 2, "interpreter");
    folder.fails("check relu --device-memory lots", 2, "64MB");
    folder.fails("check relu --dim batch", 2, "batch=8");
    folder.fails("check relu --devices 0", 2, "--devices");
    folder.fails("bench relu --seconds NaN", 2, "seconds");
    folder.fails("check relu --remote nowhere", 2, "localhost:7100");
    folder.fails("check relu --tls-ca cert.pem", 2, "--remote");
    folder.fails("worker --listen 7100", 2, "localhost:7100");
    folder.fails("worker --listen 127.0.0.1:0 --peer nowhere", 2, "--peer");
    folder.fails("worker --listen 127.0.0.1:0 --threads 0", 2, "--threads");
}
