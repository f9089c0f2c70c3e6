//! What surrounds the operators: ports, names, sizes, nested graphs, and what cannot be written.

use std::sync::Arc;

use tindra_ir::DType::{Bool, F32, I8, I32, I64};
use tindra_ir::op::*;
use tindra_ir::{Builder, Dim, Fact, Graph, Op, Tensor, TensorType, Type, Value, ValueId};
use tindra_onnx::{Error, ExportOptions, ImportOptions, ModelFile, ModelLimits, export};

use super::{assert_survives, exported, finish, rewritten, round_trip, run};

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn floats(shape: &[usize]) -> Tensor {
    Tensor::from_vec(
        shape,
        (0..shape.iter().product())
            .map(|k: usize| k as f32 - 2.0)
            .collect(),
    )
    .unwrap()
}

fn random_size(random: &mut fastrand::Rng, symbols: &[Dim], depth: usize) -> Dim {
    if depth == 0 {
        return if random.u8(..3) == 0 {
            random.i64(-3..9).into()
        } else {
            random.choice(symbols).unwrap().clone()
        };
    }
    let [a, b] =
        [random.usize(..depth), depth - 1].map(|depth| random_size(random, symbols, depth));
    match random.u8(..8) {
        0 => a + b,
        1 => a - b,
        2 => a * b,
        3 => a.div_floor(&random.i64(2..5).into()),
        4 => a.div_floor(&(b.greater(&0.into()) + 1)),
        5 => a.lesser(&b),
        6 => a.greater(&b),
        _ => symbols[0].broadcast(&symbols[1]).unwrap() + a,
    }
}

#[test]
fn any_size_survives_as_an_input_and_as_a_value() -> Outcome {
    let symbols = ["past", "a \"b\" + \\\n\u{200b}", "?", "", "div"].map(Dim::symbol);
    for seed in 0..100 {
        let size = random_size(&mut fastrand::Rng::with_seed(seed), &symbols, 3);
        let start = || {
            let mut builder = Builder::new();
            builder
                .input(
                    "sizes",
                    TensorType::new(F32, symbols.iter().cloned().chain([0.into()])),
                )
                .map(|_| builder)
        };
        let mut builder = start()?;
        builder.input("x", TensorType::new(F32, [size.greater(&0.into())]))?;
        let one = builder.ints(&[1])?;
        round_trip(&finish(builder, &[one]));

        let mut builder = start()?;
        let listed = builder.add(Op::Dims(Dims::vector(&[3.into(), size.clone()])), &[])?;
        let single = builder.add(Op::Dims(Dims::scalar(size.clone())), &[])?;
        let graph = finish(builder, &[listed, single]);
        assert_survives(&graph, &[floats(&[1, 7, 2, 5, 3, 0]).into()]);
        let back = rewritten(round_trip(&graph));
        assert_eq!(
            back.fact(back.outputs()[1]).elements(),
            Some(vec![size]),
            "seed {seed}"
        );
        assert_eq!(back.nodes().len(), 2, "{back}");
    }
    Ok(())
}

#[test]
fn ports_and_names_are_kept_however_they_repeat() -> Outcome {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::new(F32, [2]))?;
    builder.input("unused", Type::Optional(Box::new(Type::Sequence(I8))))?;
    let mut last = x;
    for name in ["x", "twin", "twin", "Erf", "y", ""] {
        last = builder.unary(UnaryOp::Gelu, last)?;
        builder.name_value(last, name);
        builder.name_node(builder.graph().producer(last).unwrap(), "layer");
    }
    let constant = builder.constant(floats(&[2]))?;
    for (name, value) in [
        ("x", x),
        ("copy", x),
        ("y", last),
        ("again", last),
        ("constant", constant),
    ] {
        builder.output(name, value)?;
    }
    let graph = builder.finish()?;
    let inputs = [floats(&[2]).into(), Value::None];
    assert_survives(&graph, &inputs);

    let back = rewritten(
        exported(&graph).import(
            &ImportOptions::new()
                .with_exposed("twin")
                .with_exposed("Erf"),
        )?,
    );
    let named = |name: &str| {
        back.named_outputs()
            .find(|(port, _)| port.name() == name)
            .unwrap()
            .1
    };
    let layers: Vec<_> = back
        .nodes()
        .filter(|&node| *back.op(node) == Op::Unary(UnaryOp::Gelu))
        .collect();
    assert_eq!(
        [named("twin"), named("Erf")],
        [1, 3].map(|layer| back.results(layers[layer])[0])
    );
    assert_eq!(back.node_name(layers[0]), Some("layer"));
    assert!(
        exported(&graph)
            .nodes()
            .any(|node| node == ("layer", "Mul"))
    );
    Ok(())
}

