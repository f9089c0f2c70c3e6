use tindra_ir::op::{BinaryOp, Probe};
use tindra_ir::{Bindings, Builder, DType, Dim, Op, Result, Symbol, TensorType};

#[test]
fn setting_symbols_reaches_every_type_and_size_tensor() -> Result<()> {
    let (m, n) = (Dim::symbol("m"), Dim::symbol("n"));
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::new(DType::F32, [&m, &n]))?;
    let y = builder.reshape(x, &[&m * &n])?;
    builder.name_value(y, "flat");
    builder.output("y", y)?;
    let mut sizes = Bindings::new();
    sizes.set(&Symbol::named("n"), 3)?;
    let graph = builder.finish()?.with_sizes(&sizes)?;
    graph.verify()?;
    let text =
        "input %x: f32[m, 3]\n%0 = Reshape %x, [3*m]: f32[3*m]  // \"flat\"\noutput y = %0\n";
    assert_eq!(graph.to_string(), text);
    Ok(())
}

#[test]
fn sizes_that_a_node_cannot_take_are_refused() -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::new(DType::F32, [Dim::symbol("n")]))?;
    let y = builder.input("y", TensorType::new(DType::F32, [4]))?;
    let sum = builder.binary(BinaryOp::Add, x, y)?;
    builder.output("sum", sum)?;
    let mut sizes = Bindings::new();
    sizes.set(&Symbol::named("n"), 3)?;
    let error = builder
        .finish()?
        .with_sizes(&sizes)
        .unwrap_err()
        .to_string();
    assert_eq!(
        error,
        "Add (node 0): `n` is 3, but the model needs a size such as 4"
    );
    Ok(())
}

#[test]
fn names_stay_text() -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("a\"];\\N\x1b&lt;", TensorType::scalar(DType::F32))?;
    builder.output("y\n", x)?;
    let graph = builder.finish()?;
    assert!(
        graph
            .to_dot()
            .contains("label=\"a\\\"];\\\\N\u{fffd}&amp;lt;\"]")
    );
    assert_eq!(graph.to_string().lines().count(), 2);
    assert!(!graph.to_string().contains('\x1b'));
    Ok(())
}

#[test]
fn an_empty_float_tensor_is_not_rewritten_to_integers() -> Result<()> {
    let mut builder = Builder::new();
    let nothing = builder.ints(&[])?;
    let y = builder.cast(nothing, DType::F32)?;
    builder.output("y", y)?;
    let graph = tindra_ir::rewrite(builder.finish()?, &|_, _| None);
    assert_eq!(graph.signature().outputs()[0].ty().to_string(), "f32[0]");
    Ok(())
}

#[test]
fn a_node_that_is_refused_for_having_no_result_is_not_added() -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::scalar(DType::F32))?;
    assert!(builder.add(Op::Probe(Probe::new(|_| {})), &[x]).is_err());
    assert_eq!(builder.graph().nodes().len(), 0);
    Ok(())
}

#[test]
fn a_symbolic_axis_can_be_sliced_with_the_largest_steps() -> Result<()> {
    for (start, end, step) in [(0, i64::MAX, i64::MAX), (-1, i64::MIN, i64::MIN)] {
        let mut builder = Builder::new();
        let mut x = builder.input("x", TensorType::new(DType::F32, [Dim::symbol("n")]))?;
        for _ in 0..2 {
            let operands = [
                x,
                builder.ints(&[start])?,
                builder.ints(&[end])?,
                builder.ints(&[0])?,
            ];
            let step = builder.ints(&[step])?;
            x = builder.add(Op::Slice, &[&operands[..], &[step]].concat())?;
            for (n, count) in [(0, 0), (1, 1), (5, 1)] {
                let mut sizes = Bindings::new();
                sizes.set(&Symbol::named("n"), n)?;
                assert_eq!(builder.fact(x).ty().tensor()?.bytes(&sizes), Ok(4 * count));
            }
        }
    }
    Ok(())
}
