//! Values that last from one run to the next.

use tindra_backend::{Backend, CompileOptions, Run};
use tindra_interpreter::Interpreter;
use tindra_ir::op::{Attention, BinaryOp, ReduceOp};
use tindra_ir::{Builder, CacheOptions, DType, Dim, Graph, Op, Tensor, TensorType, Value};
use tindra_runtime::{Context, LoadOptions, Network, RunOptions, State};

use crate::cases::{Checked, Subject};
use crate::compare::compare;
use crate::devices::Fault;
use crate::fixtures::{FOURTH_POWERS, SQUARES, X, assert_y, context, square};
use crate::random::Random;

cases! { "state":
    an_output_feeds_the_next_run,
    a_snapshot_goes_back,
    a_failed_run_leaves_it_as_it_was,
    dropping_it_frees_the_device,
    attention_caches_give_what_copying_does,
    other_caches_give_what_copying_does,
}

const DEPTH: usize = 8;

fn squaring() -> Context {
    let mut context = context(&X);
    context.set_state(State::new([("y", "x")]));
    context
}

fn expect_next(network: &Network, context: &mut Context, y: &[f32]) -> Checked {
    network.run(context, &RunOptions::new().with_fetch(["y"]))?;
    assert_y(context, y);
    Ok(())
}

fn an_output_feeds_the_next_run(subject: &Subject) -> Checked {
    // With copies of the network on several devices, the state's own must be chosen.
    let rig = subject.rig(3)?;
    let network = rig
        .host
        .add("main", square()?, &LoadOptions::new().with_saturation(true))?;
    for _ in 0..4 {
        let mut context = squaring();
        network.run(&mut context, &RunOptions::new())?;
        expect_next(&network, &mut context, &FOURTH_POWERS)?;
    }
    Ok(())
}

fn a_snapshot_goes_back(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let network = rig.host.add("main", square()?, &LoadOptions::new())?;
    let mut context = squaring();
    expect_next(&network, &mut context, &SQUARES)?;
    let snapshot = context.state().cloned().ok_or("the state has gone")?;
    expect_next(&network, &mut context, &FOURTH_POWERS)?;
    context.set_state(snapshot);
    expect_next(&network, &mut context, &FOURTH_POWERS)
}

fn a_failed_run_leaves_it_as_it_was(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let network = rig.host.add("main", square()?, &LoadOptions::new())?;
    let mut context = squaring();
    expect_next(&network, &mut context, &SQUARES)?;
    rig.devices[0].set_fault(Some(Fault::Run));
    assert!(network.run(&mut context, &RunOptions::new()).is_err());
    rig.devices[0].set_fault(None);
    expect_next(&network, &mut context, &FOURTH_POWERS)
}

fn dropping_it_frees_the_device(subject: &Subject) -> Checked {
    let rig = subject.rig_with_memory(1, 1 << 20)?;
    let network = rig.host.add("main", square()?, &LoadOptions::new())?;
    let mut context = squaring();
    for _ in 0..3 {
        network.run(&mut context, &RunOptions::new())?;
    }
    drop((context, network));
    rig.host.remove("main")?;
    rig.assert_empty();
    Ok(())
}

/// Attends from `x[batch, steps, DEPTH]` to itself and its past, which it gives back longer. If it
/// `sums`, it also keeps a total of all steps.
fn decoder(sums: bool) -> Checked<(Graph, CacheOptions)> {
    let mut builder = Builder::new();
    let [batch, steps, past] = ["batch", "steps", "past"].map(Dim::symbol);
    let floats = |shape: &[Dim]| TensorType::new(DType::F32, shape.to_vec());
    let x = builder.input("x", floats(&[batch.clone(), steps, DEPTH.into()]))?;
    let heads = builder.unsqueeze(x, &[1])?;
    let squares = builder.binary(BinaryOp::Mul, heads, heads)?;

    let mut options = CacheOptions::new("x");
    let mut operands = vec![heads];
    for (name, new) in [("keys", heads), ("values", squares)] {
        let (input, output) = (format!("past_{name}"), format!("present_{name}"));
        let old = builder.input(
            &input,
            floats(&[batch.clone(), 1.into(), past.clone(), DEPTH.into()]),
        )?;
        let all = builder.add(Op::Concat { axis: 2 }, &[old, new])?;
        builder.output(&output, all)?;
        options = options.with_link(&output, &input);
        operands.push(all);
    }
    let mut y = builder.add(Op::Attention(Attention::new(0.5)), &operands)?;
    if sums {
        let old = builder.input(
            "past_total",
            floats(&[batch, 1.into(), 1.into(), DEPTH.into()]),
        )?;
        let sum = builder.reduce(ReduceOp::Sum, heads, &[2], true)?;
        let total = builder.binary(BinaryOp::Add, old, sum)?;
        builder.output("present_total", total)?;
        options = options.with_link("present_total", "past_total");
        y = builder.binary(BinaryOp::Add, y, total)?;
    }
    builder.output("y", y)?;
    Ok((builder.finish()?, options))
}