#[test]
fn what_no_model_can_hold_is_refused_by_name() -> Outcome {
    let refusal = |probes: bool, output: &str| {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorType::new(F32, [2])).unwrap();
        if probes {
            let probe = builder.node(Op::Probe(Probe::new(|_| {})), &[x]).unwrap();
            builder.name_node(probe, "watch");
        }
        let y = builder.unary(UnaryOp::Neg, x).unwrap();
        builder.output(output, y).unwrap();
        match export(&builder.finish().unwrap(), &ExportOptions::new()) {
            Err(Error::Unexportable(reason)) => reason,
            other => panic!("{other:?}"),
        }
    };
    assert!(refusal(true, "y").starts_with("Probe \"watch\": "));
    assert!(refusal(false, "x").contains("\"x\""));
    assert!(refusal(false, "").contains("empty"));
    Ok(())
}

struct First;

impl CustomOperator for First {
    fn infer(&self, _: &Attributes, operands: &[&Fact]) -> tindra_ir::Result<Vec<Fact>> {
        Ok(vec![operands[0].ty().clone().into()])
    }

    fn run(&self, _: &Attributes, operands: &[Value]) -> tindra_ir::Result<Vec<Value>> {
        Ok(operands[..1].to_vec())
    }
}

#[test]
fn a_custom_operator_is_written_as_its_node() -> Outcome {
    let attributes = [
        Attribute::Int(0),
        Attribute::Float(0.5),
        Attribute::Bytes(vec![0xff]),
        Attribute::Tensor(floats(&[300])),
        Attribute::Ints(Vec::new()),
        Attribute::Floats(vec![1.0]),
        Attribute::BytesList(vec![Vec::new(), vec![1]]),
    ];
    let code = Arc::new(First);
    let custom = Custom::new(
        "org.example",
        "First",
        ('a'..).map(String::from).zip(attributes).collect(),
        code.clone(),
    );
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::new(F32, [2]))?;
    let absent = builder.add(
        Op::Optional(OptionalOp::Empty(TensorType::unranked(F32).into())),
        &[],
    )?;
    let y = builder.add(Op::Custom(custom.clone()), &[x, absent, x])?;
    let file = exported(&finish(builder, &[y]));
    assert!(
        file.import(&ImportOptions::new())
            .unwrap_err()
            .to_string()
            .contains("org.example.First")
    );
    let back = file.import(&ImportOptions::new().with_operator("org.example", "First", code))?;
    let (op, operands) = back.definition(back.outputs()[0]).unwrap();
    assert_eq!((op, operands.len()), (&Op::Custom(custom), 3));
    Ok(())
}

#[test]
fn a_custom_operator_of_the_standard_domain_keeps_its_opset() -> Outcome {
    let source = crate::cases::own_folders()
        .into_iter()
        .find(|case| case.ends_with("opset_22"))
        .unwrap();
    let source = ModelFile::open(source.join("model.onnx"), &ModelLimits::new())?;
    for (domain, opset) in [("ai.onnx", 22), ("org.example", 13)] {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorType::new(F32, [2]))?;
        let graph = results(
            builder,
            Op::Custom(Custom::new(
                domain,
                "Mish",
                Attributes::new(),
                Arc::new(First),
            )),
            &[x],
        );
        let model = export(
            &graph,
            &ExportOptions::new().with_metadata(source.metadata()),
        )?
        .protobuf();
        let file = ModelFile::from_bytes(model, &ModelLimits::new())?;
        assert_eq!(file.metadata().opsets().next(), Some(("ai.onnx", opset)));
    }
    Ok(())
}

fn body(
    types: &[Type],
    make: impl FnOnce(&mut Builder, &[ValueId]) -> tindra_ir::Result<Vec<ValueId>>,
) -> Body {
    let mut builder = Builder::new();
    let inputs: Vec<_> = types
        .iter()
        .enumerate()
        .map(|(k, ty)| builder.input(&format!("x{k}"), ty.clone()).unwrap())
        .collect();
    let outputs = make(&mut builder, &inputs).unwrap();
    finish(builder, &outputs).into()
}

