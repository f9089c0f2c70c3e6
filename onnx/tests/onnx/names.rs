//! What nodes go by after an import, which is how partitions files and the quantizer's exclusions
//! find them.

use tindra_ir::{Graph, Op};
use tindra_onnx::{ImportOptions, ModelFile, ModelLimits};

use crate::wire::{Field, Kind, Payload, encode};

fn text(number: u64, text: &str) -> Field {
    (number, Payload::Bytes(text.into()))
}

fn message(number: u64, fields: impl IntoIterator<Item = Field>) -> Field {
    (
        number,
        Payload::Message(Kind::Leaf, fields.into_iter().collect()),
    )
}

/// The fields of a node that is written as `name operator input output`.
fn node(words: &str) -> Vec<Field> {
    [3, 4, 1, 2]
        .into_iter()
        .zip(words.split(' '))
        .map(|(number, word)| text(number, word))
        .collect()
}

/// A function from `a` to `b`.
fn function(name: &str, nodes: &[&str]) -> Field {
    let nodes = nodes.iter().map(|words| message(7, node(words)));
    message(
        25,
        [text(1, name), text(4, "a"), text(5, "b")]
            .into_iter()
            .chain(nodes),
    )
}

/// A model from floats `x` to `y`.
fn model(nodes: impl IntoIterator<Item = Vec<Field>>, functions: &[Field]) -> ModelFile {
    let floats = message(2, [message(1, [(1, Payload::Number(1))])]);
    let ports = [
        message(11, [text(1, "x"), floats]),
        message(12, [text(1, "y")]),
    ];
    let graph = message(
        7,
        nodes.into_iter().map(|node| message(1, node)).chain(ports),
    );
    let fields = [&[graph, message(8, [(2, Payload::Number(18))])], functions].concat();
    ModelFile::from_bytes(encode(&fields), &ModelLimits::new()).unwrap()
}

#[test]
fn a_node_that_computes_nothing_keeps_its_names() {
    let seven = message(
        5,
        [
            text(1, "value_int"),
            (3, Payload::Number(7)),
            (20, Payload::Number(2)),
        ],
    );
    let constant = vec![
        text(3, "constant"),
        text(4, "Constant"),
        text(2, "k"),
        seven,
    ];
    let idle = [
        "alias Identity k l",
        "relu Relu x r",
        "copy Identity r c",
        "drop Dropout c d",
        "call Pass d y",
    ];
    let file = model(
        [constant].into_iter().chain(idle.map(node)),
        &[function("Pass", &["inner Identity a b"])],
    );
    let graph = file.import(&ImportOptions::new()).unwrap();
    let names = |node| {
        (
            graph.node_name(node).unwrap(),
            graph.value_name(graph.results(node)[0]).unwrap(),
        )
    };
    assert_eq!(
        graph.nodes().map(names).collect::<Vec<_>>(),
        [
            ("constant", "k"),
            ("alias", "l"),
            ("relu", "r"),
            ("copy", "c"),
            ("drop", "d"),
            ("call", "y")
        ]
    );
    let constants = |graph: &Graph| {
        graph
            .nodes()
            .filter(|&node| matches!(graph.op(node), Op::Constant(_)))
            .count()
    };
    assert_eq!(constants(&graph), 2);

    let rewritten = tindra_ir::rewrite(graph, &|_, _| None);
    assert_eq!(
        rewritten
            .nodes()
            .map(|node| rewritten.label(node))
            .collect::<Vec<_>>(),
        [Some("relu")]
    );
}

#[test]
fn the_nodes_of_a_function_go_by_its_caller() {
    let functions = [
        function(
            "Outer",
            &["first Neg a m", "second Inner m n", "third Neg n b"],
        ),
        function("Inner", &["deep Abs a b"]),
        function("Unused", &["never Exp a b"]),
    ];
    let file = model(["relu Relu x r", "call Outer r y"].map(node), &functions);
    let listed: Vec<_> = file.nodes().collect();
    assert_eq!(
        listed,
        [
            ("relu", "Relu"),
            ("call", "Abs"),
            ("call", "Inner"),
            ("call", "Neg"),
            ("call", "Outer")
        ]
    );
    let graph = file.import(&ImportOptions::new()).unwrap();
    assert!(
        graph
            .nodes()
            .all(|node| listed.contains(&(graph.label(node).unwrap(), graph.op(node).name())))
    );

    let endless = model(
        [node("call Again x y")],
        &[function("Again", &["inner Again a b"])],
    );
    assert_eq!(endless.nodes().collect::<Vec<_>>(), [("call", "Again")]);
}
