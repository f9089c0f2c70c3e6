use std::thread;

use tindra::onnx::{ModelFile, ModelLimits};
use tindra::{Context, Error, Interpreter, Model, ModelBuilder, RunOptions, Tensor};

type Vectors<'a> = [(&'static str, &'a [f32])];

fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let length = bytes.as_ref().len();
    [
        &[number << 3 | 2, length as u8 | 0x80, (length >> 7) as u8],
        bytes.as_ref(),
    ]
    .concat()
}

/// `y = operator(-a, b, c, d, e)` on vectors of length `n`, where `c`, `d` and `e` default to
/// `[100]`.
fn file(operator: &str) -> Vec<u8> {
    let vector = |name: &str, size: &str| {
        let tensor = [&[0x08, 1][..], &field(2, field(1, field(2, size)))].concat();
        field(11, [field(1, name), field(2, field(1, tensor))].concat())
    };
    let default = |name: &str| {
        field(
            5,
            [
                &[0x08, 1, 0x10, 1][..],
                &field(8, name),
                &field(9, 100f32.to_le_bytes()),
            ]
            .concat(),
        )
    };
    let axis = if operator == "Concat" {
        field(5, [field(1, "axis"), vec![0x18, 0, 0xa0, 1, 2]].concat())
    } else {
        Vec::new()
    };
    let operands = ["minus_a", "b", "c", "d", "e"]
        .map(|name| field(1, name))
        .concat();
    let graph = [
        field(
            1,
            [field(1, "a"), field(2, "minus_a"), field(4, "Neg")].concat(),
        ),
        field(
            1,
            [operands, field(2, "y"), field(4, operator), axis].concat(),
        ),
        ["c", "d", "e"].map(default).concat(),
        [("a", "n"), ("b", "n"), ("c", "n"), ("d", "k"), ("e", "l")]
            .map(|(name, size)| vector(name, size))
            .concat(),
        field(12, field(1, "y")),
    ];
    [
        vec![0x08, 8],
        field(8, [0x10, 13]),
        field(2, "tests"),
        field(7, graph.concat()),
    ]
    .concat()
}

/// The model gets a host of its own, whose networks can be counted.
fn load(operator: &str, builder: ModelBuilder) -> Model {
    builder
        .threads(1)
        .load_file(ModelFile::from_bytes(file(operator), &ModelLimits::default()).unwrap())
        .unwrap()
}

fn inputs(vectors: &Vectors<'_>) -> Vec<(&'static str, Tensor)> {
    vectors
        .iter()
        .map(|(name, elements)| (*name, Tensor::vector(elements.to_vec())))
        .collect()
}

fn run(model: &Model, vectors: &Vectors<'_>) -> tindra::Result<Vec<f32>> {
    Ok(model.run(inputs(vectors))?.take("y")?.into_vec()?)
}

#[test]
fn a_model_tells_what_it_is_and_exposes_what_is_asked() {
    let model = load(
        "Sum",
        Model::builder()
            .expose("minus_a")
            .backend(Interpreter::new()),
    );
    assert_eq!(
        model
            .inputs()
            .iter()
            .map(|port| port.name())
            .collect::<Vec<_>>(),
        ["a", "b"]
    );
    assert_eq!(
        model.inputs_with_defaults().collect::<Vec<_>>(),
        ["c", "d", "e"]
    );
    assert_eq!(model.outputs()[0].ty().to_string(), "f32[n]");
    assert_eq!(model.metadata().producer(), "tests");
    let outputs = model.run(inputs(&[("a", &[1.0]), ("b", &[3.0])])).unwrap();
    assert_eq!(
        outputs.get("minus_a").unwrap(),
        &Tensor::vector(vec![-1.0f32])
    );
    assert!(
        outputs
            .get("z")
            .unwrap_err()
            .to_string()
            .contains("minus_a")
    );
}

#[test]
fn more_threads_than_the_queue_holds_all_get_their_answers() {
    let model = Model::from_bytes(file("Sum")).unwrap();
    thread::scope(|scope| {
        for number in (0..200u8).map(f32::from) {
            let model = &model;
            scope.spawn(move || {
                assert_eq!(
                    run(model, &[("a", &[0.0]), ("b", &[number])]),
                    Ok(vec![300.0 + number])
                )
            });
        }
    });
}

#[test]
fn both_assumptions_can_be_broken_alone_or_together() {
    let model = load("Concat", Model::builder());
    let ends = [100.0, 100.0];
    let cases: [(&Vectors<'_>, &[f32]); 3] = [
        (
            &[("a", &[1.0]), ("b", &[2.0, 3.0])],
            &[-1.0, 2.0, 3.0, 100.0],
        ),
        (
            &[("a", &[1.0]), ("b", &[2.0]), ("c", &[3.0])],
            &[-1.0, 2.0, 3.0],
        ),
        (
            &[("a", &[1.0]), ("b", &[2.0]), ("c", &[3.0, 4.0])],
            &[-1.0, 2.0, 3.0, 4.0],
        ),
    ];
    for (given, start) in cases {
        let expected = [start, &ends].concat();
        assert_eq!(run(&model, given).unwrap(), expected);
        let pending = model
            .submit(Context::from_iter(inputs(given)), &RunOptions::new())
            .unwrap();
        let context = pending.wait().into_result().unwrap();
        assert_eq!(
            context.output("y").unwrap(),
            &Tensor::vector(expected).into()
        );
    }
}

#[test]
fn a_disagreement_that_the_model_cannot_take_is_named() {
    let error = run(
        &load("Sum", Model::builder()),
        &[("a", &[1.0; 2]), ("b", &[1.0; 3])],
    )
    .unwrap_err();
    assert!(matches!(error, Error::Disagreement { .. }), "{error}");
    assert!(
        error
            .to_string()
            .starts_with("input \"b\" has \"n\" = 3, but an earlier"),
        "{error}"
    );
}

#[test]
fn a_bound_holds_in_every_variant() {
    let model = load("Concat", Model::builder().dim("n", 2));
    assert_eq!(
        run(&model, &[("a", &[1.0]), ("b", &[1.0; 2])])
            .unwrap()
            .len(),
        6
    );
    assert!(
        run(&model, &[("a", &[1.0]), ("b", &[1.0; 3])])
            .unwrap_err()
            .to_string()
            .contains("at most 2")
    );
}

#[test]
fn variants_are_few_and_go_with_the_last_clone() {
    let model = load("Sum", Model::builder());
    for subset in 0..8u8 {
        let mut given: Vec<(&str, &[f32])> = vec![("a", &[0.0]), ("b", &[0.0])];
        given.extend(
            (0..3)
                .filter(|bit| subset >> bit & 1 == 1)
                .map(|bit| (["c", "d", "e"][bit], &[1.0f32][..])),
        );
        assert_eq!(
            run(&model, &given).unwrap(),
            [300.0 - 99.0 * subset.count_ones() as f32]
        );
    }
    let (host, clone) = (model.host().clone(), model.clone());
    drop(model);
    assert_eq!(host.networks().len(), 5);
    drop(clone);
    assert!(host.networks().is_empty());
}

#[test]
fn a_host_cannot_be_given_threads() {
    let host = load("Sum", Model::builder()).host().clone();
    let file = ModelFile::from_bytes(file("Sum"), &ModelLimits::default()).unwrap();
    assert!(
        Model::builder()
            .host(&host)
            .threads(2)
            .load_file(file)
            .unwrap_err()
            .to_string()
            .contains("set them there")
    );
}