fn results(mut builder: Builder, op: Op, operands: &[ValueId]) -> Graph {
    let node = builder.node(op, operands).unwrap();
    let results = builder.graph().results(node).to_vec();
    finish(builder, &results)
}

#[test]
fn nested_graphs_keep_their_own_symbols_and_share_weights() -> Outcome {
    let (weights, n) = (tindra_ir::Constant::from(floats(&[300])), Dim::symbol("n"));
    let row = |size: &Dim| Type::from(TensorType::new(F32, [size.clone()]));
    let [index, flag] = [I64, Bool].map(|dtype| Type::from(TensorType::scalar(dtype)));
    let branch = |wraps: bool| {
        body(&[row(&n)], |builder, x| {
            let table = builder.constant(weights.clone())?;
            let part = builder.slice(table, 0, 0, &n * 2)?;
            let maybe = if wraps {
                builder.add(Op::Optional(OptionalOp::Wrap), x)?
            } else {
                x[0]
            };
            Ok(vec![part, maybe, part])
        })
    };
    let maybe = Type::Optional(Box::new(TensorType::unranked(F32).into()));
    let step = body(
        &[index, flag.clone(), row(&n), maybe, flag.clone()],
        |builder, x| {
            let choice = builder.node(
                Op::If {
                    then: branch(true),
                    otherwise: branch(false),
                },
                &[x[4], x[2]],
            )?;
            let (chosen, has) = (
                builder.graph().results(choice).to_vec(),
                builder.add(Op::Optional(OptionalOp::HasElement), &[x[3]])?,
            );
            Ok(vec![x[1], chosen[0], chosen[1], has, x[0]])
        },
    );
    let mut builder = Builder::new();
    let (x, which) = (
        builder.input("x0", row(&Dim::symbol("m")))?,
        builder.input("x1", flag)?,
    );
    let (count, go) = (builder.ints(&[3])?, builder.constant(Tensor::scalar(true))?);
    let graph = results(
        builder,
        Op::Loop {
            body: step,
            carried: 2,
        },
        &[count, go, x, x, which],
    );
    for which in [true, false] {
        assert_survives(&graph, &[floats(&[2]).into(), Tensor::scalar(which).into()]);
    }
    assert_eq!(export(&graph, &ExportOptions::new())?.weights().len(), 1);
    Ok(())
}

#[test]
fn graphs_nest_only_as_deep_as_they_can_be_read() {
    let flag = [Type::from(TensorType::scalar(Bool))];
    let leaf = body(&flag, |_, x| Ok(x.to_vec()));
    let around = |then: Body| {
        body(&flag, |builder, x| {
            Ok(vec![builder.add(
                Op::If {
                    then,
                    otherwise: leaf.clone(),
                },
                &[x[0], x[0]],
            )?])
        })
    };
    let deepest = (0..30).fold(leaf.clone(), |inner, _| around(inner));
    assert_survives(&deepest, &[Tensor::scalar(true).into()]);
    let refusal = export(&around(deepest), &ExportOptions::new()).unwrap_err();
    assert!(
        refusal.to_string().contains("nested more than 30 deep"),
        "{refusal}"
    );
}

#[test]
fn an_optional_sequence_is_opened_for_its_readers() -> Outcome {
    let mut builder = Builder::new();
    let sequence = builder.input("sequence", Type::Optional(Box::new(Type::Sequence(F32))))?;
    let position = builder.constant(Tensor::vector(vec![-1i32]))?;
    let graph = results(
        builder,
        Op::Sequence(SequenceOp::Erase),
        &[sequence, position],
    );
    assert_survives(
        &graph,
        &[Value::Sequence(
            F32,
            Arc::new(vec![floats(&[1]), floats(&[2])]),
        )],
    );
    Ok(())
}

