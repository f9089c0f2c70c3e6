use crate::Folder;

#[test]
fn a_model_is_described() {
    let folder = Folder::new();
    let summary = folder.succeeds("inspect DIGITS");
    for line in [
        "  image: f32[batch, 1, 8, 8]",
        "  probabilities: f32[batch, 10]",
        "          9930 f32",
        "       2 Conv",
        "batching: yes, its rows are independent",
    ] {
        assert!(summary.lines().any(|found| found == line), "{summary}");
    }
    assert!(
        folder
            .succeeds("inspect relu/model.onnx --ir")
            .contains("%0 = Relu %x: f32[3]")
    );
    assert!(
        folder
            .succeeds("inspect relu/model.onnx --dot")
            .contains("i0 -> n0")
    );
}

#[test]
fn what_is_unsupported_is_listed_and_cannot_steer_the_terminal() {
    let folder = Folder::new();
    folder.write("odd.onnx", crate::model(b"\x1b[2J"));
    let finished = folder.tindra("inspect odd.onnx");
    assert_eq!(finished.status, Some(1));
    assert!(
        finished.out.contains("unsupported:\n")
            && finished.out.contains("[2J")
            && !finished.out.contains('\x1b')
    );
}
