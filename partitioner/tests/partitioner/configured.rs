use tindra_ir::{Builder, DType, Dim, Op, Symbol, Tensor, TensorType};
use tindra_partitioner::{
    BackendSpec, Config, DeviceSpec, Error, Mode, PartitionConfig, Partitioner, Plan, Source,
};

use crate::fixtures::{devices_of, logical_devices, node_counts, w4};

fn two() -> Config {
    Config::new(["first", "second"].map(PartitionConfig::new))
}

fn plan(config: Config) -> Result<Plan, Error> {
    devices_of(&[1 << 20; 2])
        .with_mode(Mode::Configured(config))
        .partition(w4())
}

fn from_json(partitions: &str) -> Result<Plan, Error> {
    plan(Config::from_json(&format!(
        r#"{{"version": 1, "partitions": [{partitions}]}}"#
    ))?)
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn a_bad_entry_is_named() {
    assert_says(
        plan(two().with_node("m0", 3)),
        "node \"m0\" is mapped to partition 3",
    );
    assert_says(
        plan(two().with_node("mm2", 0)),
        "no node \"mm2\"; did you mean \"m2\"?",
    );
}

#[test]
fn nodes_go_by_either_name_and_partitions_follow_their_producers() {
    let plan = plan(
        two()
            .with_node("m0", 1)
            .with_node("y1", 1)
            .with_node("m2", 1),
    )
    .unwrap();
    assert_eq!(
        (node_counts(&plan), plan.partitions()[0].outline().name()),
        (vec![3, 1], "second")
    );
    assert_eq!(
        plan.partitions()[1].inputs(),
        [Source::Output {
            partition: 0,
            output: 0
        }]
    );
    assert_eq!(
        plan.outputs(),
        [Source::Output {
            partition: 1,
            output: 0
        }]
    );
}

/// Every later release must read this file, which has every key, as it is.
#[test]
fn a_file_of_version_1_keeps_its_meaning() {
    let config = Config::from_json(include_str!("version-1.json")).unwrap();
    let plan = devices_of(&[1 << 20; 3])
        .with_mode(Mode::Configured(config))
        .partition(w4())
        .unwrap();
    let outlines = plan
        .partitions()
        .iter()
        .map(|partition| partition.outline());
    let settings: Vec<_> = outlines
        .map(|own| (own.name(), own.backend(), own.device(), own.replication()))
        .collect();
    assert_eq!(
        settings,
        [("stem", "cpu", Some("d2"), 1), ("rest", "cpu", None, 2)]
    );
    assert_eq!(
        (node_counts(&plan), logical_devices(&plan)),
        (vec![2, 2], vec![&[0][..], &[1, 2]])
    );
}

#[test]
fn a_node_goes_by_any_of_its_outputs() {
    let mut builder = Builder::new();
    let x = builder
        .input("x", TensorType::new(DType::F32, [3]))
        .unwrap();
    let mut body = Builder::new();
    let inner = body.input("x", TensorType::new(DType::F32, [3])).unwrap();
    ["a", "b"]
        .iter()
        .for_each(|name| body.output(name, inner).unwrap());
    let (body, condition) = (
        body.finish().unwrap(),
        builder.constant(Tensor::scalar(true)).unwrap(),
    );
    let pair = builder
        .node(
            Op::If {
                then: body.clone().into(),
                otherwise: body.into(),
            },
            &[condition, x],
        )
        .unwrap();
    let second = builder.graph().results(pair)[1];
    builder.name_value(second, "second");
    let y = builder.add(Op::Identity, &[second]).unwrap();
    builder.output("y", y).unwrap();

    let device = DeviceSpec::new("d", &BackendSpec::new("cpu"));
    let partitioner =
        Partitioner::new([device]).with_mode(Mode::Configured(two().with_node("second", 0)));
    assert_eq!(
        node_counts(&partitioner.partition(builder.finish().unwrap()).unwrap()),
        [1, 1]
    );
}

#[test]
fn bad_mappings_are_errors() {
    assert_says(
        plan(two()),
        "\"m0\" is mapped to no partition, and 2 partitions have no nodes",
    );
    assert_says(
        plan(two().with_node("m0", 0).with_node("m1", 1)),
        "\"m2\" is mapped to no partition",
    );
    assert_says(
        plan(two().with_node("m0", 0).with_node("y0", 1)),
        "mapped to both",
    );
    assert_eq!(
        plan(two().with_node("m1", 0)).unwrap_err(),
        Error::Cycle(vec!["first".into(), "second".into()])
    );
    let all = (0..4).fold(two(), |config, index| {
        config.with_node(&format!("m{index}"), 0)
    });
    assert_eq!(plan(all).unwrap_err(), Error::Isolated("second".into()));
}

#[test]
fn logical_devices_are_given_pinned_or_assigned() {
    let given = r#"
        {"name": "a", "nodes": ["m0"], "logical_devices": [0, 1], "replication": 2},
        {"name": "b"}
    "#;
    let plan = from_json(given).unwrap();
    assert_eq!(
        (
            logical_devices(&plan),
            plan.partitions()[0].outline().replication()
        ),
        (vec![&[0, 1][..], &[0]], 2)
    );

    let pinned = r#"{"name": "a", "nodes": ["m0"], "device": "d1"}, {"name": "b", "nodes": ["m1"]},
        {"name": "c", "device": "d1"}"#;
    assert_eq!(
        logical_devices(&from_json(pinned).unwrap()),
        [[0], [1], [0]]
    );
    let scarce = r#"{"name": "a", "nodes": ["m0"]}, {"name": "b", "nodes": ["m1"]}, {"name": "c"}"#;
    assert_eq!(
        logical_devices(&from_json(scarce).unwrap()),
        [[1], [1], [0]]
    );
}

#[test]
fn mistakes_in_a_file_suggest_the_nearest() {
    assert_says(
        from_json(r#"{"nmae": "a"}"#),
        "partitions[0]: there is no key \"nmae\"; did you mean \"name\"?",
    );
    assert_says(
        from_json(r#"{"name": "a", "backend": "cpy"}"#),
        "did you mean \"cpu\"?",
    );
    assert_says(
        from_json(r#"{"name": "a", "device": "dd1"}"#),
        "did you mean \"d1\"?",
    );
    assert_says(
        from_json(r#"{"name": "a", "replication": 0}"#),
        "\"a\" has replication 0",
    );
    assert_says(
        from_json(r#"{"name": "a", "logical_devices": [-1]}"#),
        "line 1",
    );
    assert_says(
        from_json(r#"{"name": "a", "logical_devices": [0, 0]}"#),
        "listed twice",
    );
    assert_says(
        from_json(r#"{"name": "a", "name": "b"}"#),
        "duplicate field",
    );
    assert_says(from_json(r#"{"name": "a"}, {"name": "a"}"#), "listed twice");
    assert_says(from_json(""), "no partitions");
    assert_says(
        Config::from_json(r#"{"version": 1, "partition": []}"#),
        "did you mean \"partitions\"?",
    );
    assert_says(
        Config::from_json(r#"{"version": 2, "partitions": 7}"#),
        "version 2",
    );
    assert_says(Config::from_json(r#"{"partitions": []}"#), "no version");
    assert_says(
        Config::from_json(&format!(r#"{{"a": {}"#, "[".repeat(100_000))),
        "malformed",
    );
}

#[test]
fn rewriting_respects_configured_cuts() {
    for (mode, expected) in [
        (Mode::Configured(two().with_node("m0", 0)), vec![2, 6]),
        (Mode::Balanced, vec![8]),
    ] {
        let mut seen = Vec::new();
        let rewrite = |graph: tindra_ir::Graph| {
            seen.push(graph.nodes().len());
            Ok(graph)
        };
        devices_of(&[1 << 20; 2])
            .with_mode(mode)
            .partition_with(w4(), rewrite)
            .unwrap();
        assert_eq!(seen, expected);
    }
}

#[test]
fn sizes_are_remade_beyond_a_cut() {
    let mut builder = Builder::new();
    let x = builder
        .input(
            "x",
            TensorType::new(DType::F32, [Dim::symbol("a"), Dim::symbol("b")]),
        )
        .unwrap();
    let (shape, flat) = (
        builder.add(Op::Shape, &[x]).unwrap(),
        builder.reshape(x, &[(-1).into()]).unwrap(),
    );
    let back = builder
        .add(Op::Reshape { zero_copies: false }, &[flat, shape])
        .unwrap();
    builder.name_value(back, "back");
    builder.output("y", back).unwrap();
    let graph = builder.finish().unwrap();

    let device = DeviceSpec::new("d", &BackendSpec::new("cpu"));
    let mode = Mode::Configured(two().with_node("back", 1));
    let plan = Partitioner::new([device])
        .with_mode(mode)
        .partition(graph.clone())
        .unwrap();
    let [a, b] = ["a", "b"].map(|name| Source::Size(Symbol::named(name)));
    assert_eq!(
        plan.partitions()[1].inputs(),
        [
            Source::Output {
                partition: 0,
                output: 0
            },
            a,
            b
        ]
    );
    assert_eq!(
        plan.partitions()[1].graph().signature().outputs(),
        graph.signature().outputs()
    );
}