/// A cut gives each size that depends on data a symbol of its own, so that nothing shows keys and
/// values to agree.
#[test]
fn attention_stays_whole_whether_or_not_its_sizes_are_seen_to_agree() -> Outcome {
    for (values, opset) in [("keys", 14), ("values", 23)] {
        let mut builder = Builder::new();
        let mut input = |name: &str, heads: i64, rows: &str| {
            builder.input(
                name,
                TensorType::new(
                    F32,
                    [
                        Dim::symbol("batch"),
                        heads.into(),
                        Dim::symbol(rows),
                        1.into(),
                    ],
                ),
            )
        };
        let operands = [
            input("q", 4, "queries")?,
            input("k", 2, "keys")?,
            input("v", 2, values)?,
            input("m", 1, "queries")?,
        ];
        // As the importer spells ONNX's operator.
        let attended = builder.add(Op::Attention(Attention::new(0.5)), &operands)?;
        let greatest = builder.reduce(tindra_ir::op::ReduceOp::Max, operands[3], &[-1], true)?;
        let hidden = builder.scalar(F32, f64::NEG_INFINITY)?;
        let is_blind = builder.binary(tindra_ir::op::BinaryOp::Equal, greatest, hidden)?;
        let zero = builder.scalar(F32, 0.0)?;
        let graph = results(builder, Op::Where, &[is_blind, zero, attended]);
        assert_survives(
            &graph,
            &[[2, 4, 3, 1], [2, 2, 5, 1], [2, 2, 5, 1], [2, 1, 3, 1]]
                .map(|shape| floats(&shape).into()),
        );
        assert_eq!(
            exported(&graph).metadata().opsets().next(),
            Some(("ai.onnx", opset))
        );
        let back = arrangement(&rewritten(round_trip(&graph)));
        assert!(back[0].starts_with("Attention"), "{back:?}");
        assert_eq!(back[0], arrangement(&graph)[0]);
    }
    Ok(())
}

/// The operators that compute, each with the operators that give its operands.
fn arrangement(graph: &Graph) -> Vec<String> {
    let source = |&value: &ValueId| graph.definition(value).map_or("input", |(op, _)| op.name());
    let describe = |node| {
        format!(
            "{:?} of {:?}",
            graph.op(node),
            graph.operands(node).iter().map(source).collect::<Vec<_>>()
        )
    };
    let mut nodes: Vec<_> = graph
        .nodes()
        .filter(|&node| !graph.operands(node).is_empty())
        .map(describe)
        .collect();
    nodes.sort();
    nodes
}

#[test]
fn conversions_stay_around_their_products() -> Outcome {
    let mut builder = Builder::new();
    let stored = |builder: &mut Builder, dtype, shape: &[usize]| {
        let parts = [
            Tensor::zeros(dtype, shape)?,
            floats(&shape[..1]),
            Tensor::zeros(dtype, &shape[..1])?,
        ];
        let parts = parts.map(|part| builder.constant(part).unwrap());
        builder.add(Op::Dequantize(Quantization::along(0)), &parts)
    };
    let (scale, zero) = (
        builder.scalar(F32, 0.1)?,
        builder.constant(Tensor::scalar(3u8))?,
    );
    let rounded = |builder: &mut Builder, x| {
        let x = builder.add(Op::Quantize(Quantization::along(1)), &[x, scale, zero])?;
        builder.add(Op::Dequantize(Quantization::along(1)), &[x, scale, zero])
    };
    let x = builder.input(
        "x",
        TensorType::new(F32, [Dim::symbol("n"), 3.into(), 2.into(), 2.into()]),
    )?;
    let operands = [
        rounded(&mut builder, x)?,
        stored(&mut builder, I8, &[4, 3, 2, 2])?,
        stored(&mut builder, I32, &[4])?,
    ];
    let x = builder.add(Op::Conv(Conv::new(Window::default(), 1)), &operands)?;
    let x = builder.add(Op::Flatten { axis: 1 }, &[x])?;
    let operands = [
        rounded(&mut builder, x)?,
        stored(&mut builder, I8, &[5, 4])?,
    ];
    let (x, bias) = (
        builder.add(Op::MatMul(MatMul::transposed_b()), &operands)?,
        stored(&mut builder, I32, &[5])?,
    );
    let x = builder.binary(BinaryOp::Add, x, bias)?;
    let y = rounded(&mut builder, x)?;
    let graph = finish(builder, &[y]);
    assert_eq!(arrangement(&round_trip(&graph)), arrangement(&graph));
    let counts = exported(&graph).operator_counts();
    assert_eq!((counts.get("Gemm"), counts.get("Add")), (Some(&1), None));
    let inputs = [floats(&[2, 3, 2, 2]).into()];
    assert_eq!(run(&round_trip(&graph), &inputs)?, run(&graph, &inputs)?);
    Ok(())
}
