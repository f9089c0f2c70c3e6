//! The suite fails backends that are broken on purpose, and holds declarations to account.

use std::sync::Arc;

use tindra_backend::{Backend, CompileOptions, Memory, Program, Result, Run, Runner, Serial, Step};
use tindra_interpreter::Interpreter;
use tindra_ir::op::UnaryOp;
use tindra_ir::{Bindings, Graph, NodeId, Op, Value};
use tindra_testsuite::Suite;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    /// Its last `f32` result is off by a thousandth.
    WrongResult,
    LeaksInputs,
    LeaksWeights,
    IgnoresStops,
    /// It runs every request with the inputs of the first.
    KeepsFirstSizes,
    DependsOnThreads,
    FallsBack,
    RefusesRelu,
}

impl Backend for Flaw {
    fn name(&self) -> &str {
        "flawed"
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        let refuses = *self == Self::RefusesRelu && *graph.op(node) == Op::Unary(UnaryOp::Relu);
        if refuses {
            Err("no kernel".into())
        } else {
            Ok(())
        }
    }

    fn compile(&self, graph: Graph, options: &CompileOptions<'_>) -> Result<Arc<dyn Program>> {
        if *self == Self::LeaksWeights {
            std::mem::forget(graph.clone());
        }
        Ok(Arc::new(Flawed(
            *self,
            Interpreter::new().compile(graph, options)?,
        )))
    }
}

struct Flawed(Flaw, Arc<dyn Program>);

impl Program for Flawed {
    fn runner(self: Arc<Self>) -> Box<dyn Runner> {
        Box::new(FlawedRunner {
            flaw: self.0,
            inner: self.1.clone().runner(),
            first_inputs: None,
        })
    }

    fn memory(&self, sizes: &Bindings) -> Result<Memory> {
        self.1.memory(sizes)
    }

    fn steps(&self) -> Vec<Step> {
        self.1
            .steps()
            .into_iter()
            .map(|step| {
                if self.0 == Flaw::FallsBack {
                    step.with_fallback(true)
                } else {
                    step
                }
            })
            .collect()
    }
}

struct FlawedRunner {
    flaw: Flaw,
    inner: Box<dyn Runner>,
    first_inputs: Option<Vec<Value>>,
}

impl Runner for FlawedRunner {
    fn run(&mut self, inputs: &[Value], outputs: &mut [Value], run: &Run<'_>) -> Result<()> {
        match self.flaw {
            Flaw::IgnoresStops => self.inner.run(inputs, outputs, &Run::new(&Serial))?,
            Flaw::KeepsFirstSizes => self.inner.run(
                self.first_inputs.get_or_insert(inputs.to_vec()),
                outputs,
                run,
            )?,
            _ => self.inner.run(inputs, outputs, run)?,
        }
        if self.flaw == Flaw::LeaksInputs {
            std::mem::forget(inputs.to_vec());
        }
        let error = match self.flaw {
            Flaw::WrongResult => 1e-3,
            Flaw::DependsOnThreads => 2e-7 * run.parallel().threads() as f32,
            _ => return Ok(()),
        };
        if let Value::Tensor(y) = &mut outputs[0]
            && let Ok([.., last]) = y.as_mut_slice::<f32>()
        {
            *last += error * last.abs().max(1.0);
        }
        Ok(())
    }
}

#[track_caller]
fn assert_fails(suite: &Suite, case: &str, because: &str) {
    let failures = suite.failures(case);
    assert!(
        matches!(&failures[..], [one] if one.case == case && one.message.contains(because)),
        "{failures:?}"
    );
}

const RELU: &str = "operators::Relu::f32::plain";

#[test]
fn a_wrong_operator_fails_unless_its_tolerance_is_declared() {
    let suite = Suite::for_backend(Flaw::WrongResult);
    assert_fails(&suite, RELU, "element 132");
    assert_eq!(
        suite
            .with_tolerance("*::Relu::*", 2e-3, 2e-3)
            .failures(RELU),
        []
    );
}

#[test]
fn leaked_inputs_fail() {
    assert_fails(
        &Suite::for_backend(Flaw::LeaksInputs),
        "device::inputs_and_weights_are_let_go",
        "input",
    );
}

#[test]
fn leaked_weights_fail() {
    assert_fails(
        &Suite::for_backend(Flaw::LeaksWeights),
        "device::inputs_and_weights_are_let_go",
        "weights",
    );
}

#[test]
fn a_cancellation_that_is_claimed_and_ignored_fails() {
    assert_fails(
        &Suite::for_backend(Flaw::IgnoresStops),
        "device::a_claim_to_stop_is_kept",
        "claims",
    );
}

#[test]
fn stale_sizes_fail() {
    assert_fails(
        &Suite::for_backend(Flaw::KeepsFirstSizes),
        "shapes::Relu::f32::plain",
        "n = 1",
    );
}

#[test]
fn results_that_depend_on_threads_fail() {
    assert_fails(
        &Suite::for_backend(Flaw::DependsOnThreads),
        "device::threads_change_no_bit",
        "threads",
    );
}

#[test]
fn a_fallback_fails_unless_it_is_declared() {
    let suite = Suite::for_backend(Flaw::FallsBack);
    assert_fails(&suite, RELU, "fallback");
    assert_eq!(suite.clone().with_fallback("*").failures(RELU), []);
    assert_fails(
        &suite.with_fallback("*").with_native("*::Relu::*"),
        RELU,
        "fallback",
    );
}

#[test]
fn a_gap_must_be_declared_and_must_be_real() {
    let suite = Suite::for_backend(Flaw::RefusesRelu);
    assert_fails(&suite, RELU, "no kernel");
    assert_eq!(
        suite
            .clone()
            .with_gap("*::Relu::*", "not yet")
            .failures(RELU),
        []
    );
    assert_fails(
        &suite.clone().with_gap("*", "nothing yet"),
        "operators::Neg::f32::plain",
        "declared a gap",
    );
    assert_eq!(
        suite
            .with_gap("*::Rleu::*", "misspelt")
            .failures("operators::Neg::f32::plain")
            .len(),
        1
    );
}
