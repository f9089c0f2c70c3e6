use serde_json::Value;

use crate::Folder;

fn figures(arguments: &str) -> Value {
    let printed = Folder::new().succeeds(&format!("bench {arguments} --seconds 0 --json"));
    let figures: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(figures["version"], 1);
    figures
}

#[test]
fn a_case_or_a_model_alone_is_timed() {
    for subject in ["relu", "DIGITS --dim batch=3"] {
        let figures = figures(subject);
        assert!(
            ["median_ms", "p99_ms", "first_result_ms"]
                .iter()
                .all(|field| figures[field].as_f64() > Some(0.0))
        );
        assert_eq!(
            figures["peak_rss_mb"].is_number(),
            cfg!(target_os = "linux")
        );
    }
}

#[test]
fn a_profile_counts_each_kind_of_step() {
    let figures = figures("DIGITS --backend interpreter --profile");
    let kinds = figures["profile"]["operators"].as_array().unwrap();
    assert_eq!(
        kinds
            .iter()
            .find(|kind| kind["operator"] == "Conv")
            .unwrap()["calls"],
        2.0
    );
    assert!(
        Folder::new()
            .succeeds("bench DIGITS --seconds 0 --profile")
            .contains("GFLOP/s")
    );
}

#[test]
fn contention_has_the_fields_of_the_peer_script() {
    let figures = figures("relu --under relu");
    for field in [
        "/idle_ms/p50",
        "/idle_ms/p99",
        "/loaded_ms/p50",
        "/loaded_ms/p99",
        "/bulk_shared_per_s",
    ] {
        assert!(
            figures.pointer(field).and_then(Value::as_f64) > Some(0.0),
            "{figures}"
        );
    }
    assert!(figures["bulk_alone_per_s"].is_number());
}

#[test]
fn the_instruction_set_is_chosen_and_named() {
    assert_eq!(
        figures("DIGITS")["instructions"],
        tindra::cpu::InstructionSet::available()[0].name()
    );
    assert_eq!(
        figures("DIGITS --instructions Portable")["instructions"],
        "portable"
    );
    assert_eq!(
        figures("DIGITS --backend interpreter")["instructions"],
        Value::Null
    );

    let folder = Folder::new();
    for command in ["bench DIGITS --seconds 0", "inspect DIGITS"] {
        assert!(
            folder
                .succeeds(&format!("{command} --instructions portable"))
                .contains("instructions: portable\n")
        );
    }
    let unknown = folder.tindra("bench DIGITS --instructions mmx");
    assert!(
        unknown.status == Some(2) && unknown.errors.contains("portable"),
        "{unknown:?}"
    );
    let pointless = folder.tindra("bench DIGITS --backend interpreter --instructions portable");
    assert!(
        pointless.status == Some(1) && pointless.errors.contains("only for the cpu backend"),
        "{pointless:?}"
    );
}