/// What the plain graph gives for one stream whose earlier steps were `past`.
fn by_copying(graph: &Graph, past: &[f32], new: &[f32]) -> Checked<Vec<f32>> {
    let length = past.len() / DEPTH;
    let total = (0..DEPTH).map(|column| past.iter().skip(column).step_by(DEPTH).sum::<f32>());
    let inputs = [
        Tensor::from_vec(&[1, new.len() / DEPTH, DEPTH], new.to_vec())?,
        Tensor::from_vec(&[1, 1, length, DEPTH], past.to_vec())?,
        Tensor::from_vec(&[1, 1, length, DEPTH], past.iter().map(|x| x * x).collect())?,
        Tensor::from_vec(&[1, 1, 1, DEPTH], total.collect())?,
    ];
    let inputs = &inputs.map(Value::from)[..graph.inputs().len()];
    let mut outputs = vec![Value::None; graph.outputs().len()];
    let program = Interpreter::new().compile(graph.clone(), &CompileOptions::default())?;
    program
        .runner()
        .run(inputs, &mut outputs, &Run::default())?;
    Ok(outputs[outputs.len() - 1].tensor()?.as_slice()?.to_vec())
}

fn attention_caches_give_what_copying_does(subject: &Subject) -> Checked {
    shuffle_streams(subject, false)
}

fn other_caches_give_what_copying_does(subject: &Subject) -> Checked {
    shuffle_streams(subject, true)
}

/// Between runs, streams are reordered, copied, dropped, started and cut back.
fn shuffle_streams(subject: &Subject, sums: bool) -> Checked {
    let (graph, options) = decoder(sums)?;
    let (cached, caches) = graph.with_caches(&options)?;
    assert_eq!(caches.can_truncate(), !sums);
    let rig = subject.rig(1)?;
    if !subject.supports(&cached) {
        return Ok(());
    }
    let network = rig.host.add("main", cached, &LoadOptions::new())?;

    let mut random = Random::new(19);
    let mut state = State::for_caches(&caches);
    let mut histories: Vec<Vec<f32>> = Vec::new();
    for _ in 0..40 {
        let pick = |_| Some(random.below(histories.len() + 1)).filter(|&at| at < histories.len());
        let order: Vec<Option<usize>> = (0..5).map(pick).collect();
        state.arrange(order.iter().copied())?;
        histories = order
            .iter()
            .map(|at| at.map(|at| histories[at].clone()).unwrap_or_default())
            .collect();
        if !sums {
            let (stream, length) = (random.below(5), random.below(12));
            state.truncate(stream, length)?;
            histories[stream].truncate(length * DEPTH);
        }

        let (batch, steps) = (1 + random.below(4), [1, 1, 2, 9][random.below(4)]);
        let x: Vec<f32> = (0..batch * steps * DEPTH)
            .map(|_| random.below(200) as f32 / 100.0 - 1.0)
            .collect();
        let mut context =
            Context::from_iter([("x", Tensor::from_vec(&[batch, steps, DEPTH], x.clone())?)]);
        context.set_state(state);
        network.run(&mut context, &RunOptions::new())?;
        state = context.take_state().ok_or("the state has gone")?;

        let mut expected = Vec::new();
        for (history, new) in histories.iter_mut().zip(x.chunks(steps * DEPTH)) {
            expected.extend(by_copying(&graph, history, new)?);
            history.extend(new);
        }
        let expected = Tensor::from_vec(&[batch, 1, steps, DEPTH], expected)?;
        compare(context.output("y")?, &expected.into(), subject.tolerance)?;
        assert!(
            state
                .lengths()
                .eq(histories.iter().map(|history| history.len() / DEPTH))
        );
    }
    Ok(())
}
