use serde_json::{Value, json};

use crate::Folder;

fn plan(folder: &Folder, flags: &str) -> Value {
    serde_json::from_str(&folder.succeeds(&format!("plan DIGITS --json {flags}"))).unwrap()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn the_arena_follows_the_sizes_and_stays_near_the_peak() {
    let folder = Folder::new();
    let [small, large] = ["--dim batch=8", "--dim batch=64"].map(|flags| plan(&folder, flags));
    assert!(number(&small["arena_bytes"]) < number(&large["arena_bytes"]));
    let (arena, peak) = (
        number(&large["arena_bytes"]),
        number(&large["peak_live_bytes"]),
    );
    assert!(peak <= arena && arena <= peak * 105 / 100, "{large}");
    let partition = &large["partitions"][0];
    assert!(number(&partition["bytes"]) > arena + number(&partition["constant_bytes"]));
}

#[test]
fn a_missing_size_is_noted_or_refused() {
    let folder = Folder::new();
    folder.fails("plan DIGITS", 0, "planning for size 1 of batch");
    folder.fails("plan DIGITS --device-memory 1GB", 1, "\"batch\"");
    folder.fails(
        "plan DIGITS --device-memory 100 --dim batch=1",
        1,
        "the limit is 100;",
    );
}

#[test]
fn a_configured_cut_is_shown_with_its_bytes() {
    let folder = Folder::new();
    let partitions = json!([
        {"name": "<head>", "nodes": ["linear", "digit", "probabilities"]},
        {"name": "body"},
    ]);
    folder.write(
        "cut.json",
        json!({"version": 1, "partitions": partitions}).to_string(),
    );
    let plan = plan(
        &folder,
        "--dim batch=2 --devices 2 --partitions cut.json --svg plan.svg",
    );
    let (body, head) = (&plan["partitions"][0], &plan["partitions"][1]);
    assert_ne!(body["devices"], head["devices"]);
    assert_eq!(
        head["receives"],
        json!([{"from": "body", "tensors": ["view"], "bytes": 2 * 512 * 4}])
    );
    assert!(
        std::fs::read_to_string(folder.path("plan.svg"))
            .unwrap()
            .contains(">&lt;head&gt;</text>")
    );

    folder.write(
        "typo.json",
        r#"{"version": 1, "partitions": [{"name": "a", "nodes": ["liner"]}, {"name": "b"}]}"#,
    );
    folder.fails(
        "plan DIGITS --partitions typo.json",
        1,
        "did you mean \"linear\"?",
    );
}
