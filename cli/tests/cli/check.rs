use crate::{FLOAT, Folder, INT32, tensor};

#[test]
fn a_right_case_passes_on_each_backend() {
    for flags in [
        "cpu",
        "interpreter",
        "cpu --no-optimize --threads 0",
        "cpu --devices 2 --saturate --slots 3",
    ] {
        let report = Folder::new().succeeds(&format!("check relu --backend {flags}"));
        assert_eq!(report, "pass relu\n1 passed, 0 failed, 0 skipped\n");
    }
}

#[test]
fn a_wrong_value_shape_or_type_fails() {
    let folder = Folder::new();
    for (expected, reason) in [
        (
            tensor(FLOAT, &[3], &[0.0, 2.01, f32::NAN]),
            "1 of 3 elements differ; the first, at [1], is 2.0, not 2.0",
        ),
        (tensor(FLOAT, &[3], &[0.0, 2.0, 1.0]), "is NaN, not 1"),
        (
            tensor(FLOAT, &[3], &[0.0, f32::INFINITY, f32::NAN]),
            "is 2.0, not inf",
        ),
        (
            tensor(FLOAT, &[1, 3], &[0.0, 2.0, f32::NAN]),
            "it has type f32[3], not f32[1, 3]",
        ),
        (
            tensor(INT32, &[3], &[0.0, 2.0, f32::NAN]),
            "it has type f32[3], not i32[3]",
        ),
    ] {
        folder.case("wrong", b"Relu", &expected);
        folder.fails("check wrong", 1, reason);
        folder.fails("check .", 1, "1 passed, 1 failed, 0 skipped");
    }
}

#[test]
fn every_data_set_and_every_output_counts() {
    let folder = Folder::new();
    folder.write(
        "relu/test_data_set_10/input_0.pb",
        tensor(FLOAT, &[3], &[1.0; 3]),
    );
    folder.fails(
        "check relu",
        1,
        "test_data_set_10: no file holds the expected output \"y\"",
    );
    folder.write("bare/model.onnx", crate::model(b"Relu"));
    folder.fails("check bare", 1, "has no folder test_data_set_0");
}

#[test]
fn a_case_can_state_its_tolerances() {
    let folder = Folder::new();
    folder.case("near", b"Relu", &tensor(FLOAT, &[3], &[0.0, 2.5, f32::NAN]));
    folder.write(
        "near/data.json",
        "\u{feff}{\"rtol\": 0, \"atol\": 0.5, \"url\": \"\"}\r\n",
    );
    folder.succeeds("check near");
    folder.write("near/data.json", r#"{"atol": 0.5, "relative_l2": 0.1}"#);
    folder.fails("check near", 1, "relative L2 error is 0.2000");
    folder.write("near/data.json", r#"{"atol": "0.5"}"#);
    folder.fails("check near", 1, "atol must be a number");
}

#[test]
fn an_unsupported_case_is_skipped_unless_it_is_named_or_alone() {
    let folder = Folder::new();
    folder.case("others/unknown", b"Zzzz", &[]);
    assert!(
        folder
            .succeeds("check .")
            .ends_with("1 passed, 0 failed, 1 skipped\n")
    );
    folder.fails("check relu others/unknown", 1, "Zzzz");
    folder.fails("check others", 1, "nothing passed");
    folder.fails("check absent", 1, "absent");
}
