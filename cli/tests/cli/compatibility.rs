//! What worked with release 0.1.0 still works. See `../release-0.1.0/README.md` for the files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{DIGITS, Folder};

fn released(name: &str) -> PathBuf {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.join("tests/release-0.1.0").join(name)
}

fn released_text(name: &str) -> String {
    fs::read_to_string(released(name)).unwrap()
}

#[test]
fn every_released_flag_and_value_is_accepted() {
    let folder = Folder::new();
    let commands = released_text("commands.txt");
    for command in commands.lines().filter(|line| !line.is_empty()) {
        // Wrong usage would have status 2. This gets as far as looking for its file.
        let finished = folder.tindra(command);
        let was_accepted = finished.status == Some(1) && finished.errors.contains("absent");
        assert!(was_accepted, "tindra {command}: {finished:?}");
    }
}

#[test]
fn help_and_version_keep_their_forms() {
    let folder = Folder::new();
    for flag in ["-V", "--version"] {
        assert!(folder.succeeds(flag).starts_with("tindra "));
    }
    for help in ["-h", "--help", "help"] {
        assert!(folder.succeeds(help).contains("Usage:"));
    }
    for command in [
        "run", "check", "bench", "inspect", "plan", "quantize", "worker",
    ] {
        for help in [
            format!("{command} -h"),
            format!("{command} --help"),
            format!("help {command}"),
        ] {
            assert!(folder.succeeds(&help).contains("Usage:"));
        }
    }
}

/// The types that occur at each path, such as `.partitions[].name`.
type FieldTypes = BTreeMap<String, BTreeSet<&'static str>>;

fn collect_types(value: &Value, path: &str, types: &mut FieldTypes) {
    let name = match value {
        Value::Null => "null",
        Value::Bool(_) => "bool",
        Value::Number(number) if number.is_f64() => "float",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(items) => {
            for item in items {
                collect_types(item, &format!("{path}[]"), types);
            }
            "array"
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                collect_types(field, &format!("{path}.{key}"), types);
            }
            "object"
        }
    };
    types.entry(path.to_owned()).or_default().insert(name);
}

/// Runs `command`, and compares its fields with those in the released output `name`. New fields
/// are allowed. Returns today's output and the released one.
#[track_caller]
fn assert_keeps_fields(folder: &Folder, command: &str, name: &str) -> [Value; 2] {
    let outputs = [folder.succeeds(command), released_text(name)];
    let [today, release] = outputs.map(|text| serde_json::from_str::<Value>(&text).unwrap());
    assert_eq!(today["version"], release["version"]);

    let [today_types, released_types] = [&today, &release].map(|output| {
        let mut types = FieldTypes::new();
        collect_types(output, "", &mut types);
        types
    });
    for (path, mut expected) in released_types {
        let Some(mut found) = today_types.get(&path).cloned() else {
            panic!("tindra {command} no longer prints {path}");
        };
        if path == ".peak_rss_mb" && !cfg!(target_os = "linux") {
            expected = BTreeSet::from(["null"]);
        }
        // Whether a step has a rate depends on the kernels and on the clock.
        if path.ends_with(".gflop_per_s") || path.ends_with(".gb_per_s") {
            expected.remove("null");
            found.remove("null");
        }
        assert_eq!(found, expected, "the type of {path} in tindra {command}");
    }
    [today, release]
}

#[test]
fn bench_keeps_its_json_fields() {
    let folder = Folder::new();
    let bench = "bench DIGITS --json --seconds 0 --threads 1";
    assert_keeps_fields(&folder, &format!("{bench} --profile"), "bench.json");
    let under = format!("{bench} --under DIGITS");
    assert_keeps_fields(&folder, &under, "bench-under.json");
}

#[test]
fn plan_keeps_its_json_fields_and_cuts_where_the_release_did() {
    let folder = Folder::new();
    folder.write("cut.json", released_text("partitions.json"));
    let command = "plan DIGITS --json --dim batch=4 --devices 3 --partitions cut.json";
    let [today, release] = assert_keeps_fields(&folder, command, "plan.json");
    for index in 0..2 {
        for key in ["name", "backend", "devices", "replication"] {
            assert_eq!(
                today["partitions"][index][key],
                release["partitions"][index][key]
            );
        }
    }
}

/// A folder in which `case` holds `model`, with the inputs and the released outputs in `answers`.
fn with_case(model: impl AsRef<Path>, answers: &str) -> Folder {
    let folder = Folder::new();
    folder.write("case/model.onnx", fs::read(model).unwrap());
    for entry in fs::read_dir(released(answers)).unwrap() {
        let entry = entry.unwrap();
        let name = format!("case/test_data_set_0/{}", entry.file_name().display());
        folder.write(&name, fs::read(entry.path()).unwrap());
    }
    folder
}

#[test]
fn a_released_partitions_file_gives_the_same_answers() {
    let folder = with_case(DIGITS, "digits");
    folder.write("cut.json", released_text("partitions.json"));
    folder.succeeds("check case --devices 3 --partitions cut.json");
}

#[test]
fn a_released_quantized_model_gives_the_same_answers() {
    let folder = with_case(released("digits-int8.onnx"), "digits-int8");
    folder.succeeds("check case --backend interpreter");
    // Integer kernels may round an activation to the neighbouring step.
    folder.write("case/data.json", r#"{"atol": 0.02}"#);
    folder.succeeds("check case --backend cpu");
}

#[test]
fn a_released_profile_gives_a_model_with_the_same_answers() {
    let folder = with_case(DIGITS, "digits-int8");
    folder.write("profile.json", include_str!("digits-profile-1.json"));
    folder
        .succeeds("quantize DIGITS --profile profile.json --method min-max --out case/model.onnx");
    folder.succeeds("check case --backend interpreter");
}

#[test]
fn a_released_model_in_our_own_domain_gives_the_same_answers() {
    let folder = with_case(released("own-domain.onnx"), "own-domain");
    assert!(
        folder
            .succeeds("inspect case/model.onnx")
            .contains("tindra 1")
    );
    for backend in ["interpreter", "cpu"] {
        folder.succeeds(&format!("check case --backend {backend}"));
    }
}
